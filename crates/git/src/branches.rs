//! Refs that sandfan makes, and merges that need no checkout.

use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Labels, ObjectId, Result};

use crate::Repo;
use crate::command::parse_object;
use crate::listing::records;
use crate::settings::Config;

fn check_name(name: &str) -> Result<()> {
    match name.split('/').all(Labels::is_valid) {
        true => Ok(()),
        false => Err(Error::invalid(format!("{name:?} is not a safe name for a ref: {}", Labels::RULE))),
    }
}

/// Whether git could not keep both branches, on a file system that may ignore case.
fn collide(one: &str, other: &str) -> bool {
    one.split('/').zip(other.split('/')).all(|(one, other)| one.eq_ignore_ascii_case(other))
}

/// `wanted`, then `wanted-2` and so on; with `-` for `/` if a branch stands where a folder must.
fn free_name(wanted: &str, taken: &[&str]) -> String {
    let blocked = taken.iter().any(|name| collide(name, wanted) && name.len() < wanted.len());
    let stem = if blocked { wanted.replace('/', "-") } else { wanted.to_owned() };
    let mut names = std::iter::once(stem.clone()).chain((2..).map(|number| format!("{stem}-{number}")));
    names.find(|name| !taken.iter().any(|taken| collide(taken, name))).unwrap_or(stem)
}

impl Repo {
    /// Makes a new branch at `commit`, and returns its name: `wanted`, or a free name like it.
    /// An existing branch is never moved.
    pub async fn create_branch(&self, wanted: &str, commit: &ObjectId) -> Result<String> {
        check_name(wanted)?;
        let first_part = wanted.split('/').next().unwrap_or_default();
        let related = [format!("refs/heads/{first_part}*"), format!("refs/heads/{first_part}*/**")];
        let mut failed: Option<(String, Error)> = None;
        loop {
            let list = self.git("for-each-ref --ignore-case --format=%(refname:strip=2)").args(&related).run().await?;
            let name = free_name(wanted, &String::from_utf8_lossy(&list).lines().collect::<Vec<_>>());
            // A name that is still free was not lost to another runner: the cause is something else.
            if let Some((_, error)) = failed.filter(|(tried, _)| *tried == name) {
                return Err(error);
            }
            let create = self.git("update-ref --no-deref -m sandfan").arg(format!("refs/heads/{name}"));
            match create.args([commit.as_str(), ""]).run().await {
                Ok(_) => return Ok(name),
                Err(error) => failed = Some((name, error)),
            }
        }
    }

    /// Moves a branch forward from `from` to `to`. Returns false, and leaves it, if it is anywhere
    /// else by now, or if it is checked out, since that checkout would then seem to undo the move.
    pub async fn advance_branch(&self, name: &str, from: &ObjectId, to: &ObjectId) -> Result<bool> {
        let full = format!("refs/heads/{name}");
        let checkout = self.git("for-each-ref --format=%(worktreepath)").arg(&full).run().await?;
        if !checkout.trim_ascii().is_empty() || !self.is_ancestor(from, to).await? {
            return Ok(false);
        }
        let moved = self.git("update-ref --no-deref -m sandfan").args([&full, to.as_str(), from.as_str()]);
        Ok(moved.outcome().await?.code == Some(0))
    }

    /// Keeps `commit` from being pruned, under `refs/sandfan/NAME`.
    pub async fn pin(&self, name: &str, commit: &ObjectId) -> Result<()> {
        check_name(name)?;
        self.git("update-ref").args([&format!("refs/sandfan/{name}"), commit.as_str()]).run().await.map(drop)
    }

    /// What a [`pin`](Self::pin) keeps, if there is one.
    pub async fn pinned(&self, name: &str) -> Result<Option<ObjectId>> {
        check_name(name)?;
        let found = self.git("rev-parse -q --verify").arg(format!("refs/sandfan/{name}")).optional().await?;
        found.map(|id| parse_object(&id)).transpose()
    }

    /// Undoes [`pin`](Self::pin). It is not an error if there is no such pin.
    pub async fn unpin(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.git("update-ref -d").arg(format!("refs/sandfan/{name}")).run().await.map(drop)
    }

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
        let merge = self.git("merge-tree --write-tree --name-only --no-messages -z");
        let merge = merge.args([ours.as_str(), theirs.as_str()]).outcome().await?;
        let mut listing = records(&merge.stdout);
        let tree = match (merge.code, listing.next()) {
            (Some(0), Some(tree)) => parse_object(tree)?,
            (Some(1), Some(_)) => {
                let files: Vec<_> = listing.map(|path| one_line(path, 200)).collect();
                return Err(Error::new(ErrorKind::Conflict, format!("they conflict in {}", files.join(", "))));
            }
            _ => return Err(Error::other("cannot merge (this needs git 2.38 or later)").with_source(merge.error())),
        };
        let (name, email) = Config::read(self).await?.identity();
        let commit = self.git("commit-tree --no-gpg-sign").input(format!("{message}\n"));
        let commit = commit.env("GIT_AUTHOR_NAME", &name).env("GIT_AUTHOR_EMAIL", &email);
        let commit = commit.env("GIT_COMMITTER_NAME", &name).env("GIT_COMMITTER_EMAIL", &email);
        commit.args([tree.as_str(), "-p", ours.as_str(), "-p", theirs.as_str()]).object().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taken_or_blocked_name_gives_way() {
        let name = |taken: &[&str]| free_name("agent/shell/fix", taken);
        assert_eq!(name(&["agent/shell/fixed", "agents"]), "agent/shell/fix");
        assert_eq!(name(&["agent/shell/Fix", "agent/shell/fix-2/x"]), "agent/shell/fix-3");
        assert_eq!(name(&["agent"]), "agent-shell-fix");
        assert_eq!(name(&["agent/shell", "agent-shell-fix"]), "agent-shell-fix-2");
    }
}
