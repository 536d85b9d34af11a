//! A program does through `Project` what the commands do.
#![allow(clippy::unwrap_used)]

use sandfan::runner::{Merge, MergeStatus, Plan, Run, StoredRun, Task, TaskStatus};
use sandfan::{ErrorKind, Hint, Project, ResumeOptions, Workspace};
use sandfan_testkit::{Project as Checkout, wait_until};

/// An agent that runs the last line of its prompt that starts with `$`.
const CONFIG: &str = r#"[agents.mine]
    command = ['sh', '-c', 'eval "$(sed -n "s/^[$] //p" "$0" | tail -n 1)"', '{prompt_file}']"#;

async fn open(checkout: &Checkout) -> Project {
    Project::discover(checkout.root()).await.unwrap().with_sources(|sources| sources.trusted_text("ours", CONFIG))
}

async fn finish(run: Run) -> StoredRun {
    let stored = run.stored().clone();
    run.wait().await;
    stored
}

/// A task that writes a file, says so beside the repository, and then waits.
fn busy(checkout: &Checkout) -> Plan {
    let line = r#"touch work "$TOP/busy"; while [ -d "$TOP" ]; do sleep 0.1; done"#;
    Plan::from_iter([Task::shell("busy", line).env("TOP", checkout.top().to_str().unwrap())])
}

fn wait_until_busy(checkout: &Checkout) {
    tokio::task::block_in_place(|| wait_until("it is at work", || checkout.top().join("busy").exists()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_is_followed_up_resumed_and_merged() {
    let checkout = Checkout::new();
    let project = open(&checkout).await;
    let flaky = format!("test -e {}/fixed && touch flaky", checkout.top().display());
    let plan = Plan::from_iter([Task::prompt("api", "mine", "$ touch one"), Task::shell("flaky", flaky)]);
    let run = finish(project.run(plan).await.unwrap()).await;
    assert_eq!(project.runs().unwrap().find(None).unwrap().id(), run.id());

    finish(project.send(&run, "api", "$ touch two").await.unwrap().unwrap()).await;
    assert_eq!(project.diff(&run, "api").await.unwrap().files.len(), 2);

    checkout.write("../fixed", "");
    let mut options = ResumeOptions::default();
    options.failed = true;
    assert!(project.resume(&run, options).await.unwrap().unwrap().wait().await.succeeded());

    let report = project.merge(&run, &Merge::default()).await.unwrap();
    assert!(report.tasks.iter().all(|task| task.status == MergeStatus::Merged));
    assert_eq!(checkout.changed(&report.into), ["flaky", "one", "two"]);
    assert!(project.gc().unwrap().run().await.unwrap().workspaces.is_empty());
}

#[test]
fn a_dead_run_is_cancelled_with_its_work_saved() {
    let checkout = Checkout::new();
    // Dropping the runtime is as if the process had died.
    let run = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let run = open(&checkout).await.run(busy(&checkout)).await.unwrap();
        wait_until_busy(&checkout);
        run.stored().clone()
    });
    wait_until("the run has no runner", || !run.is_live());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let project = open(&checkout).await;
        let cancelled = project.cancel(&run, None).await.unwrap();
        assert!(cancelled.is_complete && !cancelled.had_ended && cancelled.cleanup.succeeded());
        assert_eq!(checkout.changed("agent/shell/busy"), ["work"]);
        assert!(project.cancel(&run, None).await.unwrap().had_ended);
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_workspace_is_destroyed_only_once_it_is_idle_and_saved() {
    let checkout = Checkout::new();
    let project = open(&checkout).await.with_runner(|runner| runner.keep(true));
    let run = project.run(busy(&checkout)).await.unwrap();
    wait_until_busy(&checkout);
    let found = project.workspace("busy", None).await.unwrap();
    assert!(project.workspaces(None).await.unwrap().workspaces.contains_key(&found.id));
    assert!(found.discard().await.unwrap_err().message().contains("is at work"));

    let cancelled = project.cancel(run.stored(), None).await.unwrap();
    assert_eq!(cancelled.state.tasks[0].status, TaskStatus::Cancelled);
    run.wait().await;
    let found = project.workspace("busy", None).await.unwrap();
    found.attach().await.unwrap().files().write("by-hand", "x").await.unwrap();
    assert_eq!(checkout.changed(&found.destroy().await.unwrap().branch.unwrap()), ["by-hand", "work"]);

    assert_eq!(project.workspace("busy", None).await.unwrap_err().hint(), Some(&Hint::KeepWorkspaces));
    assert_eq!(project.workspace("other", None).await.unwrap_err().kind(), ErrorKind::NotFound);
}
