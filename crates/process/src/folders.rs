use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use sandfan_core::{Error, ErrorKind, Labels, Result, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus};
use tokio::sync::OnceCell;

use crate::frames::garbled;
use crate::{IdLocks, Launcher, Layout, Script, Shell};

/// Workspaces as folders on one machine: `ROOT/ID/work` and `ROOT/ID/state`.
///
/// A file in each folder marks it as ours and holds its labels. Nothing else is ever removed.
#[derive(Clone, Debug)]
pub struct Folders {
    kind: &'static str,
    shell: Shell,
    root: PathBuf,
    absolute_root: Arc<OnceCell<PathBuf>>,
    creating: Arc<IdLocks>,
}

impl Folders {
    /// Keeps the workspaces of a provider of this `kind` under `root`. A relative root starts at
    /// the home folder. It does no I/O.
    pub fn new(kind: &'static str, shell: Shell, root: impl Into<PathBuf>) -> Self {
        Self { kind, shell, root: root.into(), absolute_root: Arc::default(), creating: Arc::default() }
    }

    async fn root(&self) -> Result<&PathBuf> {
        let resolve = async || {
            let script =
                Script::new(r#"case $root in /*) printf %s "$root" ;; *) cd && printf %s "$PWD/$root" ;; esac"#);
            let root = self.shell.run(&script.var("root", &self.root).repeatable()).await?;
            Some(PathBuf::from(OsStr::from_bytes(&root))).filter(|root| root.is_absolute()).ok_or_else(garbled)
        };
        self.absolute_root.get_or_try_init(resolve).await
    }

    async fn script(&self, id: &WorkspaceId, code: &'static str) -> Result<Script> {
        Ok(Script::new(code).var("folder", self.root().await?.join(id.as_str())).repeatable())
    }

    /// Returns the launcher for the folder of `id`, which need not exist.
    pub async fn launcher(&self, id: &WorkspaceId) -> Result<Launcher> {
        let folder = self.root().await?.join(id.as_str());
        let layout = Layout::new(folder.join("work"), folder.join("state"));
        Ok(Launcher::new(self.kind, self.shell.clone(), id.clone(), layout))
    }

    /// Makes an empty folder for the spec's id, in place of any half-made one. Returns `false`, and changes
    /// nothing, if the workspace is ready.
    pub async fn claim(&self, spec: &Spec) -> Result<bool> {
        let (id, labels) = (spec.get_id(), spec.get_labels());
        let launcher = self.launcher(id).await?;
        let claim = self.script(id, "sf_kill_all() {").await?.join(&launcher.killer(false)).then("}");
        let claim = claim.then(include_str!("sh/claim_folder.sh"));
        let claim = claim.var("agent", labels.agent.as_deref().unwrap_or("-"));
        let claim = claim.var("name", labels.name.as_deref().unwrap_or("-"));
        Ok(&self.shell.run(&claim).await?[..] != b"ready")
    }

    /// Records that the code is in.
    pub async fn mark_ready(&self, id: &WorkspaceId) -> Result<()> {
        self.shell.run(&self.script(id, r#"true >"$folder/ready""#).await?).await.map(drop)
    }

    /// Returns the launcher of a workspace that is ready.
    pub async fn find(&self, id: &WorkspaceId) -> Result<Option<Launcher>> {
        let answer = self.shell.run(&self.script(id, r#"[ ! -e "$folder/ready" ] || echo"#).await?).await?;
        if answer.is_empty() { Ok(None) } else { self.launcher(id).await.map(Some) }
    }

    /// For a provider that does not use `sandfan-kit`: claims the folder, has `fill` put the code in, and
    /// marks it ready. If `fill` fails or the spec is cancelled, nothing is left. Dropping the future cancels it.
    pub async fn create<F>(&self, spec: &Spec, fill: impl FnOnce(Launcher) -> F + Send + 'static) -> Result<Launcher>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let folders = self.clone();
        let make = |spec: Spec| async move {
            let id = spec.get_id();
            let launcher = folders.launcher(id).await?;
            if !folders.claim(&spec).await? {
                return Ok(launcher);
            }
            let filled = async {
                launcher.fill_unless(spec.get_cancel(), fill(launcher.clone())).await?;
                folders.mark_ready(id).await
            };
            match filled.await {
                Ok(()) => Ok(launcher),
                Err(error) => folders.clear(id).await.and(Err(error)),
            }
        };
        spec.create_once(|spec| async move { self.creating.see_through(&spec, make).await }).await
    }

    /// [`Provider::attach`](sandfan_core::Provider::attach).
    pub async fn attach(&self, id: &WorkspaceId) -> Result<Launcher> {
        self.find(id).await?.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no workspace {id}")))
    }

    /// [`Provider::list`](sandfan_core::Provider::list).
    pub async fn list(&self) -> Result<Vec<WorkspaceInfo>> {
        let list = r#"
            for folder in "$root"/ws-*; do
              { read -r labels <"$folder/sandfan-workspace"; } 2>/dev/null || continue
              if [ -e "$folder/ready" ]; then state=ready; else state=incomplete; fi
              echo "${folder##*/} $state $labels"
            done"#;
        let root = self.root().await?;
        let listing = self.shell.run(&Script::new(list).var("root", root).repeatable()).await?;
        let parse = |line: &str| {
            let [id, state, agent, name] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
            let label = |text: &str| Labels::is_valid(text).then(|| text.to_owned());
            let status = if state == "ready" { WorkspaceStatus::Ready } else { WorkspaceStatus::Incomplete };
            let labels = Labels::new(label(agent), label(name));
            Some(WorkspaceInfo::new(id.parse().ok()?, labels, root.join(id).join("work"), status))
        };
        Ok(String::from_utf8_lossy(&listing).lines().filter_map(parse).collect())
    }

    /// [`Provider::remove`](sandfan_core::Provider::remove).
    pub async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let _turn = self.creating.lock(id).await;
        self.clear(id).await
    }

    async fn clear(&self, id: &WorkspaceId) -> Result<()> {
        let script = self.script(id, r#"[ -e "$folder/sandfan-workspace" ] || exit 0"#).await?;
        let script = script.join(&self.launcher(id).await?.killer(true)).step(include_str!("sh/remove_folder.sh"));
        self.shell.run(&script).await.map(drop)
    }
}
