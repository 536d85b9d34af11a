//! The one service of a Compose file that a dev container names. A workspace is one container, so no other is started.

mod document;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::build::Build;
use super::file::{Need, Origin};
use super::keys::{Keys, with_values};
use super::settings::Settings;

/// Keys that only keep the container alive or name it.
const HARMLESS: &[&str] = &["container_name", "init", "labels", "restart", "stdin_open", "stop_grace_period", "tty"];
/// Keys that bring in other files, which decide what the container holds.
const INCLUDING: [&str; 2] = ["extends", "env_file"];

#[derive(Default)]
pub(super) struct Service {
    pub(super) origin: Option<Origin>,
    pub(super) platform: Option<String>,
    pub(super) settings: Settings,
    pub(super) needs: Vec<Need>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a path or a list of paths")]
enum Paths {
    One(String),
    Many(Vec<String>),
}

impl Service {
    /// Takes Compose's keys out of those of `devcontainer.json`.
    pub(super) fn read(keys: &mut Keys, project: &Path, locate: impl Fn(String) -> PathBuf) -> Result<Self> {
        let files: Vec<_> = match keys.take("dockerComposeFile")? {
            None => return Ok(Self::default()),
            Some(Paths::One(path)) => vec![locate(path)],
            Some(Paths::Many(paths)) => paths.into_iter().map(locate).collect(),
        };
        let name: String = keys.take("service")?.ok_or_else(|| keys.fault("service", "must name a Compose service"))?;
        let mut document = Keys::new("", document::read(project, &files)?);
        let mut services: Map<String, Value> = document.take("services")?.unwrap_or_default();
        let Some(Value::Object(mut own)) = services.remove(&name) else {
            let hint = suggest(&name, services.keys().map(String::as_str));
            return Err(Error::invalid(format!("its Compose files have no service `{}`; {hint}", one_line(&name, 70))));
        };
        let has_variables = own.values().any(|value| value.to_string().replace("$$", "").contains('$'));
        own.values_mut().for_each(document::fill);

        // Unless the file lists them, Compose starts every service that is in no profile.
        let always_started = services.iter().filter(|(_, service)| service.get("profiles").is_none());
        let listed: Option<BTreeSet<String>> = keys.take("runServices")?;
        let mut others = listed.unwrap_or_else(|| always_started.map(|(name, _)| name.clone()).collect());
        others.extend(dependencies(&own));
        others.remove(&name);

        // Paths in every Compose file start at the first one.
        let folder = files.first().and_then(|first| first.parent()).unwrap_or(project);
        let mut service = Self::of(Keys::new(format!("services.{}.", one_line(&name, 70)), own), folder)?;
        let other = |name: String| Need { description: format!("the Compose service `{name}`"), name };
        service.needs.extend(others.into_iter().map(other));
        service.needs.extend(document.drop("include").then(|| key_need("include")));
        service.settings.not_honoured.extend(has_variables.then(|| "${...} in Compose".into()));
        Ok(service)
    }

    fn of(mut keys: Keys, folder: &Path) -> Result<Self> {
        let mut needs: Vec<_> = INCLUDING.into_iter().filter(|key| keys.drop(key)).map(key_need).collect();
        let mut build = keys.take_object("build")?;
        let context = build.take::<String>("context")?.map(|context| folder.join(context));
        let dockerfile: Option<String> = build.take("dockerfile")?;
        let args = with_values(build.take_variables("args")?);
        let target = build.take("target")?.unwrap_or_default();
        let image = keys.take("image")?.map(Origin::Image);
        let origin = match (context, dockerfile) {
            (None, None) => image,
            (context, dockerfile) => {
                let context = context.unwrap_or(folder.into());
                let dockerfile = context.join(dockerfile.as_deref().unwrap_or("Dockerfile"));
                Some(Origin::Build(Build { dockerfile, context, args, target }))
            }
        };
        needs.extend(build.drop("dockerfile_inline").then(|| key_need("dockerfile_inline")));

        let platform = keys.take("platform")?;
        let container_user = keys.take::<Value>("user")?.map(|user| user.as_str().map_or(user.to_string(), Into::into));
        let container_env = keys.take_variables("environment")?;
        keys.drop_if("command", "sleep infinity");
        keys.drop("depends_on");
        let not_honoured = [keys.rest(HARMLESS), build.rest(&["cache_from"])].concat();
        let settings = Settings { container_env, container_user, not_honoured, ..Settings::default() };
        Ok(Self { origin, platform, settings, needs })
    }
}

fn key_need(key: &str) -> Need {
    Need { name: key.into(), description: format!("Compose's `{key}`") }
}

/// The services that Compose starts for the sake of this one.
fn dependencies(service: &Map<String, Value>) -> Vec<String> {
    let named = service.get("depends_on").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let lists = ["links", "volumes_from"].into_iter().filter_map(|key| service.get(key)?.as_array());
    let linked = lists.flatten().filter_map(|link| link.as_str()?.split(':').next());
    let shared = service.get("network_mode").and_then(|mode| mode.as_str()?.strip_prefix("service:"));
    named.map(String::as_str).chain(linked).chain(shared).map(Into::into).collect()
}
