use std::path::{Path, PathBuf};

use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, ErrorKind, FileChange, ObjectId, Payload, Result};
use sandfan_process::{Local, Shell};

use crate::command::{Git, capture_script, parse_object};
use crate::listing::{parse_changes, path_of, records};

/// A git repository on the host. No method touches the user's files, index, stash, `HEAD` or config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repo {
    pub(crate) git_dir: PathBuf,
    pub(crate) common_dir: PathBuf,
    pub(crate) work_tree: Option<PathBuf>,
}

impl Repo {
    /// Finds the repository that holds `folder`, or fails with [`ErrorKind::NotFound`].
    pub async fn discover(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let ask = |what| Git::new(folder, "rev-parse --path-format=absolute").args(what).outcome();
        // Git prints both folders before it complains that a bare repository has no top level.
        let all = ask(&["--git-dir", "--git-common-dir", "--show-toplevel"][..]).await?;
        if all.stdout.starts_with(b"--path-format") {
            return Err(Error::new(ErrorKind::Unsupported, "this git is too old: install git 2.31 or later"));
        }
        if all.stdout.is_empty() {
            let complaint = one_line(&all.stderr, 600);
            let is_outside = all.stderr.starts_with(b"fatal: not a git repository");
            let message = if is_outside {
                format!("{} is not inside a git repository", folder.display())
            } else {
                format!("cannot open a git repository at {}: {complaint}", folder.display())
            };
            // One that git refuses to open, as for its owner, is not the same as none.
            let is_absent = is_outside || !folder.is_dir();
            return Err(Error::new(if is_absent { ErrorKind::NotFound } else { ErrorKind::Other }, message));
        }
        let mut paths: Vec<_> = all.stdout.split(|&byte| byte == b'\n').map(path_of).collect();
        paths.pop();
        if paths.len() > 2 + usize::from(all.code == Some(0)) {
            // A name holds a newline, so each must be asked for alone.
            paths.clear();
            for what in [&["--git-dir"][..], &["--git-common-dir"], &["--show-toplevel"]] {
                paths.extend(ask(what).await?.stdout.strip_suffix(b"\n").map(path_of));
            }
        }
        let mut paths = paths.into_iter();
        let (git_dir, common_dir) = paths.next().zip(paths.next()).ok_or_else(|| all.error())?;
        Ok(Self { git_dir, common_dir, work_tree: paths.next() })
    }

    /// The top of the checkout, or `None` for a bare repository.
    pub fn work_tree(&self) -> Option<&Path> {
        self.work_tree.as_deref()
    }

    /// The git directory that all worktrees of the repository share.
    pub fn common_dir(&self) -> &Path {
        &self.common_dir
    }

    /// Where sandfan keeps its state about this repository, out of reach of `git clean`.
    pub fn state_dir(&self) -> PathBuf {
        self.common_dir.join("sandfan")
    }

    /// The top of the checkout, or else the git directory.
    pub fn root(&self) -> &Path {
        self.work_tree().unwrap_or(&self.git_dir)
    }

    pub(crate) fn git(&self, verb: &'static str) -> Git {
        let git = Git::new(self.root(), verb).env("GIT_DIR", &self.git_dir);
        match &self.work_tree {
            Some(work_tree) => git.env("GIT_WORK_TREE", work_tree),
            None => git,
        }
    }

    /// The commit that `rev` names, or an [`ErrorKind::NotFound`] error.
    pub async fn resolve(&self, rev: &str) -> Result<ObjectId> {
        let verify = async |rev: String| {
            let found = self.git("rev-parse -q --verify --end-of-options").arg(rev).outcome().await?;
            Ok::<_, Error>(parse_object(&found.stdout).ok().filter(|_| found.code == Some(0)))
        };
        // A search such as `:/fix` would take a suffix as part of its text.
        let object = if rev.contains(":/") { verify(rev.into()).await?.map(|id| id.to_string()) } else { None };
        if !rev.contains('\0')
            && let Some(commit) = verify(format!("{}^{{commit}}", object.as_deref().unwrap_or(rev))).await?
        {
            return Ok(commit);
        }
        let root = self.root().display();
        let message = match rev {
            "HEAD" => format!("the repository at {root} has no commit on its current branch yet: make one first"),
            _ => format!("{:?} is not a commit in the repository at {root}", one_line(rev, 100)),
        };
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// A digest of those files of `commit` that `globs` match, or of all if there are no globs.
    pub async fn digest_files(&self, commit: &ObjectId, globs: &[String]) -> Result<String> {
        let empty = self.git("hash-object -t tree --stdin").object().await?;
        let list = self.git("diff-tree -r -z --no-renames").args([empty.as_str(), commit.as_str(), "--"]);
        let files = list.args(globs.iter().map(|glob| format!(":(glob){glob}"))).run().await?;
        if files.is_empty() && !globs.is_empty() {
            return Err(Error::new(ErrorKind::NotFound, format!("no file matches {globs:?}")));
        }
        Ok(sandfan_core::digest(files, 16))
    }

    /// Whether any of `words` is in the files of `commit` at `paths`. Those that lead to no file are skipped.
    pub async fn mentions(&self, commit: &ObjectId, paths: &[&str], words: &[&str]) -> Result<bool> {
        let paths = paths.iter().map(|path| path.trim_start_matches("./"));
        let paths = Vec::from_iter(paths.filter(|path| path.split('/').all(|part| !["", ".", ".."].contains(&part))));
        if paths.is_empty() || words.is_empty() {
            return Ok(false);
        }
        let grep = self.git("--literal-pathspecs grep -q -w -F --no-recurse-submodules");
        let grep = grep.args(words.iter().flat_map(|word| ["-e", word])).args([commit.as_str(), "--"]);
        Ok(grep.args(paths).optional().await?.is_some())
    }

    /// Whether the checkout has staged, unstaged or untracked changes.
    pub async fn is_dirty(&self) -> Result<bool> {
        if self.work_tree.is_none() {
            return Ok(false);
        }
        Ok(!self.git("status --porcelain --untracked-files=normal --no-renames").run().await?.is_empty())
    }

    /// Makes a commit on top of `HEAD` that holds the checkout as it is now, or returns `HEAD` if
    /// nothing differs. No ref points at the commit, so [`pin`](Self::pin) it to keep it.
    pub async fn commit_checkout(&self) -> Result<ObjectId> {
        self.capture("Uncommitted changes in the checkout").await
    }

    /// A warning of the changes that [`commit_checkout`](Self::commit_checkout) leaves out, if there are any.
    pub async fn uncaptured_changes(&self) -> Result<Option<String>> {
        if self.work_tree().is_none_or(|root| !root.join(".gitmodules").exists()) {
            return Ok(None);
        }
        let status = "status --porcelain=v2 -z --untracked-files=normal --no-renames --ignore-submodules=none";
        let status = self.git(status).run().await?;
        let edited = |entry: &[u8]| match Vec::from_iter(entry.splitn(9, |&byte| byte == b' '))[..] {
            [b"1", _, [b'S', _, b'M', _] | [b'S', _, _, b'U'], _, _, _, _, _, path] => Some(one_line(path, 200)),
            _ => None,
        };
        let names = Vec::from_iter(records(&status).filter_map(edited)).join(", ");
        if names.is_empty() {
            return Ok(None);
        }
        Ok(Some(format!("uncommitted changes inside a submodule are left out ({names}): commit them there first")))
    }

    pub(crate) async fn capture(&self, message: &str) -> Result<ObjectId> {
        let bare = || Error::invalid(format!("{} is a bare repository: it has no checkout", self.git_dir.display()));
        let scratch = tempfile::tempdir().context(|| "cannot make a temporary folder (see TMPDIR)")?;
        let script = capture_script(message)
            .step(include_str!("sh/snapshot.sh"))
            .var("sf_git_dir", &self.git_dir)
            .var("sf_work", self.work_tree().ok_or_else(bare)?)
            .var("sf_tmp", std::path::absolute(scratch.path()).context(|| "cannot find the current folder")?);
        parse_object(&Shell::new(Local::default()).run(&script).await?)
    }

    /// The files that git tracks in the checkout, from its root.
    pub async fn files(&self) -> Result<Vec<PathBuf>> {
        let listing = self.git("ls-files -z --cached --deduplicate").run().await?;
        Ok(records(&listing).map(path_of).collect())
    }

    fn diff(&self, format: &[&str], from: &ObjectId, to: &ObjectId) -> Git {
        let git = self.git("diff-tree -r --no-renames --no-ext-diff --no-textconv --ignore-submodules=none");
        git.args(format).args([from.as_str(), to.as_str()])
    }

    /// The files that differ between two commits.
    pub async fn changes(&self, from: &ObjectId, to: &ObjectId) -> Result<Vec<FileChange>> {
        parse_changes(&self.diff(&["-z", "--raw", "--numstat"], from, to).run().await?)
    }

    /// The difference between two commits, as a patch that `git apply` accepts.
    pub async fn patch(&self, from: &ObjectId, to: &ObjectId) -> Result<Payload> {
        Payload::from_file(self.diff(&["-p", "--binary", "--full-index"], from, to).spooled().await?)
    }
}
