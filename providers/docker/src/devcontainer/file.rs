//! Finds and reads `devcontainer.json`, and refuses one that needs what we cannot give.

use std::path::{Path, PathBuf};

use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, ErrorKind, Result, digest};
use serde_json::{Map, Value};

use super::PREBUILD;
use super::build::Build;
use super::compose::Service;
use super::keys::{Keys, with_values};
use super::settings::Settings;
use super::variables::Variables;
use crate::DockerConfig;
use crate::container::WORK;
use crate::platform::Platform;

const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];

#[derive(Debug)]
pub(crate) struct DevContainer {
    pub(super) project: PathBuf,
    pub(super) path: PathBuf,
    pub(super) origin: Origin,
    pub(super) settings: Settings,
    /// The features that a prebuilt image must hold.
    pub(super) features: Vec<Need>,
    pub(crate) platform: Option<Platform>,
}

/// Where the image comes from.
#[derive(Debug)]
pub(super) enum Origin {
    Image(String),
    Build(Build),
    /// The user has built it from this file with other tools.
    Prebuilt(String),
}

/// Something that the file asks for and that we cannot provide.
#[derive(Debug)]
pub(super) struct Need {
    /// What `devcontainer_without` calls it.
    pub(super) name: String,
    pub(super) description: String,
}

impl Need {
    /// Its name is `node` for `ghcr.io/devcontainers/features/node:1`.
    pub(super) fn feature(id: &str) -> Self {
        let last = id.trim_end_matches('/').rsplit('/').next().unwrap_or(id);
        Self { name: last.split([':', '@']).next().unwrap_or(last).into(), description: format!("the feature {id}") }
    }
}

impl DevContainer {
    pub(crate) fn read(project: &Path, config: &DockerConfig) -> Result<Self> {
        let project = project.canonicalize().context(|| format!("cannot find {}", project.display()))?;
        let path = config.devcontainer_file.as_ref().map_or_else(|| find(&project), |file| Ok(project.join(file)))?;
        let text = read_text(&path)?;
        let placed = |error: Error| Error::new(error.kind(), format!("{}: {error:#}", path.display()));
        Self::parse(&text, &project, &path, config).map_err(placed)
    }

    fn parse(text: &str, project: &Path, path: &Path, config: &DockerConfig) -> Result<Self> {
        let object = parse_object(text)?;
        let asks_for_host_variables = ["${localEnv:", "${env:"].iter().any(|start| object_mentions(&object, start));
        let mut keys = Keys::new("", object);
        let folder = path.parent().unwrap_or(project);
        // In a path, the workspace's folder means the checkout.
        let locate = |text: String| {
            let text = text.replace("${localWorkspaceFolder}", &project.to_string_lossy());
            folder.join(Variables::default().fill(&text))
        };

        let mut build = keys.take_object("build")?;
        let platform = keys.take_platform_option("runArgs")?.or(build.take_platform_option("options")?);
        // The keys at the top are the older spelling.
        let dockerfile = keys.take("dockerFile")?.or(build.take("dockerfile")?).map(locate);
        let context = keys.take("context")?.or(build.take("context")?).map_or(folder.into(), locate);
        let mut args = with_values(build.take_variables("args")?);
        args.values_mut().for_each(|value| *value = Variables::default().fill(value));
        let target = build.take("target")?.unwrap_or_default();
        let image = keys.take::<String>("image")?.map(|image| Origin::Image(Variables::default().fill(&image)));
        let own = dockerfile.map(|dockerfile| Origin::Build(Build { dockerfile, context, args, target })).or(image);

        let service = match own {
            Some(origin) => Service { origin: Some(origin), ..Service::default() },
            None => Service::read(&mut keys, project, locate)?,
        };
        let features: Map<String, Value> = keys.take("features")?.unwrap_or_default();
        let features = features.iter().filter(|(_, options)| **options != false).map(|(id, _)| Need::feature(id));
        let is_wanted = |need: &Need| !config.devcontainer_without.contains(&need.name);
        let features: Vec<_> = features.filter(is_wanted).collect();
        let others: Vec<_> = service.needs.into_iter().filter(is_wanted).collect();
        refuse_needs(if config.image.is_some() { &[] } else { &features }, &others)?;

        let no_image = || Error::invalid("it needs `image`, `build.dockerfile`, or a Compose service that has one");
        let origin = config.image.clone().map(Origin::Prebuilt).or(service.origin).ok_or_else(no_image)?;
        keys.drop_if("workspaceFolder", WORK);
        let mut settings = service.settings.beneath(Settings::read(keys)?);
        settings.not_honoured.extend(build.rest(&["cacheFrom"]));
        settings.not_honoured.extend(asks_for_host_variables.then(|| "${localEnv:...}".into()));
        let platform = platform.or(service.platform).map(|text| Variables::default().fill(&text));
        let platform = platform.map(|text| Platform::parse(&text, "its platform")).transpose()?;
        Ok(Self { project: project.into(), path: path.into(), origin, settings, features, platform })
    }

    /// The same for each workspace that comes from this file.
    pub(super) fn id(&self) -> String {
        digest(self.path.as_os_str().as_encoded_bytes(), 8)
    }
}

fn find(project: &Path) -> Result<PathBuf> {
    if let Some(usual) = PLACES.iter().map(|place| project.join(place)).find(|path| path.is_file()) {
        return Ok(usual);
    }
    let folders = std::fs::read_dir(project.join(".devcontainer")).into_iter().flatten().flatten();
    let named = folders.map(|folder| format!(".devcontainer/{}/devcontainer.json", folder.file_name().display()));
    let mut named: Vec<_> = named.filter(|place| project.join(place).is_file()).collect();
    named.sort();
    let problem = match &named[..] {
        [only] => return Ok(project.join(only)),
        [] => format!("no {}: add one, or name it with `devcontainer_file`", PLACES.join(" or ")),
        _ => format!("several: set `devcontainer_file` to one of {}", one_line(named.join(", "), 600)),
    };
    Err(Error::invalid(format!("`devcontainer` is on, but {} has {problem}", project.display())))
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).context(|| format!("cannot read {}", path.display()))?;
    sandfan_core::text::decode(path.display(), &bytes)
}

fn parse_object(text: &str) -> Result<Map<String, Value>> {
    match jsonc_parser::parse_to_serde_value(text, &Default::default()) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(Error::invalid("it must hold a JSON object, such as {\"image\": \"node:22\"}")),
        Err(error) => Err(Error::invalid(one_line(error.to_string(), 300))),
    }
}

fn object_mentions(object: &Map<String, Value>, text: &str) -> bool {
    object.values().any(|value| value.to_string().contains(text))
}

/// Names all that is missing at once, with the ways out.
fn refuse_needs(features: &[Need], others: &[Need]) -> Result<()> {
    let needs = || features.iter().chain(others);
    if needs().next().is_none() {
        return Ok(());
    }
    let what = one_line(Vec::from_iter(needs().map(|need| need.description.as_str())).join(", "), 1000);
    let names = one_line(format!("{:?}", Vec::from_iter(needs().map(|need| &need.name))), 1000);
    let mut message = format!("sandfan cannot provide {what}. To do without, add {names} to `devcontainer_without`");
    if !features.is_empty() {
        message += &format!(". To have the features, {PREBUILD}");
    }
    if !others.is_empty() {
        message += ". A task's `prepare` can start a server, and its `env` can set variables";
    }
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// Follows links, so that a repository cannot name the user's other files.
pub(super) fn inside(project: &Path, path: &Path) -> Result<PathBuf> {
    let full = path.canonicalize().context(|| format!("cannot find {}", path.display()))?;
    let outside = || Error::invalid(format!("{} is outside the repository", path.display()));
    full.starts_with(project).then_some(full).ok_or_else(outside)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<DevContainer> {
        DevContainer::parse(text, "/p".as_ref(), "/p/.devcontainer/x.json".as_ref(), &DockerConfig::default())
    }

    #[test]
    fn each_spelling_of_a_build_gives_the_same_one() {
        let forms = [
            r#"{"build": {"dockerfile": "D", "context": "/p", "args": {"N": "1", "M": null}}}"#,
            r#"{"dockerFile": "D", "context": "${localWorkspaceFolder}", "build": {"args": {"N": 1}}}"#,
            r#"{"image": "x", "dockerFile": "old", "dockerFile": "D", "build": {"context": "/p", "args": {"N": 1}}}"#,
        ];
        for form in forms {
            let Origin::Build(build) = parse(form).unwrap().origin else { panic!("{form}") };
            assert_eq!((build.dockerfile, build.context), ("/p/.devcontainer/D".into(), "/p".into()), "{form}");
            assert_eq!(build.args, [("N".into(), "1".into())].into(), "{form}");
        }
    }

    #[test]
    fn keys_that_ask_for_nothing_pass_in_silence() {
        let file = parse(
            r#"{"image": "x", "build": {}, "features": {"a/b": false}, "mounts": [], "privileged": false, "remoteEnv": null,
                "postCreateCommand": "", "runArgs": ["--platform", "linux/amd64"] /* ${localEnv:HOME} */}"#,
        );
        let DevContainer { settings, platform, .. } = file.unwrap();
        assert_eq!((settings.not_honoured, settings.hooks), (vec![], vec![]));
        assert_eq!(platform.unwrap().architecture, "amd64");
    }

    #[test]
    fn a_file_may_have_a_byte_order_mark_and_must_not_be_malformed() {
        let project = tempfile::tempdir().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(project.path().join(".devcontainer.json"), bytes).unwrap();
            DevContainer::read(project.path(), &DockerConfig::default())
        };
        read(b"\xef\xbb\xbf{\"image\": \"x\"}").unwrap();
        let error = read(b"{\"image\": \"x\",\n\"remoteUser\": \"ren\xe9\"}").unwrap_err();
        assert!(error.message().contains(".devcontainer.json:2: this is not UTF-8"), "{error}");
    }

    #[test]
    fn an_error_names_its_line_or_its_key() {
        let cases = [
            ("{\n\"image\": }", "line 2"),
            ("", "JSON object"),
            (r#"{"image": 3}"#, "`image` is wrong"),
            (r#"{"build": {"dockerfile": "D", "args": {"A": []}}}"#, "`build.args.A` must be text"),
            (r#"{"image": "x", "userEnvProbe": "login"}"#, "`userEnvProbe` is wrong"),
        ];
        for (text, complaint) in cases {
            let error = parse(text).unwrap_err();
            assert!(error.message().contains(complaint), "{error}");
        }
    }
}
