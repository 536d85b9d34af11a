//! The part of `devcontainer.json` that stays inside the container.

mod build;
mod variables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bollard::Docker;
use sandfan_core::text::one_line;
use sandfan_core::{Command, Context, DiffOptions, Error, Progress, Result, Spec, Workspace};
use serde::Deserialize;
use serde::de::IgnoredAny;

use self::build::Build;
use self::variables::Variables;
use crate::container::Blueprint;
use crate::errors::Purpose;
use crate::{DockerWorkspace, images};

const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
/// Keys that mean nothing outside an editor.
const COSMETIC: &[&str] = &["$schema", "name", "customizations", "extensions", "settings"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    image: Option<String>,
    build: Option<Build>,
    container_env: BTreeMap<String, String>,
    remote_env: BTreeMap<String, Option<String>>,
    container_user: Option<String>,
    remote_user: Option<String>,
    on_create_command: Option<Hook>,
    update_content_command: Option<Hook>,
    post_create_command: Option<Hook>,
    post_start_command: Option<Hook>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a command must be a string, a list of strings, or an object of those")]
enum Hook {
    Shell(String),
    Argv(Vec<String>),
    Parallel(BTreeMap<String, Hook>),
}

impl Hook {
    fn commands(&self, variables: &Variables) -> Vec<Command> {
        match self {
            Self::Shell(line) => vec![Command::shell(variables.fill(line))],
            Self::Argv(argv) => {
                let mut words = argv.iter().map(|word| variables.fill(word));
                Vec::from_iter(words.next().map(|program| Command::new(program).args(words)))
            }
            Self::Parallel(hooks) => hooks.values().flat_map(|hook| hook.commands(variables)).collect(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct DevContainer {
    project: PathBuf,
    path: PathBuf,
    file: File,
    not_honoured: Vec<String>,
}

impl DevContainer {
    pub(crate) fn read(project: &Path) -> Result<Self> {
        let missing = || {
            Error::invalid(format!("`devcontainer` is on, but {} has no {}", project.display(), PLACES.join(" or ")))
        };
        let path = PLACES.iter().map(|place| project.join(place)).find(|path| path.is_file()).ok_or_else(missing)?;
        let text = std::fs::read_to_string(&path).context(|| format!("cannot read {}", path.display()))?;
        let invalid = |why: &dyn std::fmt::Display| Error::invalid(format!("{}: {why}", path.display()));
        let file: File = jsonc_parser::parse_to_serde_value(text.trim_start_matches('\u{feff}'), &Default::default())
            .map_err(|error| invalid(&error))?;
        if (file.image.is_none() && file.build.is_none()) || file.others.contains_key("dockerComposeFile") {
            return Err(invalid(&"it needs `image` or `build.dockerfile`; Docker Compose is not supported"));
        }
        let build_keys = file.build.iter().flat_map(|build| build.others.keys()).map(|key| format!("build.{key}"));
        let keys = file.others.keys().filter(|key| !COSMETIC.contains(&key.as_str())).cloned().chain(build_keys);
        let host_variables =
            ["${localEnv:", "${env:"].iter().any(|start| text.contains(start)).then(|| "${localEnv:...}".into());
        Ok(Self { project: project.into(), not_honoured: keys.chain(host_variables).collect(), path, file })
    }

    pub(crate) async fn blueprint(&self, client: &Docker, spec: &Spec) -> Result<Blueprint> {
        let File { image, build, container_env, remote_env, container_user, remote_user, .. } = &self.file;
        let image = match (build, image.as_ref().map(|image| Variables::default().fill(image))) {
            (Some(build), _) => build.run(client, &self.project, &self.path, spec).await?,
            (None, image) => {
                let image = image.unwrap_or_default();
                images::ensure(client, &image, spec).await.map(|()| image)?
            }
        };
        let config = client.inspect_image(&image).await.to("inspect the image")?.config.unwrap_or_default();
        let mut variables = Variables::of(config.env);

        let remote_env = remote_env.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let mut env = BTreeMap::new();
        for (name, value) in container_env.iter().chain(remote_env) {
            let value = variables.fill(value);
            env.insert(name, format!("{name}={value}"));
            variables.container.insert(name.clone(), value);
        }
        let user = remote_user.as_ref().or(container_user.as_ref()).map(|user| variables.fill(user));
        Ok(Blueprint {
            image,
            user: user.filter(|user| !user.is_empty()),
            env: env.into_values().collect(),
            ..Blueprint::default()
        })
    }

    /// Runs the hooks in their order. What they change in the work tree stays out of diffs.
    pub(crate) async fn run_hooks(&self, workspace: &DockerWorkspace, spec: &Spec) -> Result<()> {
        if !self.not_honoured.is_empty() {
            let keys = one_line(self.not_honoured.join(", "), 600);
            spec.report(Progress::Warning(format!("these parts of devcontainer.json are not honoured: {keys}")));
        }
        let container = workspace
            .exec
            .client
            .inspect_container(&workspace.exec.container, None)
            .await
            .to("inspect the container")?;
        let variables = Variables::of(container.config.unwrap_or_default().env);
        let hooks = [
            ("onCreateCommand", &self.file.on_create_command),
            ("updateContentCommand", &self.file.update_content_command),
            ("postCreateCommand", &self.file.post_create_command),
            ("postStartCommand", &self.file.post_start_command),
        ];
        let hooks: Vec<_> =
            hooks.into_iter().filter_map(|(name, hook)| Some((name, hook.as_ref()?.commands(&variables)))).collect();
        for (name, commands) in &hooks {
            spec.report(Progress::Step(format!("running {name}")));
            futures::future::try_join_all(commands.iter().map(|command| run_hook(workspace, name, command))).await?;
        }
        if !hooks.is_empty() {
            workspace.fetch_diff_with(&DiffOptions::default().without_patch().set_aside()).await?;
        }
        Ok(())
    }
}

async fn run_hook(workspace: &DockerWorkspace, name: &str, command: &Command) -> Result<()> {
    let failed = |why: String| Error::other(format!("{name} of devcontainer.json failed: {why}"));
    let output = workspace.exec(command).await.map_err(|error| failed(error.message().into()))?;
    let tail = |bytes: &[u8]| one_line(&bytes[bytes.len().saturating_sub(600)..], 600);
    match output.status.success() {
        true => Ok(()),
        false => Err(failed(format!("{}: {} {}", output.status, tail(&output.stdout), tail(&output.stderr)))),
    }
}
