//! The fake keeps the contract of a real provider, on a paused clock.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use sandfan_core::{
    AnyWorkspace, Cancel, Capability, ChangeKind, Chunk, Command, DiffOptions, Error, ErrorKind, Job, JobEnd, JobEvent,
    Offsets, Provider, Result, Source, Spec, Workspace,
};
use sandfan_testing::{FakeProvider, Fault, Operation, Reply};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};

const MINUTE: Duration = Duration::from_secs(60);

fn spec() -> Spec {
    Spec::new(Source::head(".")).id("ws-one".parse().unwrap())
}

/// A workspace in which every command does `reply`.
async fn scripted(reply: Reply) -> (FakeProvider, AnyWorkspace) {
    let provider = FakeProvider::new().with_file("README", "one\ntwo\n").with_file("old", "x\n");
    provider.on_command(move |_, _| reply.clone());
    let workspace = provider.create(&spec()).await.unwrap();
    (provider, workspace)
}

async fn start(workspace: &AnyWorkspace, command: Command) -> Result<Job> {
    workspace.jobs().start(&"job".parse().unwrap(), &command).await
}

fn agent() -> Command {
    Command::new("agent")
}

fn code(end: JobEnd) -> i32 {
    let JobEnd::Exited(status) = end else { panic!("it ended as {end:?}") };
    status.code()
}

fn kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

fn no_answer() -> Error {
    Error::new(ErrorKind::Transport, "no answer")
}

#[tokio::test(start_paused = true)]
async fn a_command_does_its_steps_in_order() {
    let reply = Reply::new().stdout("a").sleep(MINUTE).stdout("b").stderr("c").write("../made", "d").exit(3);
    let (_, workspace) = scripted(reply).await;
    let began = Instant::now();
    let output = workspace.exec(&agent().cwd("src")).await.unwrap();
    assert_eq!((&*output.stdout_text(), &*output.stderr_text(), output.status.code()), ("ab", "c", 3));
    assert_eq!(began.elapsed(), MINUTE);
    assert_eq!(workspace.files().read("/work/made").await.unwrap(), "d");
    assert_eq!(kind(workspace.files().read("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(workspace.files().download("README".as_ref(), 2).await), ErrorKind::TooLarge);
}

#[tokio::test(start_paused = true)]
async fn a_reply_can_depend_on_the_workspace() {
    let (provider, workspace) = scripted(Reply::new()).await;
    provider.on_command(|workspace, command| Reply::new().stdout(workspace.file(&command.get_argv()[1]).unwrap()));
    workspace.files().write("note", "hello").await.unwrap();
    assert_eq!(workspace.exec(&Command::new("cat").arg("note")).await.unwrap().stdout, "hello");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_command_dies_and_a_dropped_job_goes_on() {
    let (provider, workspace) = scripted(Reply::new().sleep(2 * MINUTE).write("done", "")).await;
    timeout(MINUTE, workspace.exec(&agent())).await.unwrap_err();
    sleep(5 * MINUTE).await;
    assert_eq!(provider.workspaces()[0].file("done"), None);

    timeout(MINUTE, start(&workspace, agent()).await.unwrap().wait()).await.unwrap_err();
    sleep(5 * MINUTE).await;
    assert!(provider.workspaces()[0].file("done").is_some());
    assert_eq!(Vec::from_iter(provider.executions().iter().map(|each| code(each.end.unwrap()))), [137, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_job_starts_once_in_each_workspace_and_a_refusal_leaves_its_id_free() {
    let (provider, workspace) = scripted(Reply::refuse(Error::new(ErrorKind::ProgramNotFound, "no agent"))).await;
    assert_eq!(kind(start(&workspace, agent()).await), ErrorKind::ProgramNotFound);
    assert_eq!(kind(workspace.jobs().attach(&"job".parse().unwrap()).wait().await), ErrorKind::NotFound);

    provider.on_command(|_, _| Reply::new());
    let other = provider.create(&Spec::new(Source::Empty)).await.unwrap();
    for workspace in [&workspace, &workspace, &other] {
        start(workspace, agent()).await.unwrap();
    }
    let places = Vec::from_iter(provider.executions().into_iter().map(|each| each.workspace));
    assert_eq!(places, [workspace.id().clone(), other.id().clone()]);
}

#[tokio::test(start_paused = true)]
async fn following_resumes_at_an_offset_and_a_lost_job_says_so() {
    let (_, workspace) = scripted(Reply::new().stdout("ab").stderr("x").sleep(MINUTE).stdout("cd").lost()).await;
    let job = start(&workspace, agent()).await.unwrap();
    let events: Vec<_> = job.follow(Offsets { stdout: 3, stderr: 1 }).try_collect().await.unwrap();
    assert_eq!(events, [JobEvent::Output(Chunk::Stdout("d".into())), JobEvent::End(JobEnd::Lost)]);
    assert_eq!(kind(workspace.exec(&agent()).await), ErrorKind::Transport);
}

#[tokio::test(start_paused = true)]
async fn stopping_killing_and_timing_out_keep_only_the_earlier_steps() {
    let reply = Reply::new().write("early", "").sleep(2 * MINUTE).write("late", "");
    for (way, expected) in [("stop", (143, false)), ("kill", (137, false)), ("timeout", (143, true))] {
        let (provider, workspace) = scripted(reply.clone()).await;
        let job = start(&workspace, agent().timeout(MINUTE)).await.unwrap();
        let (end, ()) = tokio::join!(job.wait(), async {
            sleep(MINUTE / 2).await;
            match way {
                "stop" => job.stop(MINUTE).await.unwrap(),
                "kill" => workspace.jobs().kill_all().await.unwrap(),
                _ => {}
            }
        });
        let JobEnd::Exited(status) = end.unwrap() else { panic!("the job was lost") };
        assert_eq!((status.code(), status.timed_out()), expected);
        sleep(5 * MINUTE).await;
        let files = &provider.workspaces()[0];
        assert!(files.file("early").is_some() && files.file("late").is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn input_arrives_once_and_in_order() {
    let (provider, workspace) = scripted(Reply::new().read_stdin()).await;
    let job = start(&workspace, agent().piped_stdin()).await.unwrap();
    job.close_stdin(2).await.unwrap();
    job.send(1, "b").await.unwrap();
    timeout(MINUTE, job.wait()).await.unwrap_err();
    job.send(1, "again").await.unwrap();
    job.send(0, "a").await.unwrap();
    assert_eq!(code(job.wait().await.unwrap()), 0);

    let mut process = workspace.stream(&agent().piped_stdin()).await.unwrap();
    process.stdin().write_all(b"typed").await.unwrap();
    assert!(process.wait().await.unwrap().success());
    assert_eq!(Vec::from_iter(provider.executions().iter().map(|each| each.stdin())), [&b"ab"[..], b"typed"]);
}

#[tokio::test(start_paused = true)]
async fn jobs_write_in_the_order_of_time_though_nobody_looks() {
    let (provider, workspace) = scripted(Reply::new().sleep(2 * MINUTE).write("file", "later")).await;
    start(&workspace, agent()).await.unwrap();
    provider.on_command(|_, _| Reply::new().sleep(MINUTE).write("file", "sooner"));
    workspace.jobs().start(&"second".parse().unwrap(), &agent()).await.unwrap();
    sleep(5 * MINUTE).await;
    assert_eq!(workspace.files().read("file").await.unwrap(), "later");
}

#[tokio::test(start_paused = true)]
async fn a_fault_comes_before_or_after_the_effect() {
    for (fault, workspaces) in [
        (Fault::FailBefore(no_answer()), 0),
        (Fault::FailAfter(no_answer()), 1),
        (Fault::DelayBefore(2 * MINUTE), 0),
        (Fault::DelayAfter(2 * MINUTE), 1),
    ] {
        let provider = FakeProvider::new();
        provider.inject(Operation::Create, fault);
        assert!(!matches!(timeout(MINUTE, provider.create(&spec())).await, Ok(Ok(_))));
        assert_eq!(provider.workspaces().len(), workspaces);
        provider.create(&spec()).await.unwrap();
        assert_eq!((provider.list().await.unwrap().len(), provider.calls().len()), (1, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_create_can_be_cancelled() {
    let (provider, cancel) = (FakeProvider::new(), Cancel::new());
    provider.inject(Operation::Create, Fault::DelayBefore(MINUTE));
    let spec = spec().cancel_with(cancel.clone());
    let (created, ()) = tokio::join!(provider.create(&spec), async {
        sleep(MINUTE / 2).await;
        cancel.cancel();
    });
    assert_eq!((kind(created), provider.workspaces().len()), (ErrorKind::Cancelled, 0));
}

#[tokio::test(start_paused = true)]
async fn a_workspace_that_vanishes_fails_its_followers_and_is_not_counted_as_removed() {
    let (provider, workspace) = scripted(Reply::new().hang()).await;
    let mut events = start(&workspace, agent()).await.unwrap().follow(Offsets::default());
    provider.on_call(|call| match call.operation {
        Operation::FetchDiff => vec![Fault::DelayBefore(MINUTE), Fault::Vanish],
        _ => vec![],
    });
    let (event, diff) = tokio::join!(events.try_next(), workspace.fetch_diff());
    assert_eq!((kind(event), kind(diff)), (ErrorKind::WorkspaceLost, ErrorKind::WorkspaceLost));
    assert!(events.next().await.is_none());
    assert_eq!(kind(provider.attach(workspace.id()).await), ErrorKind::NotFound);
    workspace.destroy().await.unwrap();
    assert_eq!(provider.removed(), []);
}

#[tokio::test(start_paused = true)]
async fn a_diff_lists_the_changes_and_can_be_started_from() {
    let edit = Reply::new().write("README", "one\n2\n3\n").write("new", "\0").remove("old").write("/scratch/x", "");
    let (provider, workspace) = scripted(edit).await;
    assert!(workspace.fetch_diff().await.unwrap().is_empty());
    workspace.exec(&agent()).await.unwrap();
    let diff = workspace.fetch_diff().await.unwrap();
    let changes =
        diff.files.iter().map(|file| (file.path.to_str().unwrap(), file.kind, file.insertions, file.deletions));
    let expected = [
        ("README", ChangeKind::Modified, Some(2), Some(1)),
        ("new", ChangeKind::Added, None, None),
        ("old", ChangeKind::Deleted, Some(0), Some(1)),
    ];
    assert_eq!(Vec::from_iter(changes), expected);
    let limited = workspace.fetch_diff_with(&DiffOptions::default().max_file_size(0)).await.unwrap();
    assert_eq!((limited.files.len(), limited.left_behind[0].rescue.to_str()), (2, Some("/work/new")));

    workspace.destroy().await.unwrap();
    let next = provider.create(&Spec::new(Source::commit(".", diff.commit.as_str()))).await.unwrap();
    assert_eq!(provider.workspace(next.id()).unwrap().tree(), provider.removed()[0].1);
    assert_eq!(next.fetch_diff().await.unwrap().tree, diff.tree);
}

#[tokio::test(start_paused = true)]
async fn by_products_stay_out_until_they_change_again() {
    let (_, workspace) = scripted(Reply::new().write("lock", "1").remove("old")).await;
    workspace.exec(&agent()).await.unwrap();
    workspace.set_aside(&DiffOptions::default(), None).await.unwrap();
    assert!(workspace.fetch_diff().await.unwrap().is_empty());
    workspace.files().write("lock", "2").await.unwrap();
    assert_eq!(workspace.fetch_diff().await.unwrap().files.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn capabilities_decide_what_is_offered() {
    let (provider, workspace) = scripted(Reply::new()).await;
    assert!(workspace.snapshot().is_none() && provider.snapshots().is_none());
    assert_eq!(kind(provider.create(&spec().cpus(2.0)).await), ErrorKind::Unsupported);

    let provider = provider.with_capabilities([Capability::Snapshot, Capability::Checkpoint]);
    workspace.files().write("/opt/tool", "1").await.unwrap();
    let snapshot = workspace.snapshot().unwrap().take().await.unwrap();
    let checkpoint = workspace.checkpoints().unwrap().create().await.unwrap();
    workspace.files().write("/opt/tool", "2").await.unwrap();
    workspace.checkpoints().unwrap().restore(&checkpoint).await.unwrap();
    let copy = provider.create(&Spec::new(Source::Empty).snapshot(&snapshot)).await.unwrap();
    for workspace in [workspace, copy] {
        assert_eq!(workspace.files().read("/opt/tool").await.unwrap(), "1");
    }
    assert_eq!(provider.snapshots().unwrap().list().await.unwrap(), [snapshot]);
}
