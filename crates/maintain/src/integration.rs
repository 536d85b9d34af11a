//! A commit that branches are merged into, by merge commits or squashed.

use sandfan_core::{ObjectId, Result};
use sandfan_git::Repo;

/// In a squashed merge, names the commit that it stands for.
const SQUASHED: &str = "Sandfan-Squashed";

/// The branch that a run is merged onto, unless another is named.
pub(crate) fn usual_branch(run: &str) -> String {
    format!("sandfan/{run}")
}

#[derive(Clone)]
pub(crate) struct Integration {
    repo: Repo,
    pub(crate) tip: ObjectId,
    /// The same files, with the squashed commits among its ancestors. Merging with this, git knows what is in already.
    pub(crate) lineage: ObjectId,
    /// Whether merges must be squashed, since a branch's history holds commits that the user has replaced.
    pub(crate) only_squashes: bool,
}

impl Integration {
    /// Squashes are looked for since `base`.
    pub(crate) async fn at(repo: &Repo, base: &ObjectId, tip: ObjectId) -> Result<Self> {
        let mut parents = vec![tip.clone()];
        for named in repo.trailers(SQUASHED, base, &tip).await?.iter().filter_map(|id| id.parse::<ObjectId>().ok()) {
            parents.extend(repo.resolve(named.as_str()).await.ok().filter(|commit| !parents.contains(commit)));
        }
        let lineage = match parents.len() {
            1 => tip.clone(),
            _ => repo.commit(&tip, &Vec::from_iter(&parents), "What has been squashed").await?,
        };
        Ok(Self { repo: repo.clone(), tip, lineage, only_squashes: false })
    }

    /// Takes the tip for what became of `base`, so that only the changes since `base` are merged.
    pub(crate) async fn in_place_of(self, base: &ObjectId) -> Result<Self> {
        let lineage = self.repo.commit(&self.tip, &[&self.lineage, base], "What has been replaced").await?;
        Ok(Self { lineage, only_squashes: true, ..self })
    }

    pub(crate) async fn holds(&self, commit: &ObjectId) -> Result<bool> {
        self.repo.is_ancestor(commit, &self.lineage).await
    }

    /// The next commit, which has the files of `content` and takes `theirs` in. No branch moves.
    pub(crate) async fn merged(
        &self,
        theirs: &ObjectId,
        content: &ObjectId,
        message: &str,
        squash: bool,
    ) -> Result<Self> {
        let tip = if squash {
            self.repo.commit(content, &[&self.tip], &format!("{message}\n{SQUASHED}: {theirs}")).await?
        } else {
            self.repo.commit(content, &[&self.tip, theirs], message).await?
        };
        let lineage = if squash || self.lineage != self.tip {
            self.repo.commit(content, &[&tip, &self.lineage, theirs], "What has been squashed").await?
        } else {
            tip.clone()
        };
        Ok(Self { tip, lineage, ..self.clone() })
    }
}
