//! `ws`: one workspace by hand.

mod exec;
mod find;
mod list;
mod reach;
mod shell;

use std::sync::Mutex;

use sandfan::runner::{Runs, Saved, Workspaces};
use sandfan::{Error, ErrorKind, Progress, Provider, Spec, Workspace};
use serde_json::json;

use self::find::Found;
use crate::args::{Create, Target, Ws};
use crate::display::Throttle;
use crate::exit::{self, Exit, Failure};
use crate::output::{Tone, note, print, print_json};
use crate::project;
use crate::signals::cancel_on_interrupt;

pub(super) async fn dispatch(command: Ws, json: bool) -> Exit {
    let as_exec = |failure| Failure { code: exit::EXEC_FAILED, ..failure };
    match command {
        Ws::Create(args) => create(args, json).await,
        Ws::Exec(args) => exec::exec(args, json).await.map_err(as_exec),
        Ws::Shell(args) => shell::shell(args).await.map_err(as_exec),
        Ws::Cp(args) => reach::cp(args).await,
        Ws::Url { target, port } => reach::url(target, port, json).await,
        Ws::Diff(target) => diff(target, json).await,
        Ws::Ls { provider } => list::list(provider, json).await,
        Ws::Destroy { target, discard } => destroy(target, discard, json).await,
    }
}

async fn create(args: Create, json: bool) -> Exit {
    let repo = project::repo().await?;
    let config = project::config(Some(&repo), args.provider)?;
    let (provider, workspaces) = (config.default_provider()?, Workspaces::new(repo.clone()));
    let mut base = repo.resolve(args.base.base.as_deref().unwrap_or("HEAD")).await.map_err(Failure::usage)?;
    if args.base.dirty {
        base = repo.commit_checkout().await?;
    }
    let mut record = workspaces.plan(config.default_provider_name(), &args.agent, args.name.as_deref(), base);
    record.pinned = args.base.dirty;

    let mut spec = args.port.into_iter().fold(workspaces.spec(&record), Spec::port);
    spec = args.lifetime.into_iter().fold(args.gpu.into_iter().fold(spec, Spec::gpu), Spec::lifetime);
    provider.validate(&spec)?;
    provider.check().await.map_err(Failure::usage)?;
    let throttle = Mutex::new(Throttle::new());
    let spec = spec.cancel_with(cancel_on_interrupt()?).on_progress(move |news| match news {
        Progress::Warning(text) => note(Tone::Warning, "warning:", text),
        Progress::Step(text) if throttle.lock().is_ok_and(|mut throttle| throttle.is_due()) => {
            note(Tone::Plain, "create:", text)
        }
        _ => {}
    });
    match workspaces.create(&provider, &record, &spec).await {
        Ok(workspace) if json => print_json(&list::Row::ready(&record, workspace.files().root())),
        Ok(workspace) => print(workspace.id().as_str()),
        Err(error) => return Err(workspaces.destroy(&provider, &record.id).await.err().unwrap_or(error).into()),
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn diff(target: Target, json: bool) -> Exit {
    let diff = Found::look_up(target).await?.attach().await?.fetch_diff().await?;
    for left in &diff.left_behind {
        note(
            Tone::Warning,
            "warning:",
            format!("the work in {} is not in this patch; `ws destroy` saves it", left.path.display()),
        );
    }
    let about = json!({ "base": diff.base, "commit": diff.commit, "tree": diff.tree });
    super::look::print_changes(about, &diff.files, &diff.patch, json).await?;
    Ok(exit::SUCCESS)
}

async fn destroy(target: Target, discard: bool, json: bool) -> Exit {
    let found = Found::look_up(target).await?;
    if let Some((repo, run)) = found.repo.as_ref().zip(found.record.as_ref().and_then(|record| record.run.as_deref())) {
        let is_at_work = |state: sandfan::runner::RunState| {
            state.tasks.iter().any(|task| task.workspace.as_ref() == Some(&found.id) && !task.status.has_ended())
        };
        if Runs::new(repo).find(Some(run)).is_ok_and(|run| run.is_live() && run.state().is_ok_and(is_at_work)) {
            return Err(Error::invalid(format!(
                "a task of the run {run} is at work in {}: stop that run first",
                found.id
            ))
            .into());
        }
    }
    let saved = if discard { Saved::default() } else { save(&found).await? };
    match &found.repo {
        Some(repo) => Workspaces::new(repo.clone()).destroy(&found.provider, &found.id).await?,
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

async fn save(found: &Found) -> Result<Saved, Failure> {
    let saving = async {
        let workspace = match found.provider.attach(&found.id).await {
            // It is gone, or its create was cut short, so it holds no work.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Saved::default()),
            attached => attached?,
        };
        let workspaces =
            Workspaces::new(found.repo.clone().ok_or_else(|| Error::other("there is no repository here to save in"))?);
        workspace.jobs().kill_all().await?;
        let mut record = match found.record.clone() {
            Some(record) => record,
            None => workspaces.adopt(&found.provider_name, &workspace).await?,
        };
        workspaces.save(&workspace, &mut record).await
    };
    saving.await.map_err(|error| {
        let way_out = format!("`sandfan ws destroy --discard {}` removes it with its work", found.id);
        Error::other(format!("the work could not be saved, so the workspace is kept: {error:#}; {way_out}")).into()
    })
}
