//! A worktree's own git directory. It borrows the repository's objects, and shares
//! nothing that git writes to.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandfan_core::{ObjectId, expand_home};
use sandfan_process::Layout;

use crate::Repo;
use crate::parcel::Parcel;
use crate::settings::{Config, quoted, xdg_file};

/// What git-crypt and transcrypt keep in a git directory, and need there.
const KEY_FOLDERS: [&str; 2] = ["git-crypt", "crypt"];
/// The keys that describe one git directory, or that a worktree gets a value of its own for.
const ABOUT_THE_GIT_DIR: [&str; 9] = [
    "core.bare",
    "core.logallrefupdates",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.worktree",
    "extensions.",
    "include.",
    "includeif.",
    "lfs.storage",
];

/// Links can make a folder hold itself.
const MAX_DEPTH: usize = 8;

fn setting(key: &str, value: impl AsRef<[u8]>) -> Vec<u8> {
    [key.as_bytes(), b" = ", &quoted(value.as_ref()), b"\n"].concat()
}

fn includes(files: &[PathBuf]) -> Vec<u8> {
    let lines = files.iter().flat_map(|file| setting("path", file.as_os_str().as_bytes()));
    b"[include]\n".iter().copied().chain(lines).collect()
}

/// A stand-in for the user's global config, which reads theirs and takes what `git config --global` writes.
pub(crate) fn global_config(config: &Config) -> Vec<u8> {
    let own = match std::env::var_os("GIT_CONFIG_GLOBAL") {
        Some(file) => vec![file.into()],
        None => vec![xdg_file("config"), expand_home("~/.gitconfig".as_ref())],
    };
    // `git config --global user.name` does not follow includes.
    let (name, email) = config.identity();
    [includes(&own), b"[user]\n".into(), setting("name", name), setting("email", email)].concat()
}

/// Makes `state/git` for a checkout of `commit`. Its refs come with the parcel.
pub(crate) fn make(
    repo: &Repo,
    commit: &ObjectId,
    config: &Config,
    parcel: &Parcel,
    layout: &Layout,
) -> io::Result<()> {
    let git_dir = layout.state().join("git");
    for folder in ["objects/info", "refs/heads", "refs/tags", "info", "logs"] {
        fs::create_dir_all(git_dir.join(folder))?;
    }
    fs::write(git_dir.join("HEAD"), format!("{commit}\n"))?;
    let nothing = "0".repeat(commit.as_str().len());
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    fs::write(git_dir.join("logs/HEAD"), format!("{nothing} {commit} sandfan <> {} +0000\n", now.as_secs()))?;
    // Git LFS and libgit2 do not read a quoted path, so it is quoted only where it must be.
    let objects = repo.common_dir.join("objects").into_os_string().into_encoded_bytes();
    let objects = if objects.contains(&b'\n') { quoted(&objects) } else { objects };
    fs::write(git_dir.join("objects/info/alternates"), [&objects[..], b"\n"].concat())?;

    for name in ["shallow", "info/exclude", "info/attributes"].iter().chain(&KEY_FOLDERS) {
        copy(&repo.common_dir.join(name), &git_dir.join(name), MAX_DEPTH)?;
    }
    let hooks = copy_hooks(repo, config, &git_dir, layout.work())?;
    fs::write(git_dir.join("config"), local_config(repo, commit, config, hooks))?;

    // A link, so that `git lfs prune` there costs the user nothing.
    let store = config.lfs_store(repo);
    for object in &parcel.lfs_objects {
        let (source, target) = (store.join(object), git_dir.join("lfs/objects").join(object));
        fs::create_dir_all(target.parent().unwrap_or(&target))?;
        fs::hard_link(&source, &target).or_else(|_| fs::copy(&source, &target).map(drop))?;
    }
    fs::write(layout.work().join(".git"), [b"gitdir: ", git_dir.as_os_str().as_bytes(), b"\n"].concat())
}

fn may_hold_a_credential((key, value): &(String, Vec<u8>)) -> bool {
    let text = format!("{key} {}", String::from_utf8_lossy(value)).to_lowercase();
    let has_login = |rest: &str| rest.split(['/', ' ']).next().is_some_and(|authority| authority.contains('@'));
    let has_url_with_login = ["http://", "https://"].iter().any(|scheme| text.split(scheme).skip(1).any(has_login));
    let is_named_so = ["extraheader", "token", "pass", "secret", "apikey"].iter().any(|word| key.contains(word));
    has_url_with_login || is_named_so || (key.starts_with("credential.") && text.contains('!'))
}

/// The repository's settings as a copy, which `git remote set-url` and the like can change. Credentials are
/// never stored, so a config that may hold one is included instead.
fn repository_settings(repo: &Repo, config: &Config) -> Vec<u8> {
    if config.local.iter().any(may_hold_a_credential) {
        return includes(&[repo.common_dir.join("config")]);
    }
    let mut text = Vec::new();
    for (key, value) in &config.local {
        let Some((section, name)) = key.rsplit_once('.') else { continue };
        if ABOUT_THE_GIT_DIR.iter().any(|start| key.starts_with(start)) {
            continue;
        }
        text.extend(match section.split_once('.') {
            Some((section, part)) => [b"[", section.as_bytes(), b" ", &quoted(part.as_bytes()), b"]\n"].concat(),
            None => format!("[{section}]\n").into_bytes(),
        });
        text.extend(setting(name, value));
    }
    text
}

fn local_config(repo: &Repo, commit: &ObjectId, config: &Config, hooks: Option<PathBuf>) -> Vec<u8> {
    let mut config = config.clone();
    config.local.retain(|(key, _)| key != "core.hookspath" || hooks.is_none());
    let mut text = repository_settings(repo, &config);
    text.extend(b"[core]\nbare = false\nsparseCheckout = false\nlogAllRefUpdates = true\n");
    text.extend(hooks.map(|folder| setting("hooksPath", folder.as_os_str().as_bytes())).unwrap_or_default());
    text.extend(match commit.as_str().len() {
        64 => &b"repositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"[..],
        _ => b"repositoryFormatVersion = 0\n",
    });
    text.extend(b"[lfs]\nstorage = lfs\n[user]\n");
    text.extend(config.missing_identity().into_iter().flat_map(|(key, value)| setting(key, value)));
    text
}

/// Returns the worktree's own `core.hooksPath`, if the user's would lead out of it.
fn copy_hooks(repo: &Repo, config: &Config, git_dir: &Path, work: &Path) -> io::Result<Option<PathBuf>> {
    let own = git_dir.join("hooks");
    let Some(chosen) = config.path("core.hookspath") else {
        return copy(&repo.common_dir.join("hooks"), &own, MAX_DEPTH).map(|()| None);
    };
    let absolute = repo.root().join(&chosen);
    match absolute.strip_prefix(repo.root()) {
        _ if chosen == Path::new("/dev/null") => Ok(None),
        Ok(inside) if !inside.starts_with(".git") && !inside.starts_with("..") => {
            Ok(chosen.is_absolute().then(|| work.join(inside)))
        }
        _ => copy(&absolute, &own, MAX_DEPTH).map(|()| Some(own)),
    }
}

/// Copies a file or a folder, if it exists. Links are followed, so that the copy leads nowhere.
fn copy(source: &Path, target: &Path, depth: usize) -> io::Result<()> {
    if source.is_file() && source.extension().is_none_or(|kind| kind != "sample") {
        fs::copy(source, target)?;
    } else if source.is_dir() && depth > 0 {
        fs::create_dir_all(target)?;
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            copy(&source.join(&name), &target.join(&name), depth - 1)?;
        }
    }
    Ok(())
}
