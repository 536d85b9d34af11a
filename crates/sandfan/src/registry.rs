use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use sandfan_core::{AnyProvider, Provider, Result};
use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::DeValue;

/// What a provider is told besides its own settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProviderContext<'a> {
    /// The name of its table.
    pub name: &'a str,
    /// The root of the repository, or the folder that the config is for if there is none.
    pub project: &'a Path,
}

type Built = Result<Result<AnyProvider>, toml::de::Error>;
type Build = dyn Fn(Spanned<DeValue<'_>>, ProviderContext<'_>) -> Built + Send + Sync;

/// A backend that a config file can choose with `kind`.
#[derive(Clone)]
#[must_use]
pub struct Kind {
    name: &'static str,
    pub(crate) user_keys: &'static [&'static str],
    pub(crate) build: Arc<Build>,
}

impl Kind {
    /// A kind whose table, less `kind` and `max_parallel`, is read as a `C`. Give `C` serde's
    /// `deny_unknown_fields`, and neither `flatten` nor `untagged`, so that errors keep their line.
    /// `build` must do no I/O.
    pub fn new<C: DeserializeOwned, P: Provider>(
        name: &'static str,
        build: impl Fn(C, ProviderContext<'_>) -> Result<P> + Send + Sync + 'static,
    ) -> Self {
        let build = move |table: Spanned<DeValue<'_>>, context: ProviderContext<'_>| {
            C::deserialize(table.into_deserializer()).map(|config| build(config, context).map(AnyProvider::new))
        };
        Self { name, user_keys: &[], build: Arc::new(build) }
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

impl Default for Registry {
    fn default() -> Self {
        let kinds: Vec<Kind> = vec![
            #[cfg(feature = "daytona")]
            Kind::new(sandfan_daytona::KIND, |config, _| sandfan_daytona::DaytonaProvider::new(config))
                .user_keys(sandfan_daytona::DaytonaConfig::USER_KEYS),
            #[cfg(feature = "docker")]
            Kind::new(sandfan_docker::KIND, |config, context| {
                sandfan_docker::DockerProvider::new(context.project, config)
            })
            .user_keys(sandfan_docker::DockerConfig::USER_KEYS),
            #[cfg(feature = "e2b")]
            Kind::new(sandfan_e2b::KIND, |config, _| sandfan_e2b::E2bProvider::new(config))
                .user_keys(sandfan_e2b::E2bConfig::USER_KEYS),
            #[cfg(feature = "modal")]
            Kind::new(sandfan_modal::KIND, |config, _| sandfan_modal::ModalProvider::new(config))
                .user_keys(sandfan_modal::ModalConfig::USER_KEYS),
            #[cfg(feature = "sprites")]
            Kind::new(sandfan_sprites::KIND, |config, _| sandfan_sprites::SpritesProvider::new(config))
                .user_keys(sandfan_sprites::SpritesConfig::USER_KEYS),
            #[cfg(feature = "ssh")]
            Kind::new(sandfan_ssh::KIND, |config, _| sandfan_ssh::SshProvider::new(config))
                .user_keys(sandfan_ssh::SshConfig::USER_KEYS),
            #[cfg(feature = "worktree")]
            Kind::new(sandfan_worktree::KIND, |config, context| {
                Ok(sandfan_worktree::WorktreeProvider::new(context.project, config))
            }),
        ];
        kinds.into_iter().fold(Self { kinds: BTreeMap::new() }, Self::with)
    }
}
