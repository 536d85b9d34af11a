//! The branches and tags that a workspace sees.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use sandfan_core::{GitRef, ObjectId, Result};

use crate::Repo;
use crate::settings::FALLBACK_IDENTITY;

const FORMAT: &str = "--format=%(refname) %(objecttype) %(objectname) %(*objecttype) %(*objectname) %(symref)";

fn parse_ref(line: &str) -> Option<GitRef> {
    let (name, object, commit, target) = match line.split(' ').collect::<Vec<_>>()[..] {
        [name, "commit", commit, _, _, target] => (name, commit, commit, target),
        [name, "tag", tag, "commit", commit, target] => (name, tag, commit, target),
        _ => return None,
    };
    let target = (!target.is_empty()).then(|| target.to_owned());
    Some(GitRef::new(name.into(), object.parse().ok()?, commit.parse().ok()?, target))
}

/// The plain refs among `refs`, as git's `packed-refs` file holds them.
pub(crate) fn packed_refs(refs: &[GitRef]) -> Vec<u8> {
    let plain = refs.iter().filter(|one| one.target.is_none());
    plain.map(|one| format!("{} {}\n", one.object, one.name)).collect::<String>().into()
}

/// A line `NAME TARGET` for each symbolic ref.
pub(crate) fn symbolic_refs(refs: &[GitRef]) -> Vec<u8> {
    let line = |one: &GitRef| Some(format!("{} {}\n", one.name, one.target.as_ref()?));
    refs.iter().filter_map(line).collect::<String>().into()
}

impl Repo {
    /// The branches, tags and remote-tracking branches as they are now, for
    /// [`Spec::refs`](sandfan_core::Spec::refs).
    pub async fn refs(&self) -> Result<Arc<[GitRef]>> {
        let listing = self.git("for-each-ref").args([FORMAT, "refs/heads", "refs/tags", "refs/remotes"]).run().await?;
        let lines = listing.split(|&byte| byte == b'\n').filter_map(|line| str::from_utf8(line).ok());
        Ok(lines.filter_map(parse_ref).collect())
    }

    /// Those of `refs` that have not been pruned since they were listed.
    pub(crate) async fn surviving(&self, refs: &[GitRef]) -> Result<Vec<GitRef>> {
        if refs.is_empty() {
            return Ok(Vec::new());
        }
        let question: String = refs.iter().map(|one| format!("{}\n", one.object)).collect();
        let answer = self.git("cat-file --batch-check=%(objectname)").input(question).run().await?;
        let answer = String::from_utf8_lossy(&answer);
        let present: HashSet<_> = answer.lines().collect();
        Ok(refs.iter().filter(|one| present.contains(one.object.as_str())).cloned().collect())
    }

    /// One commit that leads to `first` and to all of `others`, so that a single ref keeps them from being
    /// pruned. It is one of them where that is enough.
    pub async fn commit_above(&self, first: &ObjectId, others: &[&ObjectId]) -> Result<ObjectId> {
        let all: BTreeSet<_> = others.iter().copied().chain([first]).collect();
        if all.len() == 1 {
            return Ok(first.clone());
        }
        // `X^!` means X without its ancestors, so this lists those that no other leads to.
        let question: String = all.iter().map(|commit| format!("{commit}^!\n")).collect();
        let tips = self.git("rev-list --ignore-missing --stdin").input(question).run().await?;
        let tips = String::from_utf8_lossy(&tips);
        if let [only] = tips.lines().collect::<Vec<_>>()[..] {
            return only.parse();
        }
        let tree = self.tree(first).await?;
        let parents: String = tips.lines().map(|tip| format!("parent {tip}\n")).collect();
        // With a fixed date, the same refs give the same commit.
        let who = format!("{} <{}> 946684800 +0000", FALLBACK_IDENTITY.0, FALLBACK_IDENTITY.1);
        let message = "Keep what sandfan's workspaces use from being pruned";
        let commit = format!("tree {tree}\n{parents}author {who}\ncommitter {who}\n\n{message}\n");
        self.git("hash-object -t commit -w --stdin").input(commit).object().await
    }
}
