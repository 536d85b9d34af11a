//! Checks that git, the providers and the agents are ready for a run. It creates nothing, and starts no agent.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use sandfan_agents::Agent;
use sandfan_core::{AnyProvider, Capability, Error, ErrorKind, Hint, Provider, Result};
use sandfan_git::Repo;
use serde::Serialize;

use crate::{Config, Registry};

/// How long a provider gets to answer.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const OLDEST_GIT: (u32, u32) = (2, 31);
const OLDEST_GIT_THAT_MERGES: (u32, u32) = (2, 38);

/// How one [`Finding`] came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It is ready.
    Passed,
    /// Some uses of it would fail.
    Warning,
    /// It is not ready, and the config needs it.
    Failed,
    /// It is not ready, and the config does not name it.
    Unused,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What was found out about one thing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The thing: `git`, `repository`, `config`, `provider/NAME` or `agent/NAME`.
    pub name: String,
    /// Whether it is ready.
    pub status: Health,
    /// What was seen.
    pub detail: String,
    /// What to do, unless it passed.
    pub fix: Option<String>,
    /// What else to try, for the program to word after the fix, or else after the detail.
    #[serde(skip)]
    pub hint: Option<Hint>,
}

impl Finding {
    fn passed(name: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status: Health::Passed, detail: detail.into(), fix: None, hint: None }
    }

    fn problem(name: impl Into<String>, status: Health, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status, fix: Some(fix.into()), ..Self::passed(name, detail) }
    }
}

/// Checks git, the repository that holds `folder`, and each provider and agent of `config`, which may
/// have failed to load. The providers are asked all at once, and each gets 20 seconds.
pub async fn examine(folder: impl AsRef<Path>, config: Result<&Config>) -> Vec<Finding> {
    let mut findings = vec![git().await];
    if findings[0].status != Health::Failed {
        findings.push(repository(folder.as_ref()).await);
    }
    let config = match config {
        Ok(config) => config,
        Err(error) => {
            let fix = "correct that file; providers and agents are checked once it loads";
            findings.push(Finding::problem("config", Health::Failed, format!("{error:#}"), fix));
            return findings;
        }
    };
    findings.push(match &config.source_names()[..] {
        [] => Finding { hint: Some(Hint::Init), ..Finding::passed("config", "no file") },
        names => Finding::passed("config", names.join(", ")),
    });
    let named = Vec::from_iter(config.provider_names());
    let others = Registry::default().kinds.into_keys().filter(|kind| !named.contains(kind));
    let checks = named.iter().copied().chain(others).map(|name| provider(config, name, named.contains(&name)));
    findings.extend(futures::future::join_all(Vec::from_iter(checks)).await);
    findings.extend(config.agents().map(|(name, found, is_named)| agent(config, name, found, is_named)));
    findings
}

async fn git() -> Finding {
    let output = sandfan_process::output(tokio::process::Command::new("git").arg("--version").kill_on_drop(true)).await;
    let said = output.map(|output| sandfan_core::text::one_line(output.stdout, 70)).unwrap_or_default();
    let mut numbers = said.split([' ', '.']).filter_map(|word| word.parse().ok());
    let problem = |status, detail| Finding::problem("git", status, detail, "install git 2.38 or later, first on PATH");
    match numbers.next().zip(numbers.next()) {
        None => problem(Health::Failed, "git does not run".to_owned()),
        Some(found) if found < OLDEST_GIT => problem(Health::Failed, format!("{said} is too old")),
        Some(found) if found < OLDEST_GIT_THAT_MERGES => {
            problem(Health::Warning, format!("{said} cannot merge tasks' work"))
        }
        Some(_) => Finding::passed("git", said),
    }
}

async fn repository(folder: &Path) -> Finding {
    let problem = |status, error: Error, fix| Finding::problem("repository", status, format!("{error:#}"), fix);
    match Repo::discover(folder).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            problem(Health::Warning, error, "to run tasks, go to one, or make one with `git init` and a commit")
        }
        Err(error) => problem(Health::Failed, error, "do as git says, until `git status` works here"),
        Ok(repo) => match repo.resolve("HEAD").await {
            Ok(_) => Finding::passed("repository", repo.root().display().to_string()),
            Err(error) => problem(Health::Failed, error, "make a first commit, which tasks start from"),
        },
    }
}

async fn provider(config: &Config, name: &str, is_named: bool) -> Finding {
    let subject = format!("provider/{name}");
    let provider = match config.provider(name) {
        Ok(provider) => provider,
        Err(error) => {
            let status = if name == config.default_provider_name() { Health::Failed } else { Health::Unused };
            let fix = "change the config as that says, or use another provider";
            return Finding::problem(subject, status, error.message(), fix);
        }
    };
    let silent = || Err(Error::new(ErrorKind::Timeout, "it does not answer"));
    let Err(error) = tokio::time::timeout(CHECK_TIMEOUT, provider.check()).await.unwrap_or_else(|_| silent()) else {
        let capabilities = Vec::from_iter(provider.capabilities().iter().map(|capability| capability.to_string()));
        return Finding::passed(subject, capabilities.join(", "));
    };
    let mut hint = error.hint().cloned();
    let fix = match (error.kind(), provider.kind()) {
        (ErrorKind::Auth, "ssh") => "make `ssh HOST` work with no question, by a key or the SSH agent",
        (ErrorKind::Auth, _) => {
            "set the credential that this names, in your environment or your own sandfan/config.toml"
        }
        (ErrorKind::Transport | ErrorKind::Timeout, "docker") => "start Docker, or point DOCKER_HOST at its daemon",
        (ErrorKind::Transport | ErrorKind::Timeout, _) => "check its address, your network and any proxy",
        _ => {
            hint.get_or_insert(Hint::LogMore);
            "do as that says"
        }
    };
    let causes = std::iter::successors(std::error::Error::source(&error), |&error| error.source());
    let detail = causes.fold(error.message().to_owned(), |detail, cause| format!("{detail}: {cause}"));
    let status = if is_named { Health::Failed } else { Health::Unused };
    Finding { hint, ..Finding::problem(subject, status, detail, fix) }
}

fn agent(config: &Config, name: &str, found: &Result<Agent>, is_named: bool) -> Finding {
    let subject = format!("agent/{name}");
    let agent = match found {
        Ok(agent) => agent,
        Err(error) => {
            let status = if is_named { Health::Failed } else { Health::Warning };
            return Finding::problem(subject, status, error.message(), "correct its definition, or its name");
        }
    };
    let isolates = |provider: &AnyProvider| provider.capabilities().has(Capability::Isolation);
    let needs_key =
        |name: &&str| config.provider(name).is_ok_and(|provider| isolates(&provider) && !provider.has_secrets());
    let program = agent.program();
    let default = config.default_provider_name();
    // A sandbox, or an SSH host, has programs of its own.
    let runs_here = config.provider(default).is_ok_and(|provider| provider.is_local() && !isolates(&provider));
    let path = which::which(program).or_else(|_| which::which_in(program, None::<&str>, config.project())).ok();
    if path.is_none() && (runs_here || !is_named) {
        let status = if is_named { Health::Failed } else { Health::Unused };
        let fix = format!("install `{program}`, or add its folder to PATH");
        return Finding::problem(subject, status, format!("`{program}` is not on PATH"), fix);
    }
    let is_set = |variable: &str| {
        std::env::var_os(variable).is_some_and(sandfan_agents::is_on) || config.variable("", variable).is_some()
    };
    if let Some(sandbox) = [default].into_iter().chain(config.provider_names()).find(needs_key)
        && let Err(error) = agent.check_for_sandbox(config.project(), is_set)
    {
        let is_default = config.default_agent() == Some(name) && sandbox == default;
        let status = if is_default { Health::Failed } else { Health::Warning };
        let detail = format!("it has no credential for `{sandbox}`, where your login files are not copied");
        return Finding::problem(subject, status, detail, error.message());
    }
    Finding::passed(subject, path.map_or(format!("it runs on `{default}`"), |path| path.display().to_string()))
}
