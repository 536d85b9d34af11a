use sandfan::runner::{RunState, Runs, Saved, Workspaces};
use sandfan::{Error, ErrorKind, Provider, Result};
use serde_json::json;

use super::find::Found;
use crate::args::Target;
use crate::exit::{self, Exit};
use crate::output::{Tone, note, print, print_json};

pub(super) async fn destroy(target: Target, discard: bool, force: bool, json: bool) -> Exit {
    let found = Found::look_up(target).await?;
    let workspaces = found.repo.clone().map(Workspaces::new);
    if !force && !workspaces.as_ref().is_some_and(|workspaces| workspaces.owns(&found.id)) {
        let why = "was not made for this repository, and may be in use: destroy it from its own, or add --force";
        return Err(Error::invalid(format!("{} {why}", found.id)).into());
    }
    refuse_if_at_work(&found)?;
    let saved = if discard { Ok(Saved::default()) } else { save(&found, workspaces.as_ref()).await };
    let saved = saved.map_err(|error| {
        let way_out = format!("`sandfan ws destroy --discard {}` gives the work up", found.id);
        Error::other(format!("the work could not be saved, so nothing was removed: {error:#}; {way_out}"))
    })?;
    match workspaces {
        Some(workspaces) => workspaces.destroy(&found.provider, &found.id).await?,
        None => found.provider.remove(&found.id).await?,
    }

    saved.notices.iter().for_each(|notice| note(Tone::Warning, "note:", notice));
    match &saved.branch {
        _ if json => print_json(
            &json!({ "id": found.id, "branch": saved.branch, "commit": saved.commit, "artifacts": saved.artifacts }),
        ),
        Some(branch) => print(branch),
        None => {
            note(Tone::Plain, "destroyed:", if discard { "nothing was saved" } else { "there was nothing to save" })
        }
    }
    Ok(exit::SUCCESS)
}

fn refuse_if_at_work(found: &Found) -> Result<()> {
    let Some((repo, run)) = found.repo.as_ref().zip(found.record.as_ref().and_then(|record| record.run.as_deref()))
    else {
        return Ok(());
    };
    let is_at_work = |state: RunState| {
        state.tasks.iter().any(|task| task.workspace.as_ref() == Some(&found.id) && !task.status.has_ended())
    };
    match Runs::new(repo).find(Some(run)).is_ok_and(|run| run.is_live() && run.state().is_ok_and(is_at_work)) {
        true => Err(Error::invalid(format!("a task of the run {run} is at work in {}: stop that run first", found.id))),
        false => Ok(()),
    }
}

async fn save(found: &Found, workspaces: Option<&Workspaces>) -> Result<Saved> {
    let workspaces = workspaces.ok_or_else(|| Error::other("there is no repository here to save in"))?;
    let mut record = match found.record.clone() {
        Some(record) => record,
        None => match found.attach().await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // It has no base that we know, but what is said of it does not depend on one.
                let base = found.repo.as_ref().ok_or(error)?.resolve("HEAD").await?;
                let mut record = workspaces.plan(&found.provider_name, "shell", None, base);
                record.id = found.id.clone();
                record
            }
            attached => workspaces.adopt(&found.provider_name, &attached?).await?,
        },
    };
    let name = &found.provider_name;
    let absent = || {
        Error::other(format!("`{name}` does not have it: did it expire, or has its daemon, host or account changed?"))
    };
    workspaces.rescue(&found.provider, &mut record).await?.ok_or_else(absent)
}
