//! Runs `prepare` and an agent's install once, in a workspace that is only there to have its snapshot
//! taken. Whatever goes wrong there, each task then does its own set-up, and reports how that went.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use sandfan_core::{
    AnyWorkspace, Command, Error, ErrorKind, Hint, JobEnd, ObjectId, Provider, Result, Workspace, async_trait, digest,
};
use sandfan_plan::{AgentOn, Environment, Phase, RunPlan, Settings, TaskSpec};
use sandfan_process::reports;
use sandfan_runner::{Opened, job_id, lossy};
use tokio::sync::Mutex;

use crate::layers::recorded::Recorded;
use crate::layers::{Layer, agent_program};
use crate::records::WorkspaceRecord;
use crate::records::snapshots::MAX_KEPT;

/// How long that workspace lasts with no `timeout` and nothing to renew it. It may hold a GPU.
const LIFETIME: Duration = Duration::from_secs(3600);
const RENEW_EVERY: Duration = Duration::from_secs(60);

/// Package managers, compilers and their libraries read variables that start like this, although no file names them.
const TOOL_PREFIXES: &str = "BUNDLE_ CARGO_ CC CFLAGS CGO_ CMAKE_ CONDA_ CUDA_ CXX GOARCH GOFLAGS GOOS GOPR GRADLE_ HF_ \
    JAVA_ LDFLAGS MAVEN_ NODE_ NPM_CONFIG_ PIP_ PNPM_ POETRY_ PYENV_ PYTHON RAILS_ RUST TORCH_ UV_ YARN_";

/// Files that a `prepare` reads without naming them.
const BUILD_FILES: &str = ".npmrc .yarnrc.yml build.gradle build.rs CMakeLists.txt Gemfile justfile Makefile package.json pom.xml pyproject.toml setup.py";

fn is_read_by_tools(name: &str) -> bool {
    TOOL_PREFIXES.split_whitespace().any(|prefix| name.to_ascii_uppercase().starts_with(prefix))
}

/// The name of a snapshot or the lack of one, once it has been looked for. The task that is looking holds the lock.
type Lookup = Arc<Mutex<Option<Option<String>>>>;

/// The set-ups of one run.
#[derive(Debug)]
pub(crate) struct SetUps {
    /// How many tasks have each recipe.
    uses: HashMap<String, usize>,
    /// By provider, recipe and base.
    lookups: Mutex<HashMap<(String, String, ObjectId), Lookup>>,
}

impl SetUps {
    pub(crate) fn new(plan: &RunPlan) -> Self {
        let uses = plan.tasks.iter().filter_map(|task| recipe(&plan.settings, task)).counts();
        Self { uses, lookups: Mutex::default() }
    }

    /// A sweep whose tasks all differ would only push one snapshot out with the next.
    fn is_worth_taking(&self, recipe: &str) -> bool {
        self.uses.len() <= MAX_KEPT || self.uses.get(recipe) > Some(&1)
    }
}

/// A digest of all in a task that decides its set-up. `None` if it has none that others could share.
pub(crate) fn recipe(settings: &Settings, task: &TaskSpec) -> Option<String> {
    let installer = settings.installer_of(task);
    let line = task.prepare.as_deref();
    if task.caching.is_off || task.agent_on == AgentOn::Host || (installer.is_none() && line.is_none()) {
        return None;
    }
    let env = Environment::new(task, settings.agent_of(task), "");
    let argv = installer.as_ref().map(Command::get_argv);
    let mut texts = argv.into_iter().flatten().filter_map(|word| word.to_str()).chain(line);
    let is_personal = |text: &str| {
        let mut words = text.split(|char: char| !char.is_ascii_alphanumeric() && char != '_');
        let given = ["SANDFAN_INPUTS", "SANDFAN_AGAINST", "SANDFAN_PATCH"];
        words.any(|word| env.own_names().chain(given).any(|name| name == word)) || settings.secrets.are_in(text)
    };
    if texts.any(is_personal) || (line.is_some() && !task.collect.is_empty()) {
        return None;
    }
    let machine = (&task.resources.gpu, task.resources.network);
    let recipe = (line, argv, task.plain_env(&settings.secrets), &task.caching.files, machine);
    // A provider may choose its image by the agent. An installer tells agents apart already.
    let agent = if task.install { "" } else { task.agent_name() };
    Some(digest(format!("{recipe:?}{}{agent}", task.folders.of(Phase::Prepare)), 16))
}

async fn run_script(workspace: &AnyWorkspace, code: &'static str, argument: &str) -> Result<String> {
    let output = workspace.exec(&Command::shell(code).arg(reports::prefix(workspace.files())).arg(argument)).await?;
    if !output.status.success() {
        return Err(Error::other(sandfan_core::text::one_line(&output.stderr, 300)));
    }
    Ok(output.stdout_text().trim().into())
}

/// What a snapshot is found by.
struct Keys {
    /// For one that fits any commit with the same `prepare_files`.
    loose: String,
    /// For one that holds changes to this commit's files.
    exact: String,
}

/// Starts a task's workspace from a snapshot of its set-up.
pub(crate) struct SetUpCache<'a> {
    pub(crate) inner: Recorded<'a>,
    pub(crate) set_ups: &'a SetUps,
    pub(crate) recipe: String,
}

#[async_trait]
impl Layer for SetUpCache<'_> {
    async fn create(&self, mut record: WorkspaceRecord) -> Result<Opened> {
        if record.snapshot.is_none() {
            record.snapshot = Box::pin(self.snapshot_for(&record)).await?;
        }
        let has_snapshot = record.snapshot.is_some();
        let mut opened = self.inner.create(record).await?;
        if has_snapshot {
            let task = self.inner.task;
            let restore = run_script(&opened.workspace, include_str!("sh/restore_set_up.sh"), &self.recipe);
            let restored = task.cancel.unless(restore).await?;
            if restored == "files" {
                opened.workspace.set_aside(&task.spec().diff_options(), None).await?;
            }
            opened.is_set_up = !restored.is_empty();
        }
        Ok(opened)
    }

    async fn reopen(&self, record: &WorkspaceRecord) -> Result<Opened> {
        self.inner.reopen(record).await
    }
}

impl SetUpCache<'_> {
    /// The snapshot that the workspace is to start from. Of the tasks that can share one, the first takes it.
    async fn snapshot_for(&self, record: &WorkspaceRecord) -> Result<Option<String>> {
        let task = self.inner.task;
        let key = (record.provider.clone(), self.recipe.clone(), record.base.clone());
        let lookup = self.set_ups.lookups.lock().await.entry(key).or_default().clone();
        let mut known = task.cancel.unless(async { Ok(lookup.lock().await) }).await?;
        if let Some(found) = &*known {
            return Ok(found.clone());
        }
        let found = match self.find_or_take(record).await {
            Err(error) if error.kind() != ErrorKind::Cancelled => {
                task.notice(format!("set-up runs in each workspace, with no snapshot: {error:#}"));
                None
            }
            found => found?,
        };
        *known = Some(found.clone());
        Ok(found)
    }

    async fn find_or_take(&self, record: &WorkspaceRecord) -> Result<Option<String>> {
        let Recorded { workspaces, task, named } = self.inner;
        let provider = &named.provider;
        let Some(keys) = self.keys(record).await? else { return Ok(None) };
        if workspaces.is_refused(&keys.loose) {
            return Ok(None);
        }
        let kept = task.cancel.unless(workspaces.snapshots(&named.name, provider)).await?;
        if let Some(snapshot) = kept.iter().find(|snapshot| snapshot.key == keys.loose || snapshot.key == keys.exact) {
            workspaces.note_use(&snapshot.key, record);
            return Ok(Some(snapshot.name.clone()));
        }
        // Nothing else starts from a merge that is being tested, or from the work of this task's `after`.
        let is_used_once = record.base != task.run.base || task.settings().is_for_merge;
        if (keys.loose == keys.exact && is_used_once) || !self.set_ups.is_worth_taking(&self.recipe) {
            return Ok(None);
        }

        // The agent gets it the image that its tasks would get. By the name, a provider knows that it has no secrets.
        let for_snapshot = WorkspaceRecord {
            run: record.run.clone(),
            provider_config: record.provider_config.clone(),
            pinned: record.pinned,
            is_for_snapshot: true,
            ..workspaces.plan(&named.name, task.spec().agent_name(), Some("set-up"), record.base.clone())
        };
        let taken = self.take(&for_snapshot, &keys).await;
        if let Err(error) = workspaces.destroy(provider, &for_snapshot.id).await {
            task.advise(format!("the workspace {} could not be removed: {error:#}", for_snapshot.id), Some(Hint::Gc));
        }
        if let Ok(Some(_)) = taken {
            for old in kept.iter().skip(MAX_KEPT - 1).filter(|old| !workspaces.needs(old)) {
                workspaces.remove_snapshot(provider, old).await.ok();
            }
        }
        taken
    }

    /// `None` if the set-up cannot be shared.
    async fn keys(&self, record: &WorkspaceRecord) -> Result<Option<Keys>> {
        let Recorded { workspaces, task, named } = self.inner;
        let Some(store) = named.provider.snapshots() else { return Ok(None) };
        let Some(origin) = task.cancel.unless(store.origin(&self.inner.spec(record))).await? else { return Ok(None) };
        if self.may_read_withheld_variables(&record.base).await? {
            return Ok(None);
        }
        let key = |files: String| digest(format!("{:?}", (named.provider.kind(), &origin, &self.recipe, files)), 8);
        let exact = key(workspaces.repo.digest_files(&record.base, &[]).await? + &self.included_versions().await?);
        let globs = &task.spec().caching.files;
        let loose = match &task.spec().prepare {
            None => key(String::new()),
            Some(_) if globs.is_empty() => exact.clone(),
            Some(_) => key(workspaces.repo.digest_files(&record.base, globs).await?),
        };
        Ok(Some(Keys { loose, exact }))
    }

    /// Whether `prepare` may depend on a secret or a matrix value, which the shared run of it would lack.
    async fn may_read_withheld_variables(&self, base: &ObjectId) -> Result<bool> {
        let task = self.inner.task;
        let Some(line) = &task.spec().prepare else { return Ok(false) };
        let plain = task.spec().plain_env(task.secrets());
        let withheld = Vec::from_iter(task.env.own_names().filter(|name| plain.iter().all(|(given, _)| given != name)));
        if withheld.iter().copied().any(is_read_by_tools) {
            return Ok(true);
        }
        let folder = std::path::Path::new(task.spec().folders.of(Phase::Prepare));
        let words = line.split(|char: char| !char.is_alphanumeric() && !"._-/".contains(char));
        let files = words.chain(BUILD_FILES.split(' '));
        let paths = Vec::from_iter(files.map(|file| lossy(folder.join(file.trim_start_matches("./")))));
        self.inner.workspaces.repo.mentions(base, &Vec::from_iter(paths.iter().map(String::as_str)), &withheld).await
    }

    /// A text that changes when an included file does. It says nothing of their content, which may be secret.
    async fn included_versions(&self) -> Result<String> {
        let repo = self.inner.workspaces.repo.clone();
        let patterns = self.inner.named.provider.include_patterns().to_vec();
        let describe = move || {
            let version = |path: std::path::PathBuf| {
                let file = repo.root().join(&path).metadata().ok();
                format!("{path:?} {:?}\n", file.map(|file| (file.len(), file.modified().ok())))
            };
            Ok(repo.included_files(&patterns)?.into_iter().map(version).collect())
        };
        let described = tokio::task::spawn_blocking(describe).await;
        described.map_err(|error| Error::other("cannot list files").with_source(error))?
    }

    async fn take(&self, record: &WorkspaceRecord, keys: &Keys) -> Result<Option<String>> {
        let Recorded { workspaces, task, named } = self.inner;
        let mut resources = task.spec().resources.clone();
        resources.ports.clear();
        let spec = self.inner.for_task(workspaces.spec(record).resources(resources).lifetime(LIFETIME));
        let workspace = workspaces.create(&named.provider, record, &spec).await?;
        let renew = async {
            loop {
                workspace.keep_alive(SystemTime::now() + TaskSpec::LEASE).await.ok();
                tokio::time::sleep(RENEW_EVERY).await;
            }
        };
        let verdict = tokio::select! {
            verdict = task.cancel.unless(self.set_up(&workspace)) => verdict?,
            never = renew => never,
        };
        let refuse = |why: &str| {
            workspaces.refuse(&keys.loose, why);
            Err(Error::other(format!("{why}, which a snapshot would lack")))
        };
        let key = match verdict.as_str() {
            "running" => return refuse("it leaves a process running"),
            "untravelled" => return refuse("it changes git's own state, a submodule or an included file"),
            "" if task.spec().prepare.is_none() => {
                workspaces.refuse(&keys.loose, "the image has the agent");
                return Ok(None);
            }
            "" | "tools" => &keys.loose,
            _ => &keys.exact,
        };
        let Some(snapshot) = workspace.snapshot() else { return Ok(None) };
        task.run.recorder.progress(&task.spec().id, "taking the snapshot".into());
        workspaces.note_use(key, record);
        let taken = snapshot.take_tagged(&workspaces.new_tag(key)?).await;
        if taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::Quota && !error.is_account_full()) {
            workspaces.refuse(&keys.loose, "the account may not take the snapshot");
        }
        taken.map(Some)
    }

    /// Runs the set-up with none of the task's secrets. Returns `untravelled`, or what `keep_set_up.sh` prints.
    async fn set_up(&self, workspace: &AnyWorkspace) -> Result<String> {
        let task = self.inner.task;
        let spec = task.spec();
        let own_path = reports::install(workspace).await?;
        let path = spec.env.get("PATH").map_or(own_path, Into::into);
        run_script(workspace, r#"echo /proc/[0-9]* >"$0/before""#, "").await?;
        let untravelled = || run_script(workspace, include_str!("sh/untravelled.sh"), "");
        let before = untravelled().await?;
        agent_program::look_for(task, workspace, &path).await?;
        let prepare = spec.prepare.as_ref().map(|line| Command::shell(line).cwd(spec.folders.of(Phase::Prepare)));
        for (phase, command) in [(Phase::Prepare, prepare), (Phase::Install, task.settings().installer_of(spec))] {
            let Some(mut command) = command else { continue };
            task.run.recorder.progress(&spec.id, format!("running `{phase}` once, for a snapshot"));
            for (name, value) in spec.plain_env(task.secrets()) {
                command = command.env(name, value);
            }
            if let Some(limit) = spec.timeout {
                command = command.timeout(limit);
            }
            let command = reports::with_tools(workspace.files(), &path, command.env("SANDFAN_SNAPSHOT", "1"));
            let end = workspace.jobs().start(&job_id(phase, 0)?, &command).await?.wait().await?;
            if !matches!(end, JobEnd::Exited(status) if status.success()) {
                return Err(Error::other(format!("`{phase}` failed when run with none of the task's secrets")));
            }
        }
        if untravelled().await? != before {
            return Ok("untravelled".into());
        }
        run_script(workspace, include_str!("sh/keep_set_up.sh"), &self.recipe).await
    }
}
