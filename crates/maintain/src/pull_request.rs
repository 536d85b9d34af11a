//! Pushes a run's branches, and opens a pull request for each through the user's `gh`.

use std::fmt;
use std::process::{Output, Stdio};

use itertools::Itertools;
use sandfan_core::text::{one_line, shorten};
use sandfan_core::{Context, Error, ErrorKind, Hint, Result};
use sandfan_plan::{Settings, StoredPlan};
use sandfan_runner::StoredRun;
use sandfan_workspaces::summary;
use serde::Serialize;
use tokio::io::AsyncWriteExt;

use crate::results::{Results, RunTask, Work};

/// GitHub takes 65,536 characters.
const MAX_BODY: usize = 60_000;

/// What `Runner::open_pull_requests` is to do. By default it opens one for every task that succeeded.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PullRequests {
    tasks: Vec<String>,
    remote: Option<String>,
    base: Option<String>,
    draft: bool,
    force: bool,
}

/// What became of one task's pull request.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PullRequest {
    /// The task.
    pub id: String,
    /// Whether there is one.
    pub status: PullRequestStatus,
    /// The task's branch.
    pub branch: Option<String>,
    /// Where it is.
    pub url: Option<String>,
    /// Why there is none.
    pub error: Option<String>,
    /// What would open one.
    #[serde(skip)]
    pub hint: Option<Hint>,
}

/// Whether a task has a pull request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PullRequestStatus {
    /// It is new.
    Opened,
    /// It was there already, and now has the branch's latest commits.
    Updated,
    /// The branch was not pushed, since it may hold a secret or there is none.
    Rejected,
    /// `git push` or `gh` failed.
    Failed,
}

impl fmt::Display for PullRequestStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl PullRequests {
    /// Adds a task, or a matrix, whatever its outcome. Others are then left out.
    pub fn task(mut self, id: impl Into<String>) -> Self {
        self.tasks.push(id.into());
        self
    }

    /// Names the remote to push to. By default it is the one that `git push` would use.
    pub fn remote(mut self, name: impl Into<String>) -> Self {
        self.remote = Some(name.into());
        self
    }

    /// Names the branch to merge into. By default it is the one that `HEAD` follows, or else `gh`'s choice.
    pub fn base(mut self, branch: impl Into<String>) -> Self {
        self.base = Some(branch.into());
        self
    }

    /// Sets whether they are drafts.
    pub fn draft(mut self, on: bool) -> Self {
        self.draft = on;
        self
    }

    /// Sets whether a branch that holds a secret, or the checkout's uncommitted changes, is pushed all the same.
    pub fn force(mut self, on: bool) -> Self {
        self.force = on;
        self
    }
}

/// Pushes branches of `run`, and opens a pull request for each. It is safe to repeat.
pub async fn open_pull_requests(
    settings: &Settings,
    run: &StoredRun,
    plan: &StoredPlan,
    wanted: &PullRequests,
) -> Result<Vec<PullRequest>> {
    let repo = &settings.repo;
    let results = Results::read(settings, run, plan).await?;
    let chosen = results.choose(&wanted.tasks)?;
    let remote = repo.push_remote(wanted.remote.as_deref()).await?;
    let path = std::env::var_os("PATH").unwrap_or_default();
    if !std::env::split_paths(&path).any(|folder| folder.join("gh").is_file()) {
        let message = "nothing was pushed, since `gh` is not on PATH: install GitHub's CLI, and run `gh auth login`";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    if results.plan.base_is_loose && !wanted.force && !repo.is_ancestor(&results.base, &results.head).await? {
        let why = "every branch holds the changes that were uncommitted when the run started";
        return Err(Error::invalid(format!("nothing was pushed, since {why}")).with_hint(Hint::Force));
    }
    let base = match &wanted.base {
        Some(base) => Some(base.clone()),
        None => repo.upstream_branch().await,
    };
    let gh = Gh { settings: &results.plan.settings, draft: wanted.draft };
    let fork_owner = gh.fork_owner(&remote).await?;
    let mut requests: Vec<PullRequest> = Vec::new();
    for task in chosen {
        let RunTask { spec, state } = task;
        let work = results.work_of(state).await;
        if wanted.tasks.is_empty() && state.branch.is_none() && matches!(work, Ok(None)) {
            continue;
        }
        // On top of the pull request of the one task that it came after, it shows only its own work.
        // A branch in a fork cannot be a base.
        let is_below = |other: &&PullRequest| spec.after == [other.id.as_str()] && other.url.is_some();
        let below = if fork_owner.is_some() { None } else { requests.iter().find(is_below) };
        let base = below.and_then(|below| below.branch.as_ref()).or(base.as_ref());
        let branch = work.as_ref().ok().and_then(|work| work.as_ref()?.branch.clone()).or(state.branch.clone());
        let mut hint = None;
        let open = async {
            let Some((Work { commit, .. }, branch)) = work?.zip(branch.as_ref()) else {
                return Ok((PullRequestStatus::Rejected, "it has no branch".into()));
            };
            if repo.branch_tip(branch).await?.is_some_and(|tip| tip != commit) {
                return Err(Error::other(format!("its branch was deleted, and {branch} is a later run's")));
            }
            if !wanted.force
                && let Some(secrets) = results.about_secrets(state, &commit, &results.base).await?
            {
                hint = Some(Hint::Force);
                return Ok((PullRequestStatus::Rejected, secrets));
            }
            repo.push(&remote, branch).await?;
            let head = fork_owner.as_ref().map_or(branch.clone(), |owner| format!("{owner}:{branch}"));
            gh.open(task, &head, base).await
        };
        let (status, text) = open.await.unwrap_or_else(|error| (PullRequestStatus::Failed, format!("{error:#}")));
        let (url, error) = match status {
            PullRequestStatus::Opened | PullRequestStatus::Updated => (Some(text), None),
            _ => (None, Some(results.plan.settings.secrets.mask(&text))),
        };
        requests.push(PullRequest { id: spec.id.clone(), status, branch, url, error, hint });
    }
    Ok(requests)
}

/// The user's `gh`, in the run's repository.
struct Gh<'a> {
    settings: &'a Settings,
    draft: bool,
}

impl Gh<'_> {
    async fn run(&self, arguments: &[&str], input: &str) -> Result<Output> {
        let mut gh = tokio::process::Command::new("gh");
        gh.args(arguments).env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").current_dir(self.settings.repo.root());
        gh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = sandfan_process::spawn(&mut gh).context(|| "cannot start gh")?;
        let stdin = child.stdin.take();
        let feed = async { stdin?.write_all(input.as_bytes()).await.ok() };
        let (_, output) = tokio::join!(feed, child.wait_with_output());
        output.context(|| "cannot read gh's output")
    }

    /// The owner of `remote`, if that is not the repository in which `gh` opens pull requests.
    async fn fork_owner(&self, remote: &str) -> Result<Option<String>> {
        let Some(pushed_to) = self.settings.repo.hosted_name(remote).await else { return Ok(None) };
        let target = self.view(None).await?;
        let [host, owner, name] = &target;
        if pushed_to.eq_ignore_ascii_case(&format!("{owner}/{name}")) {
            return Ok(None);
        }
        // The remote's URL may be from before a repository or its owner was renamed.
        let source = self.view(Some(&format!("{host}/{pushed_to}"))).await?;
        let [_, owner, _] = &source;
        Ok((source != target).then(|| owner.clone()))
    }

    /// The host, owner and name that a repository has today. By default it is the one that `gh` takes this checkout for.
    async fn view(&self, repository: Option<&str>) -> Result<[String; 3]> {
        let arguments = [&["repo", "view"], repository.as_slice(), &["--json", "url", "--jq", ".url"]].concat();
        let output = self.run(&arguments, "").await?;
        if output.status.success()
            && let Some([_scheme, "", host, owner, name]) =
                String::from_utf8_lossy(&output.stdout).trim().split('/').collect_array()
        {
            return Ok([host, owner, name].map(Into::into));
        }
        let repository = repository.unwrap_or("the repository");
        let said = self.settings.secrets.mask(&one_line(&output.stderr, 1000));
        Err(Error::other(format!("nothing was pushed, since gh cannot find {repository}: {said}")))
    }

    /// `head` is a branch, with `OWNER:` before it if it is in a fork.
    async fn open(&self, task: RunTask<'_>, head: &str, base: Option<&String>) -> Result<(PullRequestStatus, String)> {
        let title = self.settings.public_subject(task.spec);
        let mut body = self.settings.secrets.mask(&summary(task.state));
        if body.trim().is_empty() {
            body = format!("The work of the task `{}`.\n", task.spec.id);
        }
        let mut arguments = vec!["pr", "create", "--head", head, "--title", &title, "--body-file", "-"];
        if let Some(base) = base {
            arguments.extend(["--base", base]);
        }
        arguments.extend(self.draft.then_some("--draft"));
        let output = self.run(&arguments, &shorten(&body, MAX_BODY)).await?;
        let last_line =
            |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().lines().last().unwrap_or_default().to_owned();
        if output.status.success() {
            Ok((PullRequestStatus::Opened, last_line(&output.stdout)))
        } else if String::from_utf8_lossy(&output.stderr).contains("already exists") {
            Ok((PullRequestStatus::Updated, last_line(&output.stderr)))
        } else {
            Err(Error::other(format!("the branch is pushed, but gh failed: {}", one_line(&output.stderr, 1000))))
        }
    }
}
