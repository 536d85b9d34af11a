//! Refs that sandfan makes.

use sandfan_core::{Error, Labels, ObjectId, Result};

use crate::Repo;
use crate::command::parse_object;

fn check_name(name: &str) -> Result<()> {
    if !name.split('/').all(Labels::is_valid) {
        return Err(Error::invalid(format!("{name:?} is not a safe name for a ref: {}", Labels::RULE)));
    }
    Ok(())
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
        self.create_branch_noting(wanted, commit, |_| {}).await
    }

    /// Like [`create_branch`](Self::create_branch), but tells `note` each name before it is tried.
    pub async fn create_branch_noting(
        &self,
        wanted: &str,
        commit: &ObjectId,
        mut note: impl FnMut(&str),
    ) -> Result<String> {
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
            note(&name);
            match self.set_branch(&name, None, commit).await {
                Ok(()) => return Ok(name),
                Err(error) => failed = Some((name, error)),
            }
        }
    }

    /// Moves a branch forward from `from` to `to`. Returns false, and leaves it, if it is anywhere
    /// else by now, or if it is checked out, since that checkout would then seem to undo the move.
    pub async fn advance_branch(&self, name: &str, from: &ObjectId, to: &ObjectId) -> Result<bool> {
        let may_move = !self.is_checked_out(name).await? && self.is_ancestor(from, to).await?;
        Ok(may_move && self.set_branch(name, Some(from), to).await.is_ok())
    }

    /// Puts a branch at `to`, or fails if it is not at `from`. With `None` it must be new.
    pub async fn set_branch(&self, name: &str, from: Option<&ObjectId>, to: &ObjectId) -> Result<()> {
        let update = self.git("-c core.fsync=reference update-ref --no-deref -m sandfan");
        let update =
            update.args([format!("refs/heads/{name}").as_str(), to.as_str(), from.map_or("", ObjectId::as_str)]);
        update.run().await.map(drop)
    }

    /// Deletes a branch. Returns false, and leaves it, if it is not at `tip` or is checked out.
    pub async fn delete_branch(&self, name: &str, tip: &ObjectId) -> Result<bool> {
        let delete = self.git("update-ref --no-deref -d").args([&format!("refs/heads/{name}"), tip.as_str()]);
        Ok(!self.is_checked_out(name).await? && delete.outcome().await?.code == Some(0))
    }

    /// Where a branch is, if there is one. A name that git would refuse is an error.
    pub async fn branch_tip(&self, name: &str) -> Result<Option<ObjectId>> {
        let full = format!("refs/heads/{name}");
        // Git would take such a branch for another ref, or for none.
        let is_ambiguous = name.starts_with("refs/") || name.starts_with("heads/") || ["HEAD", "@"].contains(&name);
        let is_plain = !name.starts_with('-') && !is_ambiguous && !name.contains('\0');
        match self.git("show-ref --verify --hash").arg(&full).run().await {
            Ok(tip) if is_plain => parse_object(&tip).map(Some),
            _ if is_plain && self.git("check-ref-format").arg(&full).run().await.is_ok() => Ok(None),
            _ => Err(Error::invalid(format!("{name:?} cannot be the name of a branch"))),
        }
    }

    /// Whether any worktree has this branch checked out.
    pub async fn is_checked_out(&self, name: &str) -> Result<bool> {
        let checkouts = self.git("for-each-ref --format=%(worktreepath)").arg(format!("refs/heads/{name}"));
        Ok(!checkouts.run().await?.trim_ascii().is_empty())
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

    /// Undoes the [`pin`](Self::pin) of each of `names`, and of each name that starts with one and a slash.
    pub async fn unpin_all(&self, names: &[String]) -> Result<()> {
        names.iter().try_for_each(|name| check_name(name))?;
        let list = self.git("for-each-ref").arg("--format=delete %(refname)");
        let orders = list.args(names.iter().map(|name| format!("refs/sandfan/{name}"))).run().await?;
        self.git("update-ref --stdin").input(orders).run().await.map(drop)
    }

    /// Undoes [`pin`](Self::pin). It is not an error if there is no such pin.
    pub async fn unpin(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.git("update-ref -d").arg(format!("refs/sandfan/{name}")).run().await.map(drop)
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
