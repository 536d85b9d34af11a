//! Takes a workspace's objects into the user's repository, once they have passed every check.

use std::fs;
use std::io;
use std::path::Path;

use futures::TryStreamExt;
use sandfan_core::text::one_line;
use sandfan_core::{Ancestry, Context, Diff, Error, ErrorKind, Payload, Result};
use sandfan_process::blocking;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

use crate::Repo;
use crate::command::{Git, parse_object};
use crate::listing::corrupt;
use crate::parcel::lfs_path;
use crate::settings::Config;

/// A pack of a few kilobytes can unpack to gigabytes, so objects have a limit of their own.
const MAX_OBJECT: u64 = 1024 * 1024 * 1024;
/// Fewer objects than this are stored loose, as `git fetch` does, so that packs do not pile up.
const UNPACK_LIMIT: u32 = 100;

/// Faults that old tools left in real histories, and that cannot hurt anyone.
const HARMLESS: [&str; 9] = [
    "badDate",
    "badEmail",
    "badName",
    "badTimezone",
    "missingEmail",
    "missingSpaceBeforeDate",
    "missingSpaceBeforeEmail",
    "zeroPaddedDate",
    "zeroPaddedFilemode",
];

impl Repo {
    /// Adds the commits of `diff` to the repository, and moves no ref.
    ///
    /// The objects wait in quarantine until git's strict checks pass, every file is under 1 GiB, and
    /// the commit is whole and has the [ancestry](Diff::ancestry) that it states. Otherwise the error is
    /// [`Corrupt`](ErrorKind::Corrupt) or [`TooLarge`](ErrorKind::TooLarge), and nothing is added.
    pub async fn import(&self, diff: &Diff) -> Result<()> {
        if diff.is_empty() {
            // A patch that is left behind may point to LFS content.
            return self.import_lfs(diff).await;
        }
        let objects = self.common_dir.join("objects");
        let cannot_write = || format!("cannot write to {}", objects.display());
        // `git prune` knows this prefix, should we die before cleaning up.
        let quarantine =
            tempfile::Builder::new().prefix("tmp_objdir-sandfan-").tempdir_in(&objects).context(cannot_write)?;
        for name in ["info", "pack"] {
            fs::create_dir(quarantine.path().join(name)).context(cannot_write)?;
        }
        fs::write(quarantine.path().join("info/alternates"), "..\n").context(cannot_write)?;

        let git = |verb| self.git(verb).env("GIT_OBJECT_DIRECTORY", quarantine.path()).env("GIT_NO_LAZY_FETCH", "1");
        unpack(git, &diff.pack).await?;
        check(git, diff).await?;
        self.import_lfs(diff).await?;
        let target = objects.clone();
        blocking(move || admit(quarantine.path(), &target)).await.context(cannot_write)
    }

    async fn import_lfs(&self, diff: &Diff) -> Result<()> {
        if !diff.lfs_objects.is_empty() {
            let store = Config::read(self).await?.lfs_store(self);
            for object in &diff.lfs_objects {
                store_lfs(&store, object).await.context(|| format!("cannot write to {}", store.display()))?;
            }
        }
        Ok(())
    }
}

async fn unpack(git: impl Fn(&'static str) -> Git, pack: &Payload) -> Result<()> {
    let header = pack.clone().split_to(12).ok_or_else(|| corrupt("no pack"))?.bytes().await?;
    let count = header.last_chunk().copied().map_or(0, u32::from_be_bytes);
    // The workspace goes once this returns, and git does not flush loose objects unless told to.
    let loose = "-c core.fsync=loose-object unpack-objects -q";
    let verb = if count < UNPACK_LIMIT { loose } else { "index-pack --stdin --fix-thin" };
    let strict = format!("--strict={}", HARMLESS.map(|fault| format!("{fault}=ignore")).join(","));
    let unpack = git(verb).arg(strict).env("GIT_ALLOC_LIMIT", (MAX_OBJECT + 1024 * 1024).to_string());
    let outcome = unpack.input(pack.clone()).outcome().await?;
    let cannot_write = outcome.says("fatal: ", ": No space left on device")
        || outcome.says("fatal: ", ": Disk quota exceeded")
        || outcome.says("fatal: ", ": Permission denied")
        || outcome.says("error: insufficient permission", "");
    if outcome.code == Some(0) {
        Ok(())
    } else if outcome.says("fatal: attempting to allocate", "") {
        Err(too_large())
    } else if cannot_write {
        Err(outcome.error())
    } else {
        Err(corrupt(format_args!("a pack that git refuses ({})", one_line(&outcome.stderr, 600))))
    }
}

fn too_large() -> Error {
    Error::new(ErrorKind::TooLarge, "the work holds a file of 1 GiB or more, which is past the limit for a commit")
}

async fn check(git: impl Fn(&'static str) -> Git, diff: &Diff) -> Result<()> {
    let (base, commit) = (diff.base.as_str(), diff.commit.as_str());
    let walk =
        git("rev-list --objects --quiet --filter-print-omitted").arg(format!("--filter=blob:limit={MAX_OBJECT}"));
    let (walk, ancestry, ids) = tokio::try_join!(
        walk.args([commit, "--not", base, "--"]).outcome(),
        git("merge-base --is-ancestor").args([base, commit]).outcome(),
        git("rev-parse").args([format!("{commit}^{{commit}}"), format!("{commit}^{{tree}}")]).outcome(),
    )?;
    let ids: Vec<_> = ids.stdout.split(|&byte| byte == b'\n').filter_map(|line| parse_object(line).ok()).collect();
    if walk.code != Some(0) {
        Err(corrupt(format_args!("a commit that is not whole here ({})", one_line(&walk.stderr, 300))))
    } else if !walk.stdout.is_empty() {
        Err(too_large())
    } else if ancestry.code != Some(0) && diff.ancestry == Ancestry::Descends {
        Err(corrupt("a commit that does not descend from its base"))
    } else if ids != [diff.commit.clone(), diff.tree.clone()] {
        Err(corrupt("a commit with another tree than it stated"))
    } else {
        Ok(())
    }
}

/// Stores the content under the hash that we compute, so a workspace cannot pass one file off as another.
async fn store_lfs(store: &Path, content: &Payload) -> io::Result<()> {
    fs::create_dir_all(store)?;
    let (file, temporary) = tempfile::NamedTempFile::new_in(store)?.into_parts();
    let mut file = tokio::fs::File::from_std(file);
    let mut hash = Sha256::new();
    let mut chunks = content.chunks();
    while let Some(chunk) = chunks.try_next().await? {
        hash.update(&chunk);
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    file.sync_all().await?;
    let target = store.join(lfs_path(&hex::encode(hash.finalize())));
    fs::create_dir_all(target.parent().unwrap_or(store))?;
    temporary.persist(target).map_err(io::Error::from)
}

/// Moves the objects in. A pack's index goes last, since that is what makes git look at the pack.
fn admit(quarantine: &Path, objects: &Path) -> io::Result<()> {
    for folder in fs::read_dir(quarantine)? {
        let folder = folder?;
        let target = objects.join(folder.file_name());
        if folder.file_name() == "info" || !folder.file_type()?.is_dir() {
            continue;
        }
        match fs::create_dir(&target) {
            // Git has applied `core.sharedRepository` to the folder in quarantine.
            Ok(()) => fs::set_permissions(&target, folder.metadata()?.permissions())?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let mut files = fs::read_dir(folder.path())?.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(|file| file.path().extension().is_some_and(|extension| extension == "idx"));
        files.iter().try_for_each(|file| fs::rename(file.path(), target.join(file.file_name())))?;
    }
    Ok(())
}
