//! Runs `prepare` and an agent's install once, in a workspace that is only there to have its snapshot
//! taken. Whatever goes wrong there, each task then does its own set-up, and reports how that went.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sandfan_core::{AnyWorkspace, Command, Error, ErrorKind, JobEnd, ObjectId, Provider, Result, Workspace, digest};
use tokio::sync::OnceCell;

use crate::attempt::Attempt;
use crate::attempt::environment::Environment;
use crate::attempt::reports;
use crate::attempt::sites::{Site, not_removed};
use crate::store::event::lossy;
use crate::workspaces::snapshots::MAX_KEPT;
use crate::{AgentOn, Phase, Plan, Runner, Task, WorkspaceRecord};

/// How long that workspace lasts with no `timeout` and nothing to renew it. It may hold a GPU.
const LIFETIME: Duration = Duration::from_secs(3600);

/// Package managers, compilers and their libraries read variables that start like this, although no file names them.
const TOOL_PREFIXES: &str = "BUNDLE_ CARGO_ CC CFLAGS CGO_ CMAKE_ CONDA_ CUDA_ CXX GOARCH GOFLAGS GOOS GOPR GRADLE_ HF_ \
    JAVA_ LDFLAGS MAVEN_ NODE_ NPM_CONFIG_ PIP_ PNPM_ POETRY_ PYENV_ PYTHON RAILS_ RUST TORCH_ UV_ YARN_";

/// Files that a `prepare` reads without naming them.
const BUILD_FILES: &str = ".npmrc .yarnrc.yml build.gradle build.rs CMakeLists.txt Gemfile justfile Makefile package.json pom.xml pyproject.toml setup.py";

fn is_read_by_tools(name: &str) -> bool {
    TOOL_PREFIXES.split_whitespace().any(|prefix| name.to_ascii_uppercase().starts_with(prefix))
}

/// The name of a snapshot, once it has been looked for.
type Found = Arc<OnceCell<Option<String>>>;

/// The set-ups of one run.
pub(crate) struct Preparations {
    /// How many tasks have each recipe.
    uses: HashMap<String, usize>,
    /// By provider, recipe and base.
    found: Mutex<HashMap<(String, String, ObjectId), Found>>,
}

impl Preparations {
    pub(crate) fn new(runner: &Runner, plan: &Plan) -> Self {
        let mut uses = HashMap::new();
        plan.tasks
            .iter()
            .filter_map(|task| runner.recipe(task))
            .for_each(|recipe| *uses.entry(recipe).or_default() += 1);
        Self { uses, found: Mutex::default() }
    }

    /// A sweep whose tasks all differ would only push one snapshot out with the next.
    fn is_worth_taking(&self, recipe: &str) -> bool {
        self.uses.len() <= MAX_KEPT || self.uses.get(recipe) > Some(&1)
    }
}

impl Runner {
    fn installer_of(&self, task: &Task) -> Option<Command> {
        self.agent_of(task).filter(|_| task.install)?.installer()
    }

    /// A digest of all in a task that decides its set-up. `None` if it has none that others could share.
    fn recipe(&self, task: &Task) -> Option<String> {
        let (installer, line) = (self.installer_of(task), task.prepare.as_deref());
        if task.caching.is_off || task.agent_on == AgentOn::Host || (installer.is_none() && line.is_none()) {
            return None;
        }
        let (env, argv) = (Environment::new(task, self.agent_of(task), ""), installer.as_ref().map(Command::get_argv));
        let texts = argv.into_iter().flatten().filter_map(|word| word.to_str()).chain(line);
        let is_personal = |text: &str| {
            let mut words = text.split(|char: char| !char.is_ascii_alphanumeric() && char != '_');
            let given = ["SANDFAN_INPUTS", "SANDFAN_AGAINST", "SANDFAN_PATCH"];
            words.any(|word| env.own_names().chain(given).any(|name| name == word)) || self.secrets.are_in(text)
        };
        if texts.clone().any(is_personal) || (line.is_some() && !task.collect.is_empty()) {
            return None;
        }
        let machine = (&task.resources.gpu, task.resources.network);
        let recipe = (line, argv, task.plain_env(&self.secrets), &task.caching.files, machine);
        // A provider may choose its image by the agent. An installer tells agents apart already.
        let agent = if task.install { "" } else { task.agent_name() };
        Some(digest(format!("{recipe:?}{}{agent}", task.folders.of(Phase::Prepare)), 16))
    }
}

async fn run_script(workspace: &AnyWorkspace, code: &'static str, argument: &str) -> Result<String> {
    let output = workspace.exec(&Command::shell(code).arg(reports::prefix(workspace)).arg(argument)).await?;
    match output.status.success() {
        true => Ok(output.stdout_text().trim().into()),
        false => Err(Error::other(sandfan_core::text::one_line(&output.stderr, 300))),
    }
}

impl Attempt {
    fn recipe(&self) -> Option<String> {
        self.pool.provider.snapshots().filter(|_| self.pool.isolates())?;
        self.shared.runner.recipe(&self.task)
    }

    /// The snapshot that the workspace is to start from. Of the tasks that can share one, the first takes it.
    pub(crate) async fn snapshot_for(&self, site: &Site) -> Result<Option<String>> {
        let Some(recipe) = self.recipe() else { return Ok(None) };
        let found = {
            let mut found = self.shared.preparations.found.lock().unwrap_or_else(PoisonError::into_inner);
            found.entry((self.pool.name.clone(), recipe.clone(), site.record.base.clone())).or_default().clone()
        };
        let is_looking = AtomicBool::new(false);
        let look = async || {
            is_looking.store(true, Ordering::Relaxed);
            match self.find_or_take(site, &recipe).await {
                Err(error) if error.kind() != ErrorKind::Cancelled => {
                    self.notice(format!("set-up runs in each workspace, with no snapshot: {error:#}"));
                    Ok(None)
                }
                found => found,
            }
        };
        let mut lookup = pin!(found.get_or_try_init(look));
        tokio::select! {
            found = &mut lookup => found.cloned(),
            () = self.cancel.cancelled() => match is_looking.load(Ordering::Relaxed) {
                // It may have a workspace to remove.
                true => lookup.await.cloned(),
                false => self.cancel.check().map(|()| None),
            },
        }
    }

    async fn find_or_take(&self, site: &Site, recipe: &str) -> Result<Option<String>> {
        let (workspaces, provider, base) = (&self.shared.workspaces, &self.pool.provider, &site.record.base);
        let Some(store) = provider.snapshots() else { return Ok(None) };
        let Some(origin) = self.cancel.unless(store.origin(&self.spec(site))).await? else { return Ok(None) };
        let key = |files: String| digest(format!("{:?}", (provider.kind(), &origin, recipe, files)), 8);
        let (repo, globs) = (&self.shared.runner.repo, &self.task.caching.files);
        let line = self.task.prepare.as_deref().unwrap_or_default();
        let words = line.split(|char: char| !char.is_alphanumeric() && !"._-/".contains(char));
        let plain = self.task.plain_env(self.secrets());
        let withheld = Vec::from_iter(self.env.own_names().filter(|name| plain.iter().all(|(given, _)| given != name)));
        let folder = std::path::Path::new(self.task.folders.of(Phase::Prepare));
        let files = words.chain(BUILD_FILES.split(' ').filter(|_| !line.is_empty()));
        let paths = Vec::from_iter(files.map(|file| lossy(folder.join(file.trim_start_matches("./")))));
        if (!line.is_empty() && withheld.iter().copied().any(is_read_by_tools))
            || repo.mentions(base, &Vec::from_iter(paths.iter().map(String::as_str)), &withheld).await?
        {
            return Ok(None);
        }
        let exact = key(repo.digest_files(base, &[]).await? + &self.included_versions().await?);
        let loose = match &self.task.prepare {
            None => key(String::new()),
            Some(_) if globs.is_empty() => exact.clone(),
            Some(_) => key(repo.digest_files(base, globs).await?),
        };
        if workspaces.is_refused(&loose) {
            return Ok(None);
        }
        let kept = self.cancel.unless(workspaces.snapshots(&self.pool.name, provider)).await?;
        if let Some(snapshot) = kept.iter().find(|snapshot| snapshot.key == loose || snapshot.key == exact) {
            workspaces.note_use(&snapshot.key, &site.record);
            return Ok(Some(snapshot.name.clone()));
        }
        // Nothing else starts from a merge that is being tested, or from the work of this task's `after`.
        let is_passing = *base != self.shared.base || self.shared.runner.is_errand;
        if (loose == exact && is_passing) || !self.shared.preparations.is_worth_taking(recipe) {
            return Ok(None);
        }

        // The agent gets it the image that its tasks would get. By the name, a provider knows that it has no secrets.
        let mut record = workspaces.plan(&self.pool.name, self.task.agent_name(), Some("set-up"), base.clone());
        (record.run, record.provider_config) = (site.record.run.clone(), site.record.provider_config.clone());
        (record.pinned, record.is_scaffold) = (site.record.pinned, true);
        let taken = self.take(&record, recipe, [&loose, &exact]).await;
        if let Err(error) = workspaces.destroy(provider, &record.id).await {
            self.notice(not_removed(&record.id, &error));
        }
        for old in kept.iter().skip(MAX_KEPT - 1).filter(|old| matches!(taken, Ok(Some(_))) && !workspaces.needs(old)) {
            workspaces.remove_snapshot(provider, old).await.ok();
        }
        taken
    }

    /// A text that changes when an included file does. It says nothing of their content, which may be secret.
    async fn included_versions(&self) -> Result<String> {
        let (repo, patterns) = (self.shared.runner.repo.clone(), self.pool.provider.include_patterns().to_vec());
        let describe = move || {
            let version = |path: std::path::PathBuf| {
                let file = repo.root().join(&path).metadata().ok();
                format!("{path:?} {:?}\n", file.map(|file| (file.len(), file.modified().ok())))
            };
            Ok(repo.included_files(&patterns)?.into_iter().map(version).collect())
        };
        tokio::task::spawn_blocking(describe)
            .await
            .map_err(|error| Error::other("cannot list files").with_source(error))?
    }

    /// `keys` are for a snapshot that fits any commit, and for one that holds changes to this commit's files.
    async fn take(&self, record: &WorkspaceRecord, recipe: &str, [loose, exact]: [&str; 2]) -> Result<Option<String>> {
        let workspaces = &self.shared.workspaces;
        let mut resources = self.task.resources.clone();
        resources.ports.clear();
        let spec = self.watched(workspaces.spec(record).resources(resources).lifetime(LIFETIME));
        let workspace = workspaces.create(&self.pool.provider, record, &spec).await?;
        let set_up = async {
            let path = reports::set_up(&workspace).await?;
            run_script(&workspace, r#"echo /proc/[0-9]* >"$0/before""#, "").await?;
            let untravelled = || run_script(&workspace, include_str!("sh/untravelled.sh"), "");
            let before = untravelled().await?;
            let path = self.env.get("PATH").filter(|_| self.task.env.contains_key("PATH")).unwrap_or(&path);
            self.look_for_agent(&workspace, path, true).await?;
            let prepare =
                self.task.prepare.as_ref().map(|line| Command::shell(line).cwd(self.task.folders.of(Phase::Prepare)));
            for (phase, command) in
                [(Phase::Prepare, prepare), (Phase::Install, self.shared.runner.installer_of(&self.task))]
            {
                let Some(command) = command else { continue };
                self.shared.recorder.progress(&self.task.id, format!("running `{phase}` once, for a snapshot"));
                let command = self
                    .task
                    .plain_env(self.secrets())
                    .into_iter()
                    .fold(command, |all, (name, value)| all.env(name, value));
                let command = reports::with_tools(&workspace, path, command.env("SANDFAN_SNAPSHOT", "1"));
                let command = self.task.timeout.into_iter().fold(command, Command::timeout);
                match workspace.jobs().start(&phase.to_string().parse()?, &command).await?.wait().await? {
                    JobEnd::Exited(status) if status.success() => {}
                    _ => {
                        return Err(Error::other(format!("`{phase}` failed when run with none of the task's secrets")));
                    }
                }
            }
            if untravelled().await? != before {
                return Ok("untravelled".into());
            }
            run_script(&workspace, include_str!("sh/keep_set_up.sh"), recipe).await
        };
        let verdict = tokio::select! {
            verdict = self.cancel.unless(set_up) => verdict?,
            never = self.renew(&workspace) => match never {},
        };
        let key = match verdict.as_str() {
            "running" => {
                workspaces.refuse(loose, "it leaves a process running");
                return Err(Error::other("it leaves a process running, which a snapshot would lack"));
            }
            "untravelled" => {
                let why = "it changes git's own state, a submodule or an included file";
                workspaces.refuse(loose, why);
                return Err(Error::other(format!("{why}, which a snapshot would lack")));
            }
            "" if self.task.prepare.is_none() => {
                workspaces.refuse(loose, "the image has the agent");
                return Ok(None);
            }
            "" | "tools" => loose,
            _ => exact,
        };
        let Some(snapshot) = workspace.snapshot() else { return Ok(None) };
        self.shared.recorder.progress(&self.task.id, "taking the snapshot".into());
        workspaces.note_use(key, record);
        let taken = snapshot.take_tagged(&workspaces.new_tag(key)?).await;
        if taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::Quota && !error.is_retryable()) {
            workspaces.refuse(loose, "the account may not take the snapshot");
        }
        taken.map(Some)
    }

    /// Returns whether the workspace came from a snapshot of this task's set-up, which is then done.
    pub(crate) async fn take_up_snapshot(&self, workspace: &AnyWorkspace) -> Result<bool> {
        let Some(recipe) = self.recipe() else { return Ok(false) };
        let restore = run_script(workspace, include_str!("sh/restore_set_up.sh"), &recipe);
        let found = self.cancel.unless(restore).await?;
        if found == "files" {
            workspace.set_aside(&self.task.diff_options(), None).await?;
        }
        Ok(!found.is_empty())
    }
}
