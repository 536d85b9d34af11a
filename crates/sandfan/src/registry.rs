use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use sandfan_core::{AnyProvider, Provider, Result};
use serde::de::DeserializeOwned;

use crate::config::deserializer::{Mistake, Value};

/// What a provider is told besides its own settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProviderContext<'a> {
    /// The name of its table.
    pub name: &'a str,
    /// The root of the repository, or the folder that the config is for if there is none.
    pub project: &'a Path,
}

/// The outer error is about one key, and the inner one about the table as a whole.
type Build = dyn Fn(Value<'_>, ProviderContext<'_>) -> Result<Result<AnyProvider>, Mistake> + Send + Sync;

/// A backend that a config file can choose with `kind`.
#[derive(Clone)]
#[must_use]
pub struct Kind {
    name: &'static str,
    pub(crate) user_keys: &'static [&'static str],
    pub(crate) build: Arc<Build>,
    #[cfg(feature = "schema")]
    pub(crate) schema: Option<fn(&mut schemars::SchemaGenerator) -> schemars::Schema>,
}

impl Kind {
    /// A kind whose table, less `kind` and `max_parallel`, is read as a `C`. Give `C` serde's
    /// `deny_unknown_fields`, and neither `flatten` nor `untagged`, so that errors keep their line.
    /// `build` must do no I/O.
    pub fn new<C: DeserializeOwned, P: Provider>(
        name: &'static str,
        build: impl Fn(C, ProviderContext<'_>) -> Result<P> + Send + Sync + 'static,
    ) -> Self {
        let build = move |table: Value<'_>, context: ProviderContext<'_>| {
            C::deserialize(table).map(|config| build(config, context).map(AnyProvider::new))
        };
        Self {
            name,
            user_keys: &[],
            build: Arc::new(build),
            #[cfg(feature = "schema")]
            schema: None,
        }
    }

    /// Names the keys, such as credentials and endpoints, that only the user's own config may set.
    pub fn user_keys(mut self, keys: &'static [&'static str]) -> Self {
        self.user_keys = keys;
        self
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kind").field(&self.name).finish()
    }
}

/// The kinds that a config can choose from. The default has one for each cargo feature that is on.
#[derive(Clone, Debug)]
#[must_use]
pub struct Registry {
    pub(crate) kinds: BTreeMap<&'static str, Kind>,
}

impl Registry {
    /// Adds a kind, or replaces the one with its name.
    pub fn with(mut self, kind: Kind) -> Self {
        self.kinds.insert(kind.name, kind);
        self
    }
}

/// The kind of one of our provider crates.
#[allow(unused_macros, reason = "every provider's feature may be off")]
macro_rules! built_in {
    ($provider:ident::$config:ident, $build:expr) => {
        Kind {
            user_keys: $provider::$config::USER_KEYS,
            #[cfg(feature = "schema")]
            schema: Some(schemars::SchemaGenerator::subschema_for::<$provider::$config>),
            ..Kind::new($provider::KIND, $build)
        }
    };
}

impl Default for Registry {
    fn default() -> Self {
        let kinds: Vec<Kind> = vec![
            #[cfg(feature = "daytona")]
            built_in!(sandfan_daytona::DaytonaConfig, |config, _| sandfan_daytona::DaytonaProvider::new(config)),
            #[cfg(feature = "docker")]
            built_in!(sandfan_docker::DockerConfig, |config, cx| sandfan_docker::DockerProvider::new(
                cx.project, config
            )),
            #[cfg(feature = "e2b")]
            built_in!(sandfan_e2b::E2bConfig, |config, _| sandfan_e2b::E2bProvider::new(config)),
            #[cfg(feature = "modal")]
            built_in!(sandfan_modal::ModalConfig, |config, _| sandfan_modal::ModalProvider::new(config)),
            #[cfg(feature = "sprites")]
            built_in!(sandfan_sprites::SpritesConfig, |config, _| sandfan_sprites::SpritesProvider::new(config)),
            #[cfg(feature = "ssh")]
            built_in!(sandfan_ssh::SshConfig, |config, _| sandfan_ssh::SshProvider::new(config)),
            #[cfg(feature = "worktree")]
            built_in!(sandfan_worktree::WorktreeConfig, |config, context| sandfan_worktree::WorktreeProvider::new(
                context.project,
                config
            )),
        ];
        kinds.into_iter().fold(Self { kinds: BTreeMap::new() }, Self::with)
    }
}
