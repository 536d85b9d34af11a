//! A first `sandfan.toml` for a repository.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandfan_agents::Agent;
use sandfan_core::{Labels, Result};
use sandfan_git::Repo;

/// What a lockfile says about a project.
struct Toolchain {
    lockfile: &'static str,
    /// Of several lockfiles for one manifest, the first in [`TOOLCHAINS`] counts.
    manifest: &'static str,
    /// The other files that its install reads.
    settings: &'static [&'static str],
    install: &'static str,
    test: &'static str,
    image: &'static str,
}

const NODE: Toolchain = Toolchain {
    lockfile: "package-lock.json",
    manifest: "package.json",
    settings: &[".npmrc", "patches/**"],
    install: "npm ci",
    test: "npm test",
    image: "node:22",
};
const PYTHON: Toolchain = Toolchain {
    lockfile: "uv.lock",
    manifest: "pyproject.toml",
    settings: &[".python-version"],
    install: "uv sync --frozen",
    test: "uv run pytest",
    image: "python:3.12",
};

const TOOLCHAINS: &[Toolchain] = &[
    Toolchain {
        lockfile: "pnpm-lock.yaml",
        settings: &[".npmrc", "patches/**", "pnpm-workspace.yaml"],
        install: "pnpm install --frozen-lockfile",
        test: "pnpm test",
        ..NODE
    },
    // Yarn 2 and later take this flag as their `--immutable`.
    Toolchain {
        lockfile: "yarn.lock",
        settings: &[".npmrc", "patches/**", ".yarnrc*", ".yarn/**"],
        install: "yarn install --frozen-lockfile",
        test: "yarn test",
        ..NODE
    },
    Toolchain { lockfile: "bun.lock", install: "bun install --frozen-lockfile", test: "bun test", ..NODE },
    Toolchain { lockfile: "bun.lockb", install: "bun install --frozen-lockfile", test: "bun test", ..NODE },
    NODE,
    PYTHON,
    Toolchain { lockfile: "poetry.lock", install: "poetry install", test: "poetry run pytest", ..PYTHON },
    Toolchain {
        lockfile: "Pipfile.lock",
        manifest: "Pipfile",
        install: "pipenv sync --dev",
        test: "pipenv run pytest",
        ..PYTHON
    },
    Toolchain {
        lockfile: "Cargo.lock",
        manifest: "Cargo.toml",
        settings: &[".cargo/*", "rust-toolchain*"],
        install: "cargo fetch --locked",
        test: "cargo test",
        image: "rust:1",
    },
    Toolchain {
        lockfile: "go.sum",
        manifest: "go.mod",
        settings: &["go.work"],
        install: "go mod download",
        test: "go test ./...",
        image: "golang:1",
    },
    Toolchain {
        lockfile: "Gemfile.lock",
        manifest: "Gemfile",
        settings: &["*.gemspec"],
        install: "bundle install",
        test: "bundle exec rake",
        image: "ruby:3",
    },
    Toolchain {
        lockfile: "composer.lock",
        manifest: "composer.json",
        settings: &[],
        install: "composer install",
        test: "composer test",
        image: "composer:2",
    },
];

/// Each toolchain with its folder: the root, or else one just below it.
fn toolchains(files: &BTreeSet<PathBuf>) -> Vec<(&str, &'static Toolchain)> {
    let folders = files.iter().filter_map(|file| file.parent()?.to_str()).filter(|folder| Labels::is_valid(folder));
    let mut found: Vec<(&str, &Toolchain)> = Vec::new();
    for folder in [""].into_iter().chain(BTreeSet::from_iter(folders)) {
        for toolchain in TOOLCHAINS {
            let is_covered =
                found.iter().any(|(at, known)| known.manifest == toolchain.manifest && ["", folder].contains(at));
            if !is_covered && files.contains(&Path::new(folder).join(toolchain.lockfile)) {
                found.push((folder, toolchain));
            }
        }
    }
    found
}

/// Returns a short, commented `sandfan.toml` for `repo`. Its agent is the first built-in one on `PATH`,
/// and its `prepare` follows from the repository's lockfiles. It writes nothing, and runs neither.
pub async fn starter_config(repo: &Repo) -> Result<String> {
    let files = BTreeSet::from_iter(repo.files().await?);
    let agents = Agent::built_in().filter(|agent| which::which(agent.program()).is_ok());
    Ok(write(&files, &Vec::from_iter(agents.map(|agent| agent.kind()))))
}

fn write(files: &BTreeSet<PathBuf>, agents: &[&str]) -> String {
    let found = toolchains(files);
    let line = |of: fn(&Toolchain) -> &str| {
        let step = |(folder, toolchain): &(&str, &Toolchain)| match *folder {
            "" => of(toolchain).to_owned(),
            _ => format!("(cd {folder} && {})", of(toolchain)),
        };
        Vec::from_iter(found.iter().map(step)).join(" && ")
    };
    let agent = match agents {
        [] => "# No agent was found on PATH; `sandfan doctor` lists the built-in ones.\n# agent = \"claude\"".into(),
        [only] => format!("agent = {only:?}"),
        [first, others @ ..] => format!("# Also on this machine: {}.\nagent = {first:?}", others.join(", ")),
    };
    let inputs = found.iter().flat_map(|(_, tool)| [&tool.lockfile, &tool.manifest].into_iter().chain(tool.settings));
    let inputs = Vec::from_iter(BTreeSet::from_iter(inputs.map(|name| format!("**/{name}"))));
    let (prepare, verify) = if found.is_empty() {
        ("# prepare = \"make deps\"".into(), "make test".into())
    } else {
        (format!("prepare = {:?}\nprepare_files = {inputs:?}", line(|tool| tool.install)), line(|tool| tool.test))
    };
    let has_devcontainer =
        [".devcontainer/devcontainer.json", ".devcontainer.json"].iter().any(|name| files.contains(Path::new(name)));
    let image = match found.first() {
        _ if has_devcontainer => "\n# devcontainer = true".into(),
        Some((_, toolchain)) => format!("\n# image = {:?}", toolchain.image),
        None => String::new(),
    };
    format!(
        r#"# sandfan's settings for this repository. `sandfan doctor` checks them.
version = 1

[defaults]
{agent}

# Runs first in each workspace. What it makes stays off the branch.
{prepare}

# A task then succeeds only if this passes, within this time for each step.
# verify = {verify:?}
# timeout = "30m"

# Tasks run in git worktrees, which are not sandboxes. For containers:
# provider = "docker"
# [providers.docker]{image}
"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepare(files: &[&str]) -> Option<String> {
        let text = write(&files.iter().map(PathBuf::from).collect(), &["codex", "grok"]);
        let uncommented =
            text.lines().map(|line| line.strip_prefix("# ").filter(|rest| rest.contains(['=', '['])).unwrap_or(line));
        for text in [&text, &Vec::from_iter(uncommented).join("\n")] {
            let config =
                crate::Config::builder(".").registry(crate::Registry::default()).reader("starter", text.as_bytes());
            assert!(!cfg!(feature = "docker") || config.and_then(crate::ConfigBuilder::build).is_ok(), "{text}");
        }
        Some(text.parse::<toml::Table>().unwrap()["defaults"].get("prepare")?.as_str()?.into())
    }

    #[test]
    fn prepare_follows_from_the_lockfiles() {
        assert_eq!(prepare(&["README", "a b/package-lock.json", "deep/er/Cargo.lock"]), None);
        assert_eq!(
            prepare(&["package-lock.json", "pnpm-lock.yaml", "web/yarn.lock"]).unwrap(),
            "pnpm install --frozen-lockfile"
        );
        assert_eq!(
            prepare(&["Cargo.lock", "web/package-lock.json", ".devcontainer.json"]).unwrap(),
            "cargo fetch --locked && (cd web && npm ci)"
        );
        TOOLCHAINS.iter().for_each(|toolchain| assert_eq!(prepare(&[toolchain.lockfile]).unwrap(), toolchain.install));
    }
}
