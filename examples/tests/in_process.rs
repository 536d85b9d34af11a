//! An agent that is a function gets what any other does.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use sandfan::runner::{Assignment, LogStream, Phase, Plan, Runner, Runs, Task, TaskStatus};
use sandfan::{AnyWorkspace, Command, Config, Error, ErrorKind, Repo, Result, Workspace};
use sandfan_testkit::{Project, wait_until};

async fn runner(project: &Project) -> Runner {
    Config::builder(project.root()).build().unwrap().runner(Repo::discover(project.root()).await.unwrap())
}

/// Leaves a file and a process, and then ends as its prompt says.
async fn scripted(workspace: AnyWorkspace, assignment: Assignment) -> Result<String> {
    let line =
        r#"echo "$API_TOKEN"; touch "$SANDFAN_TASK"; sleep 600 >/dev/null 2>&1 & echo $! >"$PIDS/$SANDFAN_TASK""#;
    let said = workspace.exec(&assignment.equip(Command::shell(line))).await?.stdout_text().trim().to_owned();
    assignment.log(&said).await;
    match assignment.prompt() {
        "fail" => Err(Error::new(ErrorKind::Transport, "the model is down")),
        "panic" => panic!("on purpose"),
        "hang" => std::future::pending().await,
        _ => Ok(said),
    }
}

fn task(project: &Project, id: &str, prompt: &str) -> Task {
    Task::prompt(id, "mine", prompt).env("PIDS", project.top().to_str().unwrap()).env("API_TOKEN", "secret-value")
}

#[tokio::test(flavor = "multi_thread")]
async fn its_work_is_saved_and_its_processes_end_however_it_ends() {
    let project = Project::new();
    let plan = Plan::from_iter([
        task(&project, "good", "work").verify(r#"test -e good && ! ps -o stat= -p "$(cat "$PIDS/good")" | grep -v Z"#),
        task(&project, "unverified", "work").verify("false"),
        task(&project, "failing", "fail").retries(1),
        task(&project, "panicking", "panic"),
        task(&project, "late", "hang").timeout(Duration::from_secs(10)),
        task(&project, "cancelled", "hang"),
    ]);
    let run = runner(&project).await.agent_fn("mine", scripted).start(plan).await.unwrap();
    let stored = run.stored().clone();
    tokio::task::block_in_place(|| wait_until("it is at work", || project.top().join("cancelled").exists()));
    assert!(stored.send("cancelled", "hello").await.unwrap_err().message().contains("takes no messages"));
    stored.cancel(Some("cancelled")).await.unwrap();
    let tasks = run.wait().await.tasks;

    use TaskStatus::{Cancelled, Failed, Succeeded, TimedOut};
    assert_eq!(
        Vec::from_iter(tasks.iter().map(|task| task.status)),
        [Succeeded, Failed, Failed, Failed, TimedOut, Cancelled]
    );
    for task in &tasks {
        assert_eq!((project.changed(task.branch.as_ref().unwrap()), task.attempt), (vec![task.id.clone()], 1));
        assert_eq!(project.sh(&format!("ps -o stat= -p $(cat ../{}) | grep -v Z || :", task.id)), "");
    }
    let log = std::fs::read_to_string(stored.log(&tasks[0], Phase::Run, LogStream::Stdout)).unwrap();
    assert_eq!((log.as_str(), tasks[0].result.as_deref()), ("************\n", Some("************")));
    assert_eq!(project.sh("git worktree list | wc -l"), "1");
}

#[tokio::test]
async fn a_limit_that_it_cannot_be_held_to_is_refused() {
    let project = Project::new();
    let plan = Plan::from_iter([task(&project, "t", "work")]);
    let error = runner(&project).await.agent_fn("mine", scripted).max_cost(1.0).check(&plan).unwrap_err();
    assert_eq!((error.kind, error.key), (ErrorKind::Unsupported, "max_cost"));
}

#[test]
fn when_its_runtime_is_dropped_a_resume_saves_its_work_and_does_not_call_it_again() {
    let (project, calls) = (Project::new(), Arc::new(AtomicUsize::new(0)));
    let counted = async || {
        let calls = calls.clone();
        runner(&project).await.agent_fn("mine", move |workspace, assignment| {
            calls.fetch_add(1, Ordering::Relaxed);
            scripted(workspace, assignment)
        })
    };
    let first = tokio::runtime::Runtime::new().unwrap();
    drop(first.block_on(async {
        counted().await.start(Plan::from_iter([task(&project, "t", "hang").retries(1)])).await.unwrap()
    }));
    wait_until("it is at work", || project.top().join("t").exists());
    drop(first);

    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let stored = Runs::new(&Repo::discover(project.root()).await.unwrap()).find(None).unwrap();
        let refused = runner(&project).await.resume(&stored, stored.plan().unwrap()).await.unwrap_err();
        assert!(refused.message().contains("part of the program that started this run"), "{refused}");
        let mut plan = stored.plan().unwrap();
        plan.supply(|_, _| Some("secret-value".into()));
        let state = counted().await.resume(&stored, plan).await.unwrap().unwrap().wait().await;
        assert_eq!((state.tasks[0].error_kind, calls.load(Ordering::Relaxed)), (Some(ErrorKind::Lost), 1));
    });
    assert_eq!(project.changed("agent/mine/t"), ["t"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_has_returned_succeeds_when_a_failed_save_is_resumed() {
    let project = Project::new();
    let runner = || async { runner(&project).await.agent_fn("mine", scripted) };
    // Git can make no branch while this file is in the way.
    project.write(".git/refs/heads/agent/mine/t.lock", "");
    let run = runner().await.start(Plan::from_iter([task(&project, "t", "work").verify("test -e t")])).await.unwrap();
    let stored = run.stored().clone();
    assert_eq!(run.wait().await.tasks[0].status, TaskStatus::Failed);

    project.sh("rm .git/refs/heads/agent/mine/t.lock");
    let mut plan = stored.plan().unwrap();
    plan.supply(|_, _| Some("secret-value".into()));
    let task = &runner().await.resume(&stored, plan).await.unwrap().unwrap().wait().await.tasks[0];
    assert_eq!((task.status, task.result.as_deref()), (TaskStatus::Succeeded, Some("************")));
}
