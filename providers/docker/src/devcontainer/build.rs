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
use sandfan_process::check_image;

use super::PREBUILD;
use super::file::{DevContainer, inside};
use crate::errors::{Purpose, failed};
use crate::images::{login, next_within, registry, replace_if_foreign};
use crate::platform::Platform;

/// The Dockerfile's name in the context, since it may lie outside it.
const DOCKERFILE: &str = ".sandfan.Dockerfile";
const SILENCE: Duration = Duration::from_secs(3600);
const LOG_TAIL: usize = 10;
/// Syntax that the classic builder does not have.
const BUILDKIT_SIGNS: [&str; 6] = ["syntax=", "--mount=", "--chmod=", "--link", "<<", "--platform=$"];

/// Both paths are absolute.
#[derive(Debug)]
pub(super) struct Build {
    pub(super) dockerfile: PathBuf,
    pub(super) context: PathBuf,
    pub(super) args: BTreeMap<String, String>,
    pub(super) target: String,
}

impl Build {
    /// Returns the image's name. The daemon's cache makes a second build quick.
    pub(super) async fn run(
        &self,
        client: &Docker,
        file: &DevContainer,
        platform: Option<&Platform>,
        spec: &Spec,
    ) -> Result<String> {
        spec.report(Progress::Step("building the image".into()));
        let repo = Repo::discover(&file.project).await?;
        let (dockerfile, context) = (inside(repo.root(), &self.dockerfile)?, inside(repo.root(), &self.context)?);
        let instructions = std::fs::read(&dockerfile).context(|| format!("cannot read {}", dockerfile.display()))?;
        let instructions = String::from_utf8_lossy(&instructions);
        let in_context = |path| Some(repo.root().join(path).strip_prefix(&context).ok()?.to_owned());
        let files: Vec<_> = repo.files().await?.into_iter().filter_map(in_context).collect();
        let archive = async { tokio::task::spawn_blocking(move || pack(&context, files, &dockerfile)).await? };
        let archive = Payload::from_file(archive.await.context(|| "cannot pack the build context")?)?;

        // The classic builder takes a base that is at hand, whatever platform it is for.
        for (base, has_own_platform) in Vec::from_iter(bases(&instructions)) {
            if !has_own_platform && check_image(base).is_ok() {
                replace_if_foreign(client, base, platform, spec).await?;
            }
        }
        let mut args = platform_args(client, platform, &instructions).await?;
        args.extend(self.args.clone());
        let platform = Platform::parameter(platform);
        let tag = format!("sandfan-devcontainer:{}", digest(file.id() + &platform, 8));
        let options = BuildImageOptions {
            dockerfile: DOCKERFILE.into(),
            t: Some(tag.clone()),
            forcerm: true,
            buildargs: Some(args),
            target: self.target.clone(),
            platform,
            ..Default::default()
        };
        let client = client.clone().with_timeout(SILENCE);
        let body = bollard::body_try_stream(archive.chunks());
        let mut build = client.build_image(options, Some(logins(&instructions).await), Some(body)).boxed();
        let mut log = VecDeque::new();
        while let Some(news) = next_within(SILENCE, "build the image", &mut build).await? {
            let tail = || Vec::from(log.clone()).join(" | ");
            let news = news.map_err(|error| {
                let may_need_buildkit = BUILDKIT_SIGNS.iter().any(|sign| instructions.contains(sign));
                let fix = if may_need_buildkit { format!(". If it needs BuildKit, {PREBUILD}") } else { String::new() };
                Error::other(format!("{:#}; its log ends: {}{fix}", failed("build the image", error), tail()))
            })?;
            let lines = news.stream.as_deref().unwrap_or_default().lines().map(|line| one_line(line, 200));
            for line in lines.filter(|line| !line.is_empty()) {
                spec.report(Progress::Step(format!("building the image: {line}")));
                log.push_back(line);
                log.drain(..log.len().saturating_sub(LOG_TAIL));
            }
        }
        Ok(tag)
    }
}

/// BuildKit sets these arguments by itself, and the classic builder would leave them empty.
async fn platform_args(
    client: &Docker,
    target: Option<&Platform>,
    instructions: &str,
) -> Result<HashMap<String, String>> {
    let architecture = client.version().await.to("ask for the daemon's platform")?.arch.unwrap_or_default();
    let daemon = Platform { architecture, variant: None };
    let mut args = HashMap::new();
    for (role, platform) in [("BUILD", &daemon), ("TARGET", target.unwrap_or(&daemon))] {
        args.insert(format!("{role}PLATFORM"), platform.to_string());
        args.insert(format!("{role}OS"), "linux".into());
        args.insert(format!("{role}ARCH"), platform.architecture.clone());
        args.insert(format!("{role}VARIANT"), platform.variant.clone().unwrap_or_default());
    }
    args.retain(|name, _| instructions.contains(name));
    Ok(args)
}

/// The image of each `FROM` line, and whether the line has an option, which can only be a platform of its own.
fn bases(instructions: &str) -> impl Iterator<Item = (&str, bool)> {
    instructions.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|instruction| instruction.eq_ignore_ascii_case("from"))?;
        let has_option = words.clone().next()?.starts_with("--");
        Some((words.find(|word| !word.starts_with("--"))?, has_option))
    })
}

/// The user's logins for the registries that `FROM` lines name.
async fn logins(instructions: &str) -> HashMap<String, bollard::auth::DockerCredentials> {
    let mut logins = HashMap::new();
    for (image, _) in Vec::from_iter(bases(instructions)) {
        logins.extend(login(registry(image)).await.map(|login| (registry(image).to_owned(), login)));
    }
    logins
}

/// The patterns of a `.dockerignore`, each with whether it excludes.
struct Ignore(Vec<(GlobMatcher, bool)>);

impl Ignore {
    fn parse(text: &str) -> Self {
        let rule = |line: &str| {
            let pattern = line.trim_start_matches('!').trim().trim_start_matches("./").trim_matches('/');
            let glob = GlobBuilder::new(pattern).literal_separator(true).build().ok()?;
            Some((glob.compile_matcher(), !line.starts_with('!')))
        };
        let lines = text.lines().map(str::trim);
        Self(lines.filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(rule).collect())
    }

    /// The last pattern that matches the path, or a folder around it, decides.
    fn excludes(&self, path: &Path) -> bool {
        let parts = || path.ancestors().filter(|part| !part.as_os_str().is_empty());
        self.0.iter().rfind(|(glob, _)| parts().any(|part| glob.is_match(part))).is_some_and(|(_, excludes)| *excludes)
    }
}

/// `files` leaves out what git ignores, so that no secret of the checkout gets into an image.
fn pack(context: &Path, files: Vec<PathBuf>, dockerfile: &Path) -> io::Result<File> {
    let ignore = match super::file::read_text(&context.join(".dockerignore")) {
        Err(error) if error.kind() == sandfan_core::ErrorKind::NotFound => Ignore::parse(""),
        text => Ignore::parse(&text.map_err(io::Error::other)?),
    };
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
