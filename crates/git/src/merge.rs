//! Merges that need no checkout.

use std::path::PathBuf;

use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, ObjectId, Result};

use crate::Repo;
use crate::command::parse_object;
use crate::listing::{path_of, records};

/// What [`Repo::merge_trees`] came up with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MergedTree {
    /// The result, with conflict markers where git writes them.
    pub tree: ObjectId,
    /// The files that conflict.
    pub conflicts: Vec<PathBuf>,
}

impl Repo {
    /// Whether `newer` is `older` or descends from it.
    pub async fn is_ancestor(&self, older: &ObjectId, newer: &ObjectId) -> Result<bool> {
        let check = self.git("merge-base --is-ancestor").args([older.as_str(), newer.as_str()]);
        Ok(older == newer || check.optional().await?.is_some())
    }

    /// Returns a commit that holds both commits' work, with no checkout involved. If they conflict,
    /// the [`ErrorKind::Conflict`] error names the files.
    pub async fn merge(&self, ours: &ObjectId, theirs: &ObjectId, message: &str) -> Result<ObjectId> {
        if self.is_ancestor(theirs, ours).await? {
            return Ok(ours.clone());
        }
        if self.is_ancestor(ours, theirs).await? {
            return Ok(theirs.clone());
        }
        let MergedTree { tree, conflicts } = self.merge_trees(ours, theirs).await?;
        if !conflicts.is_empty() {
            let files: Vec<_> =
                conflicts.iter().map(|path| one_line(path.as_os_str().as_encoded_bytes(), 200)).collect();
            return Err(Error::new(ErrorKind::Conflict, format!("they conflict in {}", files.join(", "))));
        }
        self.commit(&tree, &[ours, theirs], message).await
    }

    /// Merges two commits into a tree, and makes no commit.
    pub async fn merge_trees(&self, ours: &ObjectId, theirs: &ObjectId) -> Result<MergedTree> {
        let merge = self.git("merge-tree --write-tree --name-only --no-messages -z");
        let merge = merge.args([ours.as_str(), theirs.as_str()]).outcome().await?;
        let mut listing = records(&merge.stdout);
        let (Some(code @ (0 | 1)), Some(tree)) = (merge.code, listing.next()) else {
            return Err(Error::other("cannot merge (this needs git 2.38 or later)").with_source(merge.error()));
        };
        let mut conflicts = Vec::from_iter(listing.map(path_of));
        // Some conflicts between renamed folders are in no one file.
        if code == 1 && conflicts.is_empty() {
            conflicts.push(".".into());
        }
        Ok(MergedTree { tree: parse_object(tree)?, conflicts })
    }

    /// The files of `commit` that hold a marker from the [merge](Self::merge_trees) of `ours` and `theirs`.
    pub async fn marked_files(&self, commit: &ObjectId, ours: &ObjectId, theirs: &ObjectId) -> Result<Vec<PathBuf>> {
        let marks = [format!("<<<<<<< {ours}"), format!(">>>>>>> {theirs}")];
        let grep = self.git("grep -l -z -F --no-textconv").args(marks.iter().flat_map(|mark| ["-e", mark]));
        let found = grep.args([commit.as_str(), "--"]).optional().await?.unwrap_or_default();
        Ok(records(&found).filter_map(|name| name.get(commit.as_str().len() + 1..)).map(path_of).collect())
    }
}
