//! Ignored files that the user wants in a workspace all the same. They are usually secrets.

mod entries;

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt};
use sandfan_core::{Context, Error, Payload, PayloadWriter, Result};
use sandfan_process::{IdLocks, Launcher, Layout, Script, blocking};

use self::entries::{Checkout, Entry, relocated};
use crate::Repo;
use crate::base::Base;
use crate::command::{Git, temporary_file};
use crate::listing::{path_of, records, zero_delimited};
use crate::parcel::{Content, archive};

/// How many zero bytes end a tar archive.
const END_OF_ARCHIVE: u64 = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Included {
    root: PathBuf,
    entries: Vec<(PathBuf, Entry)>,
}

/// The options of `git ls-files` that select what `patterns` match, and for a worktree `.worktreeinclude` too.
pub(crate) fn rules(repo: &Repo, patterns: &[String], is_for_worktree: bool) -> Vec<OsString> {
    let mut rules = Vec::from_iter(patterns.iter().map(|pattern| format!("--exclude={pattern}").into()));
    if is_for_worktree && repo.root().join(".worktreeinclude").is_file() {
        rules.push("--exclude-from=.worktreeinclude".into());
    }
    rules
}

fn list_matching(repo: &Repo, rules: &[OsString], skip: &Path) -> Git {
    let inside = skip.strip_prefix(repo.root()).ok();
    let skipped = inside.map(|inside| OsString::from_iter([":(exclude,literal)".as_ref(), inside.as_os_str()]));
    repo.git("ls-files -z --others --ignored").args(rules).args(["--", "."]).args(skipped)
}

impl Repo {
    /// The untracked files that these patterns or `.worktreeinclude` match, from the root. It blocks.
    pub fn included_files(&self, patterns: &[String]) -> Result<Vec<PathBuf>> {
        let rules = rules(self, patterns, true);
        if rules.is_empty() || self.work_tree().is_none() {
            return Ok(Vec::new());
        }
        let listing = list_matching(self, &rules, &self.root().join(".worktrees")).run_blocking()?;
        Ok(records(&listing).map(path_of).collect())
    }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

impl Included {
    /// The ignored files that [`rules`] select. `None` if there are none.
    pub(crate) async fn select(base: &Base, rules: &[OsString], skip: &Path) -> Result<Option<Self>> {
        let Some(root) = base.repo.work_tree().map(Path::to_owned) else { return Ok(None) };
        if rules.is_empty() {
            return Ok(None);
        }
        let matching = list_matching(&base.repo, rules, skip).run().await?;
        // A leading `:` would be read as pathspec magic. Names that end in `/` are other repositories.
        let files = records(&matching).filter(|path| !path.ends_with(b"/"));
        let candidates: Vec<u8> = files.flat_map(|path| [b"./", path, b"\0"].concat()).collect();
        let ignored = base.repo.git("check-ignore -z --stdin").input(candidates).optional().await?.unwrap_or_default();
        if ignored.is_empty() {
            return Ok(None);
        }

        // Nothing may replace a file or folder of the base, or be written through one of its symlinks.
        let tracked = base.repo.git("ls-tree -r -z --name-only").arg(base.commit.as_str()).run().await?;
        let tracked: HashSet<PathBuf> = records(&tracked).map(path_of).collect();
        let folders: HashSet<&Path> = tracked.iter().flat_map(|path| path.ancestors().skip(1)).collect();
        let paths: Vec<PathBuf> = records(&ignored)
            .map(|path| path_of(path.strip_prefix(b"./").unwrap_or(path)))
            .filter(|path| !folders.contains(path.as_path()) && !path.ancestors().any(|part| tracked.contains(part)))
            .collect();
        let resolve = blocking(move || {
            let present = tracked.iter().chain(&paths).flat_map(|path| path.ancestors()).collect();
            let checkout = Checkout { root: &root, present };
            let entries = paths.iter().map(|path| checkout.entries(path).map_err(|error| named(path, &error)));
            let entries = entries.collect::<io::Result<Vec<_>>>()?.concat();
            Ok(Self { root, entries })
        });
        resolve.await.map(Some).context(|| "cannot read an included file")
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let shared = self.entries.iter().filter(|(_, entry)| matches!(entry, Entry::Shared(_)));
        shared.map(|(path, _)| {
            format!("the included link {} leads to more than 1 GiB, so it stays a link", path.display())
        })
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.entries.iter().map(|(path, _)| path)
    }

    fn ignore_rules(&self) -> Vec<u8> {
        let rules = self.paths().flat_map(|path| ignore_rule(path.as_os_str().as_encoded_bytes()));
        [b'\n'].into_iter().chain(rules).collect()
    }

    fn each(&self, mut act: impl FnMut(&Path, &Entry) -> io::Result<()>) -> io::Result<()> {
        self.entries.iter().try_for_each(|(path, entry)| act(path, entry).map_err(|error| named(path, &error)))
    }

    /// Returns an archive with all that `parcel` holds, and the folder that `sh/include.sh` reads.
    pub(crate) async fn add_to(&self, parcel: &Payload, work: &Path) -> Result<Payload> {
        let file = temporary_file()?;
        let (this, work) = (self.clone(), work.to_owned());
        let files = blocking(move || {
            let mut tar = tar::Builder::new(BufWriter::new(file));
            this.each(|path, entry| this.append(&mut tar, path, entry, &work))?;
            tar.into_inner()?.into_inner().map_err(io::Error::from)
        });
        let regular = self.entries.iter().filter(|(_, entry)| matches!(entry, Entry::File(_))).map(|(path, _)| path);
        let entries = [
            ("list", Content::Bytes(zero_delimited(self.paths()))),
            ("regular", Content::Bytes(zero_delimited(regular))),
            ("exclude", Content::Bytes(self.ignore_rules())),
            ("files.tar", Content::Open(files.await.context(|| "cannot copy an included file")?)),
        ];
        let mut own = archive(entries.map(|(name, content)| (format!("included/{name}"), content)).into()).await?;
        let without_end = own.split_to(own.len() - END_OF_ARCHIVE).unwrap_or_default();
        let mut chunks = without_end.chunks().chain(parcel.chunks());
        let mut both = PayloadWriter::new(u64::MAX);
        while let Some(chunk) = chunks.try_next().await.context(|| "cannot read a temporary file")? {
            both.push(&chunk).await?;
        }
        Ok(both.finish())
    }

    /// Keeps the mode, but not the owner: root would restore it.
    fn append(&self, tar: &mut tar::Builder<impl Write>, path: &Path, entry: &Entry, work: &Path) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_uid(0);
        header.set_gid(0);
        match entry {
            Entry::Link(target) | Entry::Shared(target) => {
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_mode(0o777);
                header.set_size(0);
                tar.append_link(&mut header, path, target)
            }
            Entry::File(source) => {
                let file = source.metadata()?;
                let text = relocated(path, source, &self.root, work);
                header.set_mode(file.permissions().mode() & 0o777);
                header.set_size(text.as_ref().map_or(file.len(), |text| text.len() as u64));
                match text {
                    Some(text) => tar.append_data(&mut header, path, text.as_bytes()),
                    None => tar.append_data(&mut header, path, io::Read::take(fs::File::open(source)?, file.len())),
                }
            }
        }
    }

    /// Puts them in a worktree on this machine, as `sh/include.sh` does elsewhere.
    pub(crate) async fn copy(&self, layout: &Layout) -> Result<()> {
        let (this, layout) = (self.clone(), layout.clone());
        let copy = blocking(move || {
            let state = layout.state();
            let append = |name, bytes: &[u8]| {
                fs::File::options().append(true).create(true).open(state.join(name))?.write_all(bytes)
            };
            let list = zero_delimited(this.paths());
            let started = state.join("started").metadata()?.modified()?;
            append("included", &list)?;
            append("git/info/exclude", &this.ignore_rules())?;
            this.each(|path, entry| this.copy_one(path, entry, layout.work(), started))?;
            append("ignored", &list)
        });
        copy.await.context(|| "cannot copy an included file")
    }

    fn copy_one(&self, path: &Path, entry: &Entry, work: &Path, time: SystemTime) -> io::Result<()> {
        let copy = work.join(path);
        fs::create_dir_all(copy.parent().unwrap_or(&copy))?;
        let source = match entry {
            Entry::Link(target) | Entry::Shared(target) => return symlink(target, copy),
            Entry::File(source) => source,
        };
        match relocated(path, source, &self.root, work) {
            Some(text) => fs::write(&copy, text)?,
            // This shares the blocks of the original where the file system can, as Btrfs, XFS and APFS do.
            None => drop(fs::copy(source, &copy)?),
        }
        fs::File::open(&copy)?.set_modified(time)?;
        fs::set_permissions(&copy, fs::Permissions::from_mode(source.metadata()?.permissions().mode() & 0o777))
    }
}

/// Runs `save`, which takes a snapshot, while the workspace's included files are parked in its
/// [`run`](sandfan_process::Layout::run) folder. They are put back whatever happens.
pub async fn without_included_files<T: Send + 'static>(
    launcher: &Launcher,
    save: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let park = Script::default().step(include_str!("sh/park.sh")).repeatable();
    let restore = park.clone().flag("sf_back", true);
    let launcher = launcher.clone();
    // A call that was dropped goes on, and must not put the files back while the next one saves.
    static TURNS: LazyLock<IdLocks> = LazyLock::new(IdLocks::default);
    let turn = TURNS.lock(launcher.id()).await;
    let steps = tokio::spawn(async move {
        let _turn = turn;
        let saved = match launcher.run(&park).await {
            Ok(_) => save.await,
            Err(error) => Err(error),
        };
        launcher.run(&restore).await.and(saved)
    });
    steps.await.map_err(|error| Error::other("cannot take a snapshot").with_source(error))?
}

/// A line for `info/exclude` that matches `path`, and next to nothing else.
fn ignore_rule(path: &[u8]) -> Vec<u8> {
    let escaped = path.iter().flat_map(|&byte| match byte {
        b'\n' | b'\r' => vec![b'?'],
        b'\\' | b'*' | b'?' | b'[' | b' ' => vec![b'\\', byte],
        _ => vec![byte],
    });
    [b'/'].into_iter().chain(escaped).chain([b'\n']).collect()
}
