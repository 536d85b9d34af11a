//! `ws create`, `ws ls` and `ws destroy`.

use sandfan::runner::{Saved, SetUpSnapshot, WorkspaceRecord, Workspaces};
use sandfan::{
    ConfigBuilder, FoundWorkspace, Labels, ListedWorkspace, Progress, Provider, Spec, Workspace, WorkspaceInfo,
    WorkspaceStatus,
};
use serde_json::{Value, json};

use crate::args::Create;
use crate::display::Steps;
use crate::exit::{self, Exit, Failure};
use crate::hints::explain;
use crate::output::{Tone, complain, note, print, print_json, print_result, print_table, warn};
use crate::project;
use crate::signals::cancel_on_interrupt;

pub(super) async fn create(args: Create, json: bool) -> Exit {
    let project = project::open().await.map_err(Failure::usage)?;
    let repo = project.repo()?;
    let sources = project::on_provider(project.sources(), args.provider.as_deref());
    let config = sources.and_then(ConfigBuilder::build).map_err(Failure::usage)?;
    let provider = config.default_provider()?;
    let mut base = repo.resolve(args.base.base.as_deref().unwrap_or("HEAD")).await.map_err(Failure::usage)?;
    if args.base.dirty {
        base = repo.commit_checkout().await?;
        if let Some(text) = repo.uncaptured_changes().await? {
            warn(text);
        }
    }
    let workspaces = Workspaces::new(repo.clone());
    let mut record = workspaces.plan(config.default_provider_name(), &args.agent, args.name.as_deref(), base);
    record.pinned = true;

    let mut spec = args.port.into_iter().fold(workspaces.spec(&record), Spec::port);
    if let Some(gpu) = args.gpu {
        spec = spec.gpu(gpu);
    }
    if let Some(lifetime) = args.lifetime {
        spec = spec.lifetime(lifetime);
    }
    provider.validate(&spec)?;
    provider.check().await.map_err(Failure::usage)?;
    let steps = Steps::default();
    let shown = steps.clone();
    let spec = spec.cancel_with(cancel_on_interrupt()?).on_progress(move |news| match news {
        Progress::Warning(text) => warn(text),
        Progress::Queued(why) => note(Tone::Warning, "waiting for room in the account:", why),
        Progress::Step(text) => steps.begin("create:".into(), text),
        _ => {}
    });
    let workspace = match shown.show_during(workspaces.create(&provider, &record, &spec)).await {
        Ok(workspace) => workspace,
        Err(error) => return Err(workspaces.destroy(&provider, &record.id).await.err().unwrap_or(error).into()),
    };
    let labels = Labels::new(Some(args.agent), args.name);
    let info = WorkspaceInfo::new(record.id.clone(), labels, workspace.files().root().into(), WorkspaceStatus::Ready);
    print_result(json, &describe(&record.provider, &info, Some(&record)), record.id.as_str());
    Ok(exit::SUCCESS)
}

fn describe(provider: &str, info: &WorkspaceInfo, record: Option<&WorkspaceRecord>) -> Value {
    json!({
        "id": info.id,
        "provider": provider,
        "agent": info.labels.agent,
        "name": info.labels.name,
        "run": record.and_then(|record| record.run.as_ref()),
        "branch": record.map(WorkspaceRecord::branch_name),
        "path": info.path.to_string_lossy(),
        "status": info.status,
        "foreign": record.is_none(),
    })
}

pub(super) async fn list(only: Option<&str>, json: bool) -> Exit {
    let project = project::open().await.map_err(Failure::usage)?;
    let listing = project.workspaces(only).await.map_err(Failure::usage)?;
    listing.errors.iter().map(explain).for_each(complain);
    let workspaces = listing.workspaces.into_values();
    let snapshots = Vec::from_iter(listing.snapshots.into_values());
    if json {
        let workspaces = Vec::from_iter(workspaces.map(|it| describe(&it.provider, &it.info, it.record.as_ref())));
        print_json(&json!({ "workspaces": workspaces, "snapshots": snapshots }));
    } else {
        print_table(["ID", "PROVIDER", "AGENT", "NAME", "STATUS", "PATH"], workspaces.map(workspace_row));
        if !snapshots.is_empty() {
            print("");
            print_table(["SNAPSHOT", "PROVIDER", "LAST USED"], snapshots.into_iter().map(snapshot_row));
        }
    }
    exit::success_if(listing.errors.is_empty())
}

fn workspace_row(ListedWorkspace { provider, info, record, .. }: ListedWorkspace) -> [String; 6] {
    let [agent, name] = [info.labels.agent, info.labels.name].map(|label| label.unwrap_or("-".into()));
    let status = format!("{}{}", info.status, if record.is_none() { " (foreign)" } else { "" });
    [info.id.to_string(), provider, agent, name, status, info.path.display().to_string()]
}

fn snapshot_row(snapshot: SetUpSnapshot) -> [String; 3] {
    let used = snapshot.used_at.and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok());
    [snapshot.name, snapshot.provider, used.map_or("-".into(), |time| time.strftime("%F %R UTC").to_string())]
}

pub(super) async fn destroy(found: FoundWorkspace, discard: bool, json: bool) -> Exit {
    let destroyed = if discard { found.discard().await.map(|()| Saved::default()) } else { found.destroy().await };
    let Saved { branch, commit, artifacts, notices, .. } = destroyed?;
    notices.iter().for_each(|notice| note(Tone::Warning, "note:", notice));
    if json {
        print_json(&json!({ "id": found.id, "branch": branch, "commit": commit, "artifacts": artifacts }));
    } else if let Some(branch) = branch {
        print(branch);
    } else {
        note(Tone::Plain, "destroyed:", if discard { "nothing was saved" } else { "there was nothing to save" });
    }
    Ok(exit::SUCCESS)
}
