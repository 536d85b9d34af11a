//! Copies files and folders between the host and a workspace, as `cp -R` would.
//!
//! If the target is an existing folder, or its name ends in `/`, the source goes inside it. Each file is
//! renamed into place once it is whole, so a copy that fails leaves the old one.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use sandfan_core::{AnyWorkspace, Command, Context, Error, ErrorKind, Payload, Result, Workspace, random_token};
use tar::EntryType;
use tokio::task::spawn_blocking;

/// The most that one copy may bring from a workspace.
const MAX_BYTES: u64 = 64 * 1024 * 1024 * 1024;

/// The start of the name under which a copy waits until it is whole.
const STAGING: &str = ".sandfan-copy-";

/// Packs `$1` into `$0` if it is a folder, and prints `folder`; or else its `ls -l` line.
/// Without the variable, Apple's `tar` adds an entry `._NAME` for each file's extended attributes.
const PACK: &str = r#"set -e; export COPYFILE_DISABLE=1
    if [ -d "$1" ]; then echo folder; tar -cf "$0" -C "$1" .; elif [ -e "$1" ]; then ls -lLd "$1"; fi"#;

fn names_folder(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

async fn run(workspace: &AnyWorkspace, command: Command) -> Result<String> {
    let output = workspace.exec(&command).await?;
    if !output.status.success() {
        return Err(Error::other(format!("cannot copy: {}", sandfan_core::text::one_line(&output.stderr, 600))));
    }
    Ok(output.stdout_text().trim().into())
}

/// Adds `source` as `name`, with its permissions but not its owner.
fn pack(tar: &mut tar::Builder<File>, source: &Path, name: &Path, left_out: &mut Vec<PathBuf>) -> io::Result<()> {
    let is_top = name == Path::new("item");
    let metadata = if is_top { source.metadata()? } else { source.symlink_metadata()? };
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mode(header.mode()? & 0o777);
    match metadata.file_type() {
        _ if name.ends_with(".git") => left_out.push(source.into()),
        kind if kind.is_symlink() => tar.append_link(&mut header, name, source.read_link()?)?,
        kind if kind.is_file() => {
            tar.append_data(&mut header, name, io::Read::take(File::open(source)?, metadata.len()))?
        }
        kind if kind.is_dir() => {
            tar.append_data(&mut header, name, io::empty())?;
            for entry in source.read_dir()? {
                let child = entry?.file_name();
                pack(tar, &source.join(&child), &name.join(&child), left_out)?;
            }
        }
        _ if is_top => return Err(io::Error::other("it is neither a file nor a folder")),
        _ => left_out.push(source.into()),
    }
    Ok(())
}

/// The name that `source` gets inside a folder. `FOLDER/.` stands for its content.
fn name_of(source: &Path) -> &OsStr {
    match source.file_name() {
        Some(name) if !source.as_os_str().as_encoded_bytes().ends_with(b"/.") => name,
        _ => ".".as_ref(),
    }
}

/// Copies `from` on the host to `to` in the workspace, and returns the paths that it left out:
/// special files, and each `.git`, which can hold credentials.
pub async fn to_workspace(workspace: &AnyWorkspace, from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
    let source = from.to_owned();
    let packed = spawn_blocking(move || {
        let mut tar = tar::Builder::new(tempfile::tempfile()?);
        let mut left_out = Vec::new();
        pack(&mut tar, &source, "item".as_ref(), &mut left_out)?;
        Ok((tar.into_inner()?, left_out))
    });
    let (archive, left_out) = async { packed.await? }.await.context(|| format!("cannot read {}", from.display()))?;
    let staged = workspace.files().scratch().join(random_token(8));
    workspace.files().upload(&staged, &Payload::from_file(archive)?).await?;
    let unpack = sandfan_process::unpack_command(&staged, to, name_of(from));
    run(workspace, unpack).await.map(|_| left_out)
}

/// Copies `from` in the workspace to `to` on the host, and returns the paths that it left out.
///
/// The workspace is not trusted. Inside a folder, it leaves out whatever is named `.git`, links
/// that could lead outside, and anything that is neither file, folder nor symlink.
pub async fn from_workspace(workspace: &AnyWorkspace, from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
    let target = if to.is_dir() || names_folder(to) { to.join(name_of(from)) } else { to.to_owned() };
    let cannot_write = || format!("cannot write {}", target.display());
    let staged = workspace.files().scratch().join(random_token(8));
    let kind = run(workspace, Command::shell(PACK).arg(&staged).arg(Path::new(".").join(from))).await?;
    if kind != "folder" {
        let content = workspace.files().download(from, MAX_BYTES).await?;
        // Each of the nine letters after the first, as in `-rwxr-xr--`, is one bit.
        let bits = kind.bytes().skip(1).take(9).map(|letter| u32::from(b"rwxst".contains(&letter)));
        let mode = bits.fold(0, |mode, bit| mode << 1 | bit);
        return replace(&target, &content, mode).await.context(cannot_write).map(|()| Vec::new());
    }
    let archive = workspace.files().download(&staged, MAX_BYTES).await;
    run(workspace, Command::new("rm").arg("-f").arg(&staged)).await?;
    let (archive, folder) = (archive?, target.clone());
    let unpack = async {
        let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
        archive.write_to(&mut file).await?;
        let file = file.into_std().await;
        spawn_blocking(move || unpack(file, &folder)).await?
    };
    unpack.await.map_err(|error| Error::new(ErrorKind::Other, cannot_write()).with_source(error))
}

/// Writes a file on the host. One that is there keeps its mode, and a new one gets `mode`.
async fn replace(target: &Path, content: &Payload, mode: u32) -> io::Result<()> {
    let existing = target.metadata().ok();
    if existing.as_ref().is_some_and(|file| !file.is_file()) {
        return content.write_to(&mut tokio::fs::File::options().write(true).open(target).await?).await;
    }
    let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
    let folder = target.parent().unwrap_or(&target);
    tokio::fs::create_dir_all(folder).await?;
    let new = tempfile::Builder::new().prefix(STAGING).permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    if let Some(file) = existing {
        new.as_file().set_permissions(file.permissions())?;
    }
    content.write_to(&mut tokio::fs::File::from_std(new.reopen()?)).await?;
    new.persist(&target).map(drop).map_err(Into::into)
}

/// Moves all that is in `from` into `to`. Nothing goes through a link that leads out of `top`.
fn move_into(from: &Path, to: &Path, top: &Path) -> io::Result<()> {
    std::fs::set_permissions(from, Permissions::from_mode(0o700))?;
    for entry in from.read_dir()? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if !(entry.file_type()?.is_dir() && target.is_dir()) {
            std::fs::rename(entry.path(), target)?;
        } else if target.canonicalize()?.starts_with(top) {
            move_into(&entry.path(), &target, top)?;
        } else {
            return Err(io::Error::other(format!("{} leads out of the folder", target.display())));
        }
    }
    Ok(())
}

fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| match part {
        Component::Normal(name) => !name.eq_ignore_ascii_case(".git"),
        other => other == Component::CurDir,
    })
}

fn unpack(mut archive: File, folder: &Path) -> io::Result<Vec<PathBuf>> {
    archive.rewind()?;
    std::fs::create_dir_all(folder)?;
    let mut left_out: Vec<PathBuf> = Vec::new();
    let staging = tempfile::Builder::new().prefix(STAGING).tempdir_in(folder)?;
    for entry in tar::Archive::new(io::BufReader::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let is_harmless = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Directory => true,
            EntryType::Symlink | EntryType::Link => entry.link_name()?.is_some_and(|link| stays_inside(&link)),
            _ => false,
        };
        if is_harmless && stays_inside(&path) {
            entry.set_mask(0o7022);
            // This refuses to write through a symlink that leads outside.
            entry.unpack_in(staging.path())?;
        } else if !left_out.last().is_some_and(|parent| path.starts_with(parent)) {
            left_out.push(path);
        }
    }
    move_into(staging.path(), folder, &folder.canonicalize()?).map(|()| left_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_archive_writes_only_plain_files_inside_the_folder() {
        let mut tar = tar::Builder::new(tempfile::tempfile().unwrap());
        let entries = [
            ("../escape", EntryType::Regular, ""),
            ("/absolute", EntryType::Regular, ""),
            (".git/hooks/x", EntryType::Regular, ""),
            ("hooks", EntryType::Symlink, ".git/hooks"),
            ("up", EntryType::Symlink, ".."),
            ("up/through", EntryType::Regular, ""),
            ("hard", EntryType::Link, "../secret"),
            ("pipe", EntryType::Fifo, ""),
            ("fine", EntryType::Regular, ""),
        ];
        for (path, kind, link) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o4777);
            header.set_size(0);
            header.set_cksum();
            tar.append(&header, io::empty()).unwrap();
        }
        let top = tempfile::tempdir().unwrap();
        let left_out = unpack(tar.into_inner().unwrap(), &top.path().join("in")).unwrap();
        assert_eq!(
            left_out,
            ["../escape", "/absolute", ".git/hooks/x", "hooks", "up", "hard", "pipe"].map(PathBuf::from)
        );
        assert_eq!(top.path().read_dir().unwrap().count(), 1);
        let mode = std::os::unix::fs::MetadataExt::mode(&top.path().join("in/fine").metadata().unwrap());
        assert_eq!((mode & 0o7777, top.path().join("in/up").is_symlink()), (0o755, false));
    }
}
