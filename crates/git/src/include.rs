//! Ignored files that the user wants in a workspace all the same. They are usually secrets.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, BufWriter};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sandfan_core::{Context, Error, Result};
use sandfan_process::{IdLocks, Launcher, Layout, Script, blocking};

use crate::base::Base;
use crate::command::temporary_file;
use crate::listing::{path_of, records};
use crate::parcel::{Content, archive};

#[derive(Clone, Debug)]
pub(crate) struct Included {
    root: PathBuf,
    paths: Vec<PathBuf>,
}

impl Included {
    /// The ignored files that `rules`, options of `git ls-files`, select. `None` if there are none.
    pub(crate) async fn select(base: &Base, rules: &[OsString], skip: &Path) -> Result<Option<Self>> {
        let Some(root) = base.repo.work_tree().filter(|_| !rules.is_empty()).map(Path::to_owned) else {
            return Ok(None);
        };
        let mut matching = base.repo.git("ls-files -z --others --ignored").args(rules).args(["--", "."]);
        if let Ok(inside) = skip.strip_prefix(&root) {
            matching =
                matching.arg([":(exclude,literal)".as_ref(), inside.as_os_str()].into_iter().collect::<OsString>());
        }
        let matching = matching.run().await?;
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
        Ok(Some(Self { root, paths }))
    }

    fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.paths.iter().map(|path| path.as_os_str().as_encoded_bytes())
    }

    fn list(&self) -> Vec<u8> {
        self.names().flat_map(|path| [path, b"\0"].concat()).collect()
    }

    fn each(&self, mut act: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
        let named =
            |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        self.paths.iter().try_for_each(|path| act(path).map_err(|error| named(path, error)))
    }

    /// Puts them in a workspace on any machine.
    pub(crate) async fn send(&self, launcher: &Launcher) -> Result<()> {
        let (file, this) = (temporary_file()?, self.clone());
        let files = blocking(move || {
            let mut tar = tar::Builder::new(BufWriter::new(file));
            this.each(|path| append(&mut tar, &this.root, path))?;
            tar.into_inner()?.into_inner().map_err(io::Error::from)
        });
        let files = Content::Open(files.await.context(|| "cannot copy an included file")?);
        let exclude = self.names().flat_map(ignore_rule).collect();
        let entries =
            [("list", Content::Bytes(self.list())), ("exclude", Content::Bytes(exclude)), ("files.tar", files)];
        let parcel = archive(entries.map(|(name, content)| (name.to_owned(), content)).into()).await?;
        launcher.set_up(&Script::new(include_str!("sh/include.sh")).input(parcel).repeatable()).await.map(drop)
    }

    /// Puts them in a worktree on this machine.
    pub(crate) async fn copy(&self, layout: &Layout) -> Result<()> {
        let (this, layout) = (self.clone(), layout.clone());
        let copy = blocking(move || {
            fs::write(layout.state().join("included"), this.list())?;
            this.each(|path| copy(&this.root.join(path), &layout.work().join(path)))
        });
        copy.await.context(|| "cannot copy an included file")
    }
}

/// `fs::copy` shares the blocks of the original where the file system can, as Btrfs, XFS and APFS do.
fn copy(source: &Path, target: &Path) -> io::Result<()> {
    let metadata = source.symlink_metadata()?;
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    if metadata.is_symlink() {
        return symlink(source.read_link()?, target);
    }
    fs::copy(source, target)?;
    fs::File::open(target)?.set_modified(metadata.modified()?)?;
    fs::set_permissions(target, fs::Permissions::from_mode(metadata.permissions().mode() & 0o777))
}

/// Runs `save`, which takes a snapshot, while the workspace's included files are parked in its
/// [`run`](sandfan_process::Layout::run) folder. They are put back whatever happens.
pub async fn without_included_files<T: Send + 'static>(
    launcher: &Launcher,
    save: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let script = |step| Script::new(include_str!("sh/park.sh")).then(step).repeatable();
    let (launcher, park, restore) = (launcher.clone(), script("sf_park"), script("sf_restore"));
    // A call that was dropped goes on, and must not put the files back while the next one saves.
    static TURNS: LazyLock<IdLocks> = LazyLock::new(IdLocks::default);
    let turn = TURNS.lock(launcher.id()).await;
    let steps = tokio::spawn(async move {
        let _turn = turn;
        let saved = async {
            launcher.run(&park).await.map(drop)?;
            save.await
        }
        .await;
        launcher.run(&restore).await.and(saved)
    });
    steps.await.map_err(|error| Error::other("cannot take a snapshot").with_source(error))?
}

/// Keeps the mode and the time, but not the owner: root would restore it.
fn append(tar: &mut tar::Builder<impl io::Write>, root: &Path, path: &Path) -> io::Result<()> {
    let source = root.join(path);
    let metadata = source.symlink_metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mode(header.mode()? & 0o777);
    if metadata.is_symlink() {
        tar.append_link(&mut header, path, source.read_link()?)
    } else {
        tar.append_data(&mut header, path, io::Read::take(fs::File::open(source)?, metadata.len()))
    }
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
