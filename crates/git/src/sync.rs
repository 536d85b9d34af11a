//! Keeps the files of two workspaces alike, while each keeps its own history.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandfan_core::text::one_line;
use sandfan_core::{
    AnyWorkspace, Command, Context, Diff, DiffOptions, Error, ObjectId, Result, Workspace, random_token,
};

use crate::Repo;
use crate::listing::{path_of, records};

/// `$0` is a patch and `$1` lists its files, which `$2` says to remove first. One that is ignored
/// here gets a place in the index, or the next look would take it for deleted.
const APPLY: &str = r#"set -e; trap 'rm -f "$0" "$1"' EXIT
    [ -z "$2" ] || xargs -0 sh -c 'for path; do [ -d "./$path" ] && [ ! -L "./$path" ] || rm -f "./$path"; done' sh <"$1"
    [ ! -s "$0" ] || git apply --whitespace=nowarn "$0"
    git check-ignore -z --stdin <"$1" 2>/dev/null |
      xargs -0 sh -c 'for path; do [ ! -e "./$path" ] || git --literal-pathspecs add -f -N -- "$path"; done' sh"#;
const DELETED: &[u8] = b"000000 ";
const SUBMODULE: &[u8] = b"160000 ";

/// The mode and blob that each changed path has now, as `update-index --index-info` reads them.
type Changes = BTreeMap<Vec<u8>, Vec<u8>>;

/// What [`Repo::sync`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Synced {
    /// The tree that both now have, to pass to the next call.
    pub tree: ObjectId,
    /// Files that both had changed, each in its own way. Both now have the leader's version.
    pub overwritten: Vec<PathBuf>,
    /// A commit that holds the follower's files as they were.
    pub follower_before: ObjectId,
}

impl Repo {
    /// Gives each workspace what the other has changed since both had the tree or commit `since`.
    /// Whatever a diff with these `options` leaves behind or ignores stays where it is.
    pub async fn sync(
        &self,
        since: &ObjectId,
        leader: &AnyWorkspace,
        follower: &AnyWorkspace,
        options: &DiffOptions,
    ) -> Result<Synced> {
        let look = async |workspace: &AnyWorkspace| {
            let diff = workspace.fetch_diff_with(&options.clone().without_patch()).await?;
            self.import(&diff).await?;
            Ok::<_, Error>((self.changes_of(since, &diff).await?, diff))
        };
        let ((mut led, leader_diff), (mut followed, follower_diff)) = tokio::try_join!(look(leader), look(follower))?;
        let tree = self.overlay(since, followed.iter().chain(&led)).await?;
        // Each side is to get only what it lacks. Where both have changed a file, the leader wins.
        let mut overwritten = Vec::new();
        for (path, entry) in std::mem::take(&mut followed) {
            match led.get(&path) {
                None => drop(followed.insert(path, entry)),
                Some(leaders) if *leaders == entry => drop(led.remove(&path)),
                Some(_) => overwritten.push(path_of(&path)),
            }
        }

        // The leader's files change by a strict patch, which fails rather than undo an edit made meanwhile.
        if !followed.is_empty() {
            let target = self.overlay(&leader_diff.tree, &followed).await?;
            self.apply(leader, &leader_diff.tree, &target, &followed, false).await?;
        }
        // The follower's are replaced whole, since by-products that no diff shows may have changed them.
        if !led.is_empty() {
            let empty = self.git("hash-object -t tree -w --stdin").object().await?;
            self.apply(follower, &empty, &self.overlay(&empty, &led).await?, &led, true).await?;
        }
        Ok(Synced { tree, overwritten, follower_before: follower_diff.commit })
    }

    async fn changes_of(&self, since: &ObjectId, diff: &Diff) -> Result<Changes> {
        let listing = self.git("diff-tree -r -z --no-renames").args([since.as_str(), diff.tree.as_str()]).run().await?;
        let mut records = records(&listing);
        let mut changes = Changes::new();
        while let Some((entry, path)) = records.next().zip(records.next()) {
            if let [_, mode, _, blob, _] = entry.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] {
                changes.insert(path.into(), [mode, b" ", blob].concat());
            }
        }
        for left in &diff.left_behind {
            changes.remove(left.path.as_os_str().as_encoded_bytes());
        }
        changes.retain(|_, entry| !entry.starts_with(SUBMODULE));
        Ok(changes)
    }

    /// The tree `base` with `changes`, of which later ones win.
    pub(crate) async fn overlay<'a>(
        &self,
        base: &ObjectId,
        changes: impl IntoIterator<Item = (&'a Vec<u8>, &'a Vec<u8>)>,
    ) -> Result<ObjectId> {
        let mut changes: Vec<_> = BTreeMap::from_iter(changes).into_iter().collect();
        changes.sort_by_key(|(_, entry)| !entry.starts_with(DELETED));
        let lines: Vec<u8> =
            changes.into_iter().flat_map(|(path, entry)| [entry, &b"\t"[..], path, b"\0"].concat()).collect();
        let folder = tempfile::tempdir().context(|| "cannot make a temporary folder (see TMPDIR)")?;
        let git = |verb| self.git(verb).env("GIT_INDEX_FILE", folder.path().join("index"));
        git("read-tree").arg(base.as_str()).run().await?;
        git("update-index -z --index-info").input(lines).run().await?;
        git("write-tree").object().await
    }

    async fn apply(
        &self,
        workspace: &AnyWorkspace,
        from: &ObjectId,
        to: &ObjectId,
        changes: &Changes,
        replaces: bool,
    ) -> Result<()> {
        let files = workspace.files();
        let patch = self.patch(from, to).await?;
        let [patch_file, list_file] =
            ["patch", "list"].map(|name| files.scratch().join(format!("{name}.{}", random_token(8))));
        let list: Vec<u8> = changes.keys().flat_map(|path| [path, &b"\0"[..]].concat()).collect();
        tokio::try_join!(files.upload(&patch_file, &patch), files.write(&list_file, list))?;
        let command = Command::shell(APPLY).arg(patch_file).arg(list_file).arg(if replaces { "1" } else { "" });
        let output = workspace.exec(&command).await?;
        if !output.status.success() {
            let complaint = one_line(&output.stderr, 600);
            return Err(Error::other(format!("cannot bring changes to {}: {complaint}", workspace.id())));
        }
        Ok(())
    }
}
