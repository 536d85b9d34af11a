//! Builds the image of a `devcontainer.json`.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::Docker;
use bollard::query_parameters::BuildImageOptions;
use futures::StreamExt;
use globset::{GlobBuilder, GlobMatcher};
use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, Payload, Progress, Result, Spec, digest};
use sandfan_git::Repo;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::variables::Variables;
use crate::errors::failed;
use crate::images::{login, next_within, registry};

/// The Dockerfile's name in the context, since it may lie outside it.
const DOCKERFILE: &str = ".sandfan.Dockerfile";
const SILENCE: Duration = Duration::from_secs(3600);
const LOG_TAIL: usize = 10;

#[derive(Debug, Deserialize)]
pub(super) struct Build {
    dockerfile: PathBuf,
    #[serde(default)]
    context: PathBuf,
    #[serde(default)]
    args: BTreeMap<String, String>,
    #[serde(default)]
    target: String,
    #[serde(flatten)]
    pub(super) others: BTreeMap<String, IgnoredAny>,
}

impl Build {
    /// Returns the image's name. The daemon's cache makes a second build quick.
    pub(super) async fn run(&self, client: &Docker, project: &Path, definition: &Path, spec: &Spec) -> Result<String> {
        spec.report(Progress::Step("building the image".into()));
        let repo = Repo::discover(project).await?;
        let inside_repo = |path: &Path| {
            let full = definition
                .with_file_name(".")
                .join(path)
                .canonicalize()
                .context(|| format!("cannot find {} of {}", path.display(), definition.display()))?;
            let outside =
                || Error::invalid(format!("{}: {} is outside the repository", definition.display(), path.display()));
            full.starts_with(repo.root()).then_some(full).ok_or_else(outside)
        };
        let (dockerfile, context) = (inside_repo(&self.dockerfile)?, inside_repo(&self.context)?);
        let instructions =
            std::fs::read_to_string(&dockerfile).context(|| format!("cannot read {}", dockerfile.display()))?;
        let files = repo
            .files()
            .await?
            .into_iter()
            .filter_map(|path| Some(repo.root().join(path).strip_prefix(&context).ok()?.to_owned()));
        let files: Vec<_> = files.collect();
        let archive = async { tokio::task::spawn_blocking(move || pack(&context, files, &dockerfile)).await? };
        let archive = Payload::from_file(archive.await.context(|| "cannot pack the build context")?)?;

        let tag = format!("sandfan-devcontainer:{}", digest(repo.root().as_os_str().as_encoded_bytes(), 8));
        let options = BuildImageOptions {
            dockerfile: DOCKERFILE.into(),
            t: Some(tag.clone()),
            forcerm: true,
            buildargs: Some(
                self.args.iter().map(|(name, value)| (name.clone(), Variables::default().fill(value))).collect(),
            ),
            target: self.target.clone(),
            ..Default::default()
        };
        let client = client.clone().with_timeout(SILENCE);
        let mut build = client
            .build_image(options, Some(logins(&instructions).await), Some(bollard::body_try_stream(archive.chunks())))
            .boxed();
        let mut log = VecDeque::new();
        while let Some(news) = next_within(SILENCE, "build the image", &mut build).await? {
            let tail = || Vec::from(log.clone()).join(" | ");
            let news = news.map_err(|error| {
                Error::other(format!("{:#}; its log ends: {}", failed("build the image", error), tail()))
            })?;
            for line in news
                .stream
                .iter()
                .flat_map(|text| text.lines())
                .map(|line| one_line(line, 200))
                .filter(|line| !line.is_empty())
            {
                spec.report(Progress::Step(format!("building the image: {line}")));
                log.push_back(line);
                log.drain(..log.len().saturating_sub(LOG_TAIL));
            }
        }
        Ok(tag)
    }
}

/// The user's logins for the registries that `FROM` lines name.
async fn logins(instructions: &str) -> HashMap<String, bollard::auth::DockerCredentials> {
    let mut logins = HashMap::new();
    for line in instructions.lines() {
        let words: Vec<_> = line.split_whitespace().filter(|word| !word.starts_with("--")).collect();
        if let [instruction, image, ..] = words[..]
            && instruction.eq_ignore_ascii_case("from")
        {
            logins.extend(login(registry(image)).await.map(|login| (registry(image).to_owned(), login)));
        }
    }
    logins
}

/// The patterns of a `.dockerignore`, each with whether it excludes.
struct Ignore(Vec<(GlobMatcher, bool)>);

impl Ignore {
    fn parse(text: &str) -> Self {
        let rule = |line: &str| {
            let pattern = line.trim_start_matches('!').trim().trim_start_matches("./").trim_matches('/');
            Some((
                GlobBuilder::new(pattern).literal_separator(true).build().ok()?.compile_matcher(),
                !line.starts_with('!'),
            ))
        };
        Self(
            text.lines()
                .map(str::trim)
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
                .filter_map(rule)
                .collect(),
        )
    }

    /// The last pattern that matches the path, or a folder around it, decides.
    fn excludes(&self, path: &Path) -> bool {
        let parts = || path.ancestors().filter(|part| !part.as_os_str().is_empty());
        self.0.iter().rfind(|(glob, _)| parts().any(|part| glob.is_match(part))).is_some_and(|(_, excludes)| *excludes)
    }
}

/// `files` leaves out what git ignores, so that no secret of the checkout gets into an image.
fn pack(context: &Path, files: Vec<PathBuf>, dockerfile: &Path) -> io::Result<File> {
    let ignore = Ignore::parse(&std::fs::read_to_string(context.join(".dockerignore")).unwrap_or_default());
    let mut tar = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
    tar.follow_symlinks(false);
    tar.mode(tar::HeaderMode::Deterministic);
    for path in files.iter().filter(|path| !ignore.excludes(path) && context.join(path).symlink_metadata().is_ok()) {
        tar.append_path_with_name(context.join(path), path)?;
    }
    tar.append_path_with_name(dockerfile, DOCKERFILE)?;
    Ok(tar.into_inner()?.into_inner()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_pattern_decides() {
        let ignore = Ignore::parse("# all but\n*\n!/src/keep/\n**/*.log\n");
        assert_eq!(
            ["a", "src/a", "src/keep/a", "src/keep/a.log"].map(|path| ignore.excludes(path.as_ref())),
            [true, true, false, true]
        );
    }
}
