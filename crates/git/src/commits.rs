//! Making commits, asking about them, and sending those that a workspace needs beside its base.

use sandfan_core::text::one_line;
use sandfan_core::{Command, Error, ObjectId, Payload, Result, Workspace};

use crate::Repo;
use crate::command::parse_object;
use crate::settings::Config;

const PRINT_MISSING: &str = r#"for id; do git cat-file -e "$id" 2>/dev/null || echo "$id"; done"#;
/// Their parents stay behind, so git must be told where the history is cut.
const TAKE_IN: &str =
    r#"git index-pack --stdin <"$0" && rm "$0" && printf '%s\n' "$@" >>"$(git rev-parse --git-path shallow)""#;

impl Repo {
    /// Makes a commit with the files of `content`, a tree or a commit. It needs no identity, hook or signing key.
    pub async fn commit(&self, content: &ObjectId, parents: &[&ObjectId], message: &str) -> Result<ObjectId> {
        let (name, email) = Config::read(self).await?.identity();
        let commit = self.git("commit-tree --no-gpg-sign").input(format!("{}\n", message.replace('\0', "")));
        let commit = commit.env("GIT_AUTHOR_NAME", &name).env("GIT_AUTHOR_EMAIL", &email);
        let commit = commit.env("GIT_COMMITTER_NAME", &name).env("GIT_COMMITTER_EMAIL", &email);
        let parents = parents.iter().flat_map(|parent| ["-p", parent.as_str()]);
        commit.arg(format!("{content}^{{tree}}")).args(parents).object().await
    }

    /// The values of the trailer `key` in the commits that `tip` has and `since` lacks.
    pub async fn trailers(&self, key: &str, since: &ObjectId, tip: &ObjectId) -> Result<Vec<String>> {
        self.list_trailers(key, [tip.as_str(), "--not", since.as_str()]).await
    }

    /// The values of the trailer `key` in one commit.
    pub async fn own_trailers(&self, key: &str, commit: &ObjectId) -> Result<Vec<String>> {
        self.list_trailers(key, ["--max-count", "1", commit.as_str()]).await
    }

    async fn list_trailers(&self, key: &str, commits: [&str; 3]) -> Result<Vec<String>> {
        let list = self.git("rev-list").arg(format!("--format=%(trailers:key={key},valueonly)"));
        let list = list.args(commits).arg("--").run().await?;
        let is_value = |line: &&str| !line.is_empty() && !line.starts_with("commit ");
        Ok(String::from_utf8_lossy(&list).lines().filter(is_value).map(Into::into).collect())
    }

    /// The tree of a commit.
    pub async fn tree(&self, commit: &ObjectId) -> Result<ObjectId> {
        self.git("rev-parse").arg(format!("{commit}^{{tree}}")).object().await
    }

    /// The newest commit that both descend from, if there is one.
    pub async fn fork_point(&self, one: &ObjectId, other: &ObjectId) -> Result<Option<ObjectId>> {
        let found = self.git("merge-base").args([one.as_str(), other.as_str()]).optional().await?;
        found.map(|id| parse_object(&id)).transpose()
    }

    /// Gives a workspace that was made from `base` those of `commits` that it lacks, with their
    /// files and without their history.
    pub async fn send_commits(&self, workspace: &impl Workspace, base: &ObjectId, commits: &[ObjectId]) -> Result<()> {
        let ask = Command::shell(PRINT_MISSING).arg("sh").args(commits.iter().map(ObjectId::as_str));
        let answer = workspace.exec(&ask).await?.stdout_text().into_owned();
        let mut missing: Vec<_> = commits.iter().map(ObjectId::as_str).filter(|id| answer.contains(id)).collect();
        missing.dedup();
        if missing.is_empty() {
            return Ok(());
        }
        let objects = self.git("rev-list --objects --no-walk").args(&missing).arg(format!("^{base}^{{tree}}"));
        let objects = Payload::from_file(objects.arg("--").spooled().await?)?;
        let pack = self.git("pack-objects -q --stdout --delta-base-offset").input(objects).spooled().await?;
        let path = workspace.files().scratch().join("commits.pack");
        workspace.files().write(&path, Payload::from_file(pack)?).await?;
        let output = workspace.exec(&Command::shell(TAKE_IN).arg(path).args(missing)).await?;
        if !output.status.success() {
            return Err(Error::other(format!("cannot add a commit: {}", one_line(&output.stderr, 300))));
        }
        Ok(())
    }
}
