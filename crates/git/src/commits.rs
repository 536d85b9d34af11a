//! Commits that a workspace needs beside its base.

use sandfan_core::text::one_line;
use sandfan_core::{Command, Error, ObjectId, Payload, Result, Workspace};

use crate::Repo;
use crate::command::parse_object;

const PRINT_MISSING: &str = r#"for id; do git cat-file -e "$id" 2>/dev/null || echo "$id"; done"#;
/// Their parents stay behind, so git must be told where the history is cut.
const TAKE_IN: &str =
    r#"git index-pack --stdin <"$0" && rm "$0" && printf '%s\n' "$@" >>"$(git rev-parse --git-path shallow)""#;

impl Repo {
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
        match output.status.success() {
            true => Ok(()),
            false => Err(Error::other(format!("cannot add a commit: {}", one_line(&output.stderr, 300)))),
        }
    }
}
