//! The commit that a run starts from, and the one that it is judged against.

use sandfan_core::{Error, Hint, ObjectId, Result};

use crate::settings::Settings;
use crate::spec::TaskSpec;

/// Something that the user should know, and what to do about it.
type Notice = (String, Option<Hint>);

impl Settings {
    /// The base, and a notice of the changes that the user may expect in it.
    pub async fn resolve_base(&self) -> Result<(ObjectId, Option<Notice>)> {
        let repo = &self.repo;
        match self.base.as_deref() {
            Some("HEAD") => {
                let (head, is_dirty) = tokio::join!(repo.resolve("HEAD"), repo.is_dirty());
                let text = "the checkout has uncommitted changes, which tasks do not see";
                Ok((head?, is_dirty.unwrap_or(false).then(|| (text.into(), Some(Hint::IncludeUncommitted)))))
            }
            Some(rev) => Ok((repo.resolve(rev).await?, None)),
            None => {
                repo.resolve("HEAD").await?;
                Ok((repo.commit_checkout().await?, repo.uncaptured_changes().await?.map(|text| (text, None))))
            }
        }
    }

    /// The commit that `against` names. It fails if no task would have anything to review.
    pub async fn resolve_against(&self, tasks: &[TaskSpec], base: &ObjectId) -> Result<Option<ObjectId>> {
        let Some(rev) = &self.against else { return Ok(None) };
        let against = self.repo.resolve(rev).await?;
        if tasks.iter().all(|task| task.after.is_empty()) && self.repo.is_ancestor(base, &against).await? {
            return Err(Error::invalid(format!("the base adds nothing to {rev} to review")).with_hint(Hint::ChooseBase));
        }
        Ok(Some(against))
    }
}
