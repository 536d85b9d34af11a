//! What holds on every cloud. `every_cloud!` makes these tests for one vendor.

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryStreamExt;
use sandfan::{
    AnyWorkspace, Cancel, Chunk, Command, ErrorKind, JobEnd, JobEvent, Offsets, Progress, Provider, TerminalSize,
    Workspace, WorkspaceId,
};
use sandfan_emulators::{Fault, Options, Vendor};
use sandfan_testkit::{Backend, Ran, check_kills, check_shared_set_up, wait_until};
use serde_json::json;

use crate::{Rig, fails, rig, sh};

/// What the tests must know about a vendor. Routes are as [`Emulator::inject`] takes them.
pub(crate) struct Facts {
    pub(crate) vendor: Vendor,
    pub(crate) key_variable: &'static str,
    pub(crate) create: &'static str,
    pub(crate) delete: &'static str,
    /// The request whose reply is a command's output.
    pub(crate) output: &'static str,
    /// The most requests that a run of one short task takes, with its checks of the account.
    pub(crate) requests: usize,
}

macro_rules! every_cloud {
    ($facts:expr) => {
        every_cloud!($facts;
            ten_tasks_survive_one_fault_in_ten,
            #[ignore = "long: scripts/test-long runs it"]
            fifty_tasks_survive_one_fault_in_ten,
            a_task_takes_few_requests,
            a_missing_or_wrong_key_is_named_before_any_task_starts,
            a_repository_cannot_choose_where_the_key_goes,
            a_full_account_makes_tasks_queue,
            a_create_that_waits_for_room_can_be_cancelled,
            a_create_whose_reply_is_lost_is_not_doubled,
            a_dropped_create_can_be_removed,
            a_delete_that_never_works_is_reported,
            a_sandbox_that_vanishes_fails_its_task_as_lost,
            a_stream_with_no_exit_status_is_never_a_success,
            a_job_resumes_by_offset_whatever_befalls_its_stream,
            a_listing_has_every_page_and_tells_owners_apart,
            a_workspace_by_hand_is_reached_from_other_processes,
            a_workspace_that_does_not_open_is_not_destroyed_unasked,
            survives_kills,
            #[ignore = "long: scripts/test-long runs it"]
            survives_many_kills,
            set_up_is_shared_where_there_are_snapshots,
            gc_removes_exactly_the_dead_runners_sandboxes,
            a_whole_task_runs_over_tls,
            no_secret_reaches_the_services_log,
            a_bug_report_has_the_shape_of_a_failure_and_nothing_of_the_account,
        );
    };
    ($facts:expr; $($(#[$attribute:meta])* $name:ident,)*) => {$(
        $(#[$attribute])*
        #[tokio::test(flavor = "multi_thread")]
        async fn $name() {
            $crate::every::$name($facts).await;
        }
    )*};
}

fn tasks(count: usize, run: &str) -> String {
    (0..count).map(|number| format!("[[task]]\nid = 't{number}'\nrun = '''{run}'''\n")).collect()
}

/// The best of a few runs counts, since a busy machine makes a client ask again whether its sandbox is ready.
pub(crate) async fn a_task_takes_few_requests(facts: Facts) {
    let mut counts = Vec::new();
    while counts.len() < 5 {
        let rig = rig!(facts.vendor, Options::lift_limits);
        let ran = Ran::from(&mut rig.plan("", &tasks(1, "echo edit >>README"), &[])).exits(0);
        assert_eq!(ran.tasks("files"), json!([1]));
        let count = rig.cloud.traffic().requests as usize;
        println!("a run of one task takes {count} requests on {:?}", facts.vendor);
        if (1..=facts.requests).contains(&count) {
            return;
        }
        counts.push(count);
    }
    panic!("runs of one task took {counts:?} requests, and the limit is {}", facts.requests);
}

pub(crate) async fn ten_tasks_survive_one_fault_in_ten(facts: Facts) {
    let (faults, requests) = survive_one_fault_in_ten(facts, 10);
    assert!(faults > 0, "none of {requests} requests met a fault");
}

pub(crate) async fn fifty_tasks_survive_one_fault_in_ten(facts: Facts) {
    let (faults, requests) = survive_one_fault_in_ten(facts, 50);
    assert!(faults * 100 / requests >= 7, "{faults} of {requests} requests met a fault");
}

/// Returns how many faults and how many requests there were.
fn survive_one_fault_in_ten(facts: Facts, count: usize) -> (u64, u64) {
    let rig = rig!(facts.vendor, |options| {
        options.lift_limits();
        (options.fault_rate, options.seed) = (0.1, 7);
    });
    let run =
        r#"echo ran >>ran; for part in 1 2 3; do seq 20000; printf '\377\000%s' "$SANDFAN_TASK"; sleep 0.2; done"#;
    let ran = Ran::from(&mut rig.plan("creates_per_second = 50", &tasks(count, run), &["-j", "25"])).exits(0);
    assert_eq!(ran.tasks("status"), json!(vec!["succeeded"; count]));
    let numbers: String = (1..=20000).map(|number| format!("{number}\n")).collect();
    for task in (0..count).map(|number| format!("t{number}")) {
        let expected = [numbers.as_bytes(), b"\xff\0", task.as_bytes()].concat().repeat(3);
        assert!(rig.run(&["logs", &task, "--raw"]).0.stdout == expected, "the log of {task} differs");
        assert_eq!(rig.project.sh(&format!("git show agent/shell/{task}:ran")), "ran");
    }
    let traffic = rig.cloud.traffic();
    println!("{traffic:?}");
    assert_eq!(traffic.created, count as u64);
    rig.assert_empty();
    (traffic.faults, traffic.requests)
}

pub(crate) async fn a_missing_or_wrong_key_is_named_before_any_task_starts(facts: Facts) {
    let rig = rig!(facts.vendor);
    for key in [None, Some(" "), Some("wrong-key-1234"), Some("two\nlines-1234")] {
        let mut command = rig.plan("", &tasks(1, "true"), &[]);
        command.env_remove(facts.key_variable).envs(key.map(|key| (facts.key_variable, key))).env("RUST_LOG", "trace");
        let ran = Ran::from(&mut command).exits(2).says([facts.key_variable]);
        assert!(!ran.stderr().contains("-1234"), "{}", ran.stderr());
    }
    assert_eq!((rig.cloud.traffic().created, rig.project.root().join(".git/sandfan/runs").exists()), (0, false));
}

pub(crate) async fn a_repository_cannot_choose_where_the_key_goes(facts: Facts) {
    let rig = rig!(facts.vendor);
    for line in sandfan_testkit::cloud_table(&rig.cloud).lines().filter(|line| line.contains('"')) {
        Ran::from(&mut rig.plan(line, &tasks(1, "true"), &[])).exits(2).says(["only in your own"]);
    }
    Ran::from(&mut rig.plan("allow = ['https://a.invalid/']", &tasks(1, "true"), &[])).exits(2).says(["not a domain"]);
    assert_eq!(rig.cloud.traffic().requests, 0);
}

pub(crate) async fn a_full_account_makes_tasks_queue(facts: Facts) {
    let rig = rig!(facts.vendor, |options| {
        // At a plan's pace of creates, these quick tasks would never fill the account.
        options.lift_limits();
        (options.max_sandboxes, options.delete_time) = (2, Duration::from_secs(1));
    });
    let ran = Ran::from(&mut rig.plan("", &tasks(6, "echo done >done"), &[])).exits(0).says(["waiting for room"]);
    assert_eq!((ran.tasks("status"), rig.project.branches().len()), (json!(vec!["succeeded"; 6]), 6));
    rig.cloud.advance(Duration::from_secs(1));
    rig.assert_empty();
}

pub(crate) async fn a_create_that_waits_for_room_can_be_cancelled(facts: Facts) {
    let (rig, cancel) = (rig!(facts.vendor, |options| options.max_sandboxes = 0), Cancel::new());
    let spec = rig.spec().cancel_with(cancel.clone()).on_progress(move |news| {
        if matches!(news, Progress::Step(text) if text.starts_with("waiting for room")) {
            cancel.cancel();
        }
    });
    fails(rig.provider("").create(&spec).await, ErrorKind::Cancelled, &[]);
    rig.assert_empty();
}

pub(crate) async fn a_create_whose_reply_is_lost_is_not_doubled(facts: Facts) {
    // Each fault must meet a create that is accepted.
    let rig = rig!(facts.vendor, Options::lift_limits);
    let late = Fault::Late(Duration::from_millis(700));
    for (round, fault) in
        [Fault::LostReply, Fault::BadGateway, Fault::Cut(0), Fault::Unavailable, late].into_iter().enumerate()
    {
        rig.cloud.inject(facts.create, fault);
        let workspace = rig.workspace("").await;
        tokio::time::sleep(Duration::from_secs(u64::from(fault == late))).await;
        assert_eq!(sh(&workspace, "cat README").await, "hello");
        assert_eq!((rig.cloud.faults_pending(), rig.cloud.traffic().created), (0, round as u64 + 1), "{fault:?}");
        workspace.destroy().await.unwrap();
        rig.assert_empty();
    }
}

pub(crate) async fn a_dropped_create_can_be_removed(facts: Facts) {
    let rig = rig!(facts.vendor, |options| options.latency = Duration::from_millis(200));
    let (provider, spec) = (rig.provider(""), rig.spec());
    rig.cloud.inject(facts.create, Fault::None);
    let is_on_its_way = async {
        while rig.cloud.faults_pending() > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        _ = provider.create(&spec) => panic!("it ended too soon"),
        () = is_on_its_way => {}
    }
    provider.remove(spec.get_id()).await.unwrap();
    assert_eq!(rig.cloud.traffic().created, 1);
    rig.assert_empty();
}

pub(crate) async fn a_delete_that_never_works_is_reported(facts: Facts) {
    let rig = rig!(facts.vendor);
    (0..40).for_each(|_| rig.cloud.inject(facts.delete, Fault::Unavailable));
    let ran = Ran::from(&mut rig.plan("", &tasks(1, "echo kept >kept"), &[])).says(["could not be removed"]);
    let workspace = ran.tasks("workspace")[0].clone();
    assert!(ran.stderr().contains(workspace.as_str().unwrap()) && rig.project.branches() == ["agent/shell/t0"]);
    assert_eq!(rig.run(&["ws", "ls", "--json"]).exits(0).json()["workspaces"][0]["id"], workspace);
}

pub(crate) async fn a_sandbox_that_vanishes_fails_its_task_as_lost(facts: Facts) {
    let rig = rig!(facts.vendor);
    let mut command = rig.plan("", &tasks(1, "git commit -q --allow-empty -m first; echo committed; sleep 600"), &[]);
    let runner = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the task has committed", || rig.run(&["logs", "t0", "--raw"]).stdout() == "committed\n");
    rig.cloud.vanish(&rig.only_sandbox().id);
    let ran = Ran(runner.wait_with_output().unwrap()).exits(1);
    assert_eq!((ran.tasks("status"), ran.tasks("error_kind")), (json!(["failed"]), json!(["workspace_lost"])));
    assert!(!ran.stderr().contains("could not be removed"), "{}", ran.stderr());
}

pub(crate) async fn a_stream_with_no_exit_status_is_never_a_success(facts: Facts) {
    let rig = rig!(facts.vendor);
    let workspace = rig.workspace("").await;
    let command = Command::shell("echo ran >>ran; for n in 1 2 3 4 5 6; do echo $n; sleep 0.1; done; exit 3");
    for fault in (0..7).flat_map(|pieces| [Fault::Cut(pieces), Fault::Shortened(pieces)]) {
        sh(&workspace, ": >ran").await;
        rig.cloud.inject(facts.output, fault);
        match workspace.exec(&command).await {
            Ok(output) => assert_eq!((output.stdout_text().as_ref(), output.status.code()), ("1\n2\n3\n4\n5\n6\n", 3)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Transport, "{fault:?}: {error:#}"),
        }
        assert!(matches!(sh(&workspace, "cat ran").await.as_str(), "" | "ran"), "{fault:?}: it ran twice");
    }
    assert_eq!(rig.cloud.faults_pending(), 0);
}

pub(crate) async fn a_job_resumes_by_offset_whatever_befalls_its_stream(facts: Facts) {
    let rig = rig!(facts.vendor);
    let workspace = rig.workspace("").await;
    let counter =
        Command::shell("for n in $(seq 0 39); do seq $((n * 500 + 1)) $((n * 500 + 500)); sleep 0.1; done; exit 5");
    let job = workspace.jobs().start(&"counter".parse().unwrap(), &counter).await.unwrap();
    // The job ends during the stall.
    for fault in [Fault::Cut(6), Fault::Shortened(6), Fault::Stalled(6)] {
        rig.cloud.inject(facts.output, fault);
    }
    let (mut events, mut stdout, mut end) = (job.follow(Offsets::default()), Vec::new(), None);
    while let Some(event) = events.try_next().await.unwrap() {
        match event {
            JobEvent::Output(Chunk::Stdout(bytes)) => stdout.extend(bytes),
            JobEvent::End(JobEnd::Exited(status)) => end = Some(status.code()),
            other => panic!("{other:?}"),
        }
    }
    assert!(stdout == (1..=20000).map(|number| format!("{number}\n")).collect::<String>().as_bytes());
    assert_eq!((end, rig.cloud.faults_pending()), (Some(5), 0));
}

pub(crate) async fn a_listing_has_every_page_and_tells_owners_apart(facts: Facts) {
    let rig = rig!(facts.vendor, |options| options.page_size = 2);
    let provider = rig.provider("");
    let specs = ["dead", "live", "dead", "live", "dead"].map(|owner| rig.spec().id(WorkspaceId::generate(owner)));
    futures::future::try_join_all(specs.iter().map(|spec| provider.create(spec))).await.unwrap();
    // Past any lag of the listing.
    rig.cloud.advance(Duration::from_secs(5));
    let sweeper = rig.provider("");
    for info in sweeper.list().await.unwrap().iter().filter(|info| info.id.is_owned_by("dead")) {
        sweeper.remove(&info.id).await.unwrap();
    }
    assert_eq!(rig.cloud.sandboxes().len(), 2);
    for spec in [&specs[1], &specs[3]] {
        assert_eq!(sh(&sweeper.attach(spec.get_id()).await.unwrap(), "cat README").await, "hello");
    }
}

pub(crate) async fn a_workspace_by_hand_is_reached_from_other_processes(facts: Facts) {
    let rig = rig!(facts.vendor);
    rig.run(&["ws", "create", "--provider", &rig.kind, "--name", "try"]).exits(0);
    rig.run(&["ws", "exec", "try", "--", "sh", "-c", "echo more >>README; exit 4"]).exits(4);
    rig.project.write("../big", vec![7; 3_000_000]);
    rig.run(&["ws", "cp", "../big", "try:/tmp/big"]).exits(0);
    assert_eq!(rig.run(&["ws", "exec", "try", "--", "wc", "-c", "/tmp/big"]).stdout(), "3000000 /tmp/big\n");
    rig.run(&["ws", "destroy", "try"]).exits(0);
    assert_eq!(rig.project.changed("agent/shell/try"), ["README"]);
    rig.assert_empty();
    let stored = rig.project.sh("find .git/sandfan -type f -exec cat {} +");
    assert!(!stored.contains(&rig.cloud.environment()[facts.key_variable]));
}

pub(crate) async fn a_workspace_that_does_not_open_is_not_destroyed_unasked(facts: Facts) {
    let rig = rig!(facts.vendor);
    rig.run(&["ws", "create", "--provider", &rig.kind, "--name", "try"]).exits(0);
    rig.run(&["ws", "exec", "try", "--", "sh", "-c", "echo more >>README; rm ../state/ready"]).exits(0);
    rig.run(&["ws", "destroy", "try"]).exits(1).says(["nothing was removed", "--discard"]);
    rig.only_sandbox();
    rig.run(&["ws", "destroy", "--discard", "try"]).exits(0);
    rig.assert_empty();
}

pub(crate) async fn survives_kills(facts: Facts) {
    survive_kills(facts, sandfan_testkit::FEW_KILLS);
}

pub(crate) async fn survives_many_kills(facts: Facts) {
    survive_kills(facts, sandfan_testkit::MANY_KILLS);
}

fn survive_kills(facts: Facts, kills: usize) {
    let rig = rig!(facts.vendor, |options| {
        options.lift_limits();
        options.record = true;
    });
    rig.project
        .write("sandfan.toml", format!("defaults.provider = '{0}'\nproviders.{0}.creates_per_second = 50", rig.kind));
    let tally = format!("curl -s -o /dev/null {}/tally/$word", rig.cloud.url());
    let words =
        || rig.cloud.requests().iter().filter_map(|call| Some(call.path.strip_prefix("/tally/")?.into())).collect();
    let listed = || rig.run(&["ws", "ls", "--json"]).exits(0).json()["workspaces"].as_array().unwrap().len();
    let left = || rig.cloud.sandboxes().len() + listed();
    let backend = Backend { project: &rig.project, cli: &|args| rig.cli(args), tally: (&tally, &words), left: &left };
    check_kills(&backend, 4 + facts.vendor as u64, kills);
}

pub(crate) async fn gc_removes_exactly_the_dead_runners_sandboxes(facts: Facts) {
    // The fault must meet a create that is accepted, and not one that comes too soon for the plan.
    let rig = rig!(facts.vendor, Options::lift_limits);
    let busy =
        |id| format!("[[task]]\nid = '{id}'\nrun = 'touch work; echo busy; until [ -e go ]; do sleep 0.1; done'\n");
    let is_busy = |id| rig.run(&["logs", id, "--raw"]).stdout() == "busy\n";
    let live = Ran::from(&mut rig.plan("", &busy("live"), &["--detach"])).exits(0).json()["run"].clone();
    wait_until("the first runner is at work", || is_busy("live"));
    let own = rig.only_sandbox().id;

    let gate = "[[task]]\nid = 'gate'\nprovider = 'worktree'\nrun = 'until [ -e $TOP/go ] || [ ! -d $TOP ]; do sleep 0.05; done'\n";
    let mut command = rig.plan("", &[&busy("dead"), gate, &busy("late"), "after = 'gate'"].concat(), &[]);
    let mut runner = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the second is too", || is_busy("dead"));
    rig.cloud.inject(facts.create, Fault::Stalled(0));
    rig.project.write("../go", "");
    wait_until("a create has been accepted", || rig.cloud.traffic().created == 3);
    runner.kill().and_then(|()| runner.wait()).unwrap();

    let report = rig.run(&["gc", "--json"]).exits(0).json();
    let removed = report["workspaces"].as_array().unwrap().iter().filter(|left| left["provider"] == *rig.kind);
    assert_eq!(Vec::from_iter(removed.map(|left| &left["status"])), ["removed"; 2], "{report}");
    assert_eq!((rig.only_sandbox().id, rig.project.changed("agent/shell/dead")), (own, vec!["work".into()]));
    rig.run(&["ws", "exec", "live", "--", "touch", "go"]).exits(0);
    rig.run(&["wait", live.as_str().unwrap()]).exits(0);
    rig.assert_empty();
}

pub(crate) async fn a_whole_task_runs_over_tls(facts: Facts) {
    let rig = rig!(facts.vendor, |options| options.tls = true);
    let task = tasks(1, "seq 200000; echo made >made");
    Ran::from(rig.plan("", &task, &[]).env_remove("SSL_CERT_FILE")).exits(2).says(["certificate"]);
    assert_eq!(rig.cloud.traffic().requests, 0);

    Ran::from(&mut rig.plan("", &task, &[])).exits(0);
    assert_eq!(rig.project.changed("agent/shell/t0"), ["made"]);
    assert_eq!(rig.run(&["logs", "t0", "--raw"]).stdout().lines().count(), 200_000);
    rig.assert_empty();
}

pub(crate) async fn no_secret_reaches_the_services_log(facts: Facts) {
    const VARIABLE: &str = "sk-variable-Zq8w7Rk2LmN4pT6v";
    const FILE: &str = "sk-included-Hd3x9Bc5JsY1gF0u";
    const COMMAND: &str = "private-words-Ve2n6Qa8Wi4oK7rD";
    let rig = rig!(facts.vendor);
    rig.project.write(".git/info/exclude", ".env\n");
    rig.project.write(".env", format!("KEY={FILE}\n"));
    let line = format!(": {COMMAND}; echo ${{#SERVICE_TOKEN}} $(wc -c <.env) >sizes");
    let task = tasks(1, &line) + "pass_env = ['SERVICE_TOKEN']\nverify = 'test -n \"$SERVICE_TOKEN\"'";
    Ran::from(rig.plan("include = ['.env']", &task, &[]).env("SERVICE_TOKEN", VARIABLE)).exits(0);
    assert_eq!(rig.project.sh("git show agent/shell/t0:sizes"), "28 33");

    let workspace = rig.workspace("").await;
    if let Some(pty) = workspace.pty() {
        let command = Command::shell("test -n \"$OTHER_TOKEN\"").env("OTHER_TOKEN", VARIABLE);
        let process = pty.open(&command, TerminalSize { columns: 80, rows: 24 }).await.unwrap();
        assert!(process.wait().await.unwrap().success());
    }
    workspace.files().write("small", FILE).await.unwrap();
    workspace.destroy().await.unwrap();

    let log = rig.cloud.log();
    assert!(log.len() > 5, "{log:?}");
    for secret in [VARIABLE, FILE, COMMAND, &rig.cloud.environment()[facts.key_variable]] {
        for spelling in spellings(secret) {
            assert_eq!(log.iter().find(|line| line.contains(&spelling)), None, "{secret} is there as {spelling}");
        }
    }
}

pub(crate) async fn a_bug_report_has_the_shape_of_a_failure_and_nothing_of_the_account(facts: Facts) {
    let rig = rig!(facts.vendor);
    let suite =
        |file| rig.run(&["conformance", "--provider", &rig.kind, "--filter", "exec/exit_codes", "--report", file]);
    let read = || rig.project.sh("cat ../report.json");
    suite("../no/such.json").exits(2).says(["cannot write the report to ../no/such.json"]);
    assert_eq!(rig.cloud.traffic().requests, 0);

    let mut refused = rig.cli(&["conformance", "--provider", &rig.kind, "--report", "../report.json"]);
    Ran::from(refused.env(facts.key_variable, "wrong-key-1234")).exits(2);
    assert!(read().contains(r#""left_behind": null"#) && read().contains("host_git"), "{}", read());
    assert!(read().contains(r#""error": "auth""#) && !read().contains("1234\""), "{}", read());

    suite("../report.json").exits(0);
    let report: serde_json::Value = serde_json::from_str(&read()).unwrap();
    assert_eq!((&report["checks"][0]["status"], &report["passed"]), (&json!("passed"), &json!(true)));
    for program in ["sandfan", "host_git", "workspace_git", "workspace_kernel"] {
        assert!(report["versions"][program].as_str().unwrap().contains('.'), "{report:#}");
    }

    // The sandbox goes while the check uses it.
    let args =
        ["conformance", "--provider", &rig.kind, "--filter", "stop/a_timeout_first", "--report", "../report.json"];
    rig.cloud.inject(facts.output, Fault::None);
    let suite = rig.cli(&args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("it runs a command", || rig.cloud.faults_pending() == 0);
    let sandbox = rig.only_sandbox().id;
    rig.cloud.vanish(&sandbox);
    Ran(suite.wait_with_output().unwrap()).exits(1);
    let (text, key) = (read(), &rig.cloud.environment()[facts.key_variable]);
    let evidence = serde_json::from_str::<serde_json::Value>(&text).unwrap()["checks"][0]["evidence"].clone();
    let create = facts.create.trim_end_matches('$').rsplit('/').next().unwrap();
    assert!(evidence["cause"].is_object() && evidence["exchanges"].to_string().contains(create), "{text}");
    for private in [key, &sandbox, "127.0.0.1", "/tmp", "ws-", "sandfan-"] {
        assert!(!text.contains(private), "{private} is in {text}");
    }
}

/// A text as it is, and as it shows in base64 wherever it starts in what is encoded.
fn spellings(text: &str) -> Vec<String> {
    let in_base64 = |skipped: usize| {
        let rest = &text.as_bytes()[skipped..];
        BASE64_STANDARD.encode(&rest[..rest.len() / 3 * 3])
    };
    (0..3).map(in_base64).chain([text.to_owned()]).collect()
}

/// Makes every call that any provider has, for the vendor's SDK to vouch for. Returns the workspace.
pub(crate) async fn use_everything(rig: &Rig, keys: &str) -> AnyWorkspace {
    let (provider, spec) = (rig.provider(keys), rig.spec().port(8080).collect_within(Duration::from_secs(3600)));
    provider.check().await.unwrap();
    let workspace = provider.create(&spec).await.unwrap();
    rig.cloud.advance(Duration::from_secs(5));
    rig.provider(keys).attach(spec.get_id()).await.unwrap();
    assert_eq!(provider.list().await.unwrap().len(), 1);
    workspace.keep_alive(SystemTime::now() + Duration::from_secs(600)).await.unwrap();
    workspace.ports().unwrap().endpoint(8080).await.unwrap();
    workspace.files().write("big", vec![1; 1_000_000]).await.unwrap();
    assert_eq!(workspace.exec(&Command::new("cat").input("typed")).await.unwrap().stdout, "typed");
    let long = workspace.exec(&Command::shell("head -c 12000000 /dev/zero")).await.unwrap();
    assert_eq!(long.stdout.len(), 12_000_000);
    if let Some(pty) = workspace.pty() {
        let size = TerminalSize { columns: 80, rows: 24 };
        let process = pty.open(&Command::shell("sleep 600"), size).await.unwrap();
        process.handle().resize(size).await.unwrap();
        process.handle().kill().await.unwrap();
    }
    if let Some(snapshot) = workspace.snapshot() {
        provider.snapshots().unwrap().remove(&snapshot.take().await.unwrap()).await.unwrap();
        assert_eq!(provider.snapshots().unwrap().list().await.unwrap(), [""; 0]);
    }
    if let Some(checkpoints) = workspace.checkpoints() {
        checkpoints.restore(&checkpoints.create().await.unwrap()).await.unwrap();
    }
    if let Some(sleeper) = workspace.pause() {
        sleeper.pause().await.unwrap();
    }
    assert_eq!(workspace.fetch_diff().await.unwrap().files.len(), 1);
    workspace
}

pub(crate) async fn set_up_is_shared_where_there_are_snapshots(facts: Facts) {
    let rig = rig!(facts.vendor, |options| {
        // With included files, a set-up is saved only by a team that may leave memory out of a snapshot.
        if facts.vendor == Vendor::E2b {
            options.lift_limits();
            options.quirks = vec!["team-features".into()];
        }
    });
    if rig.provider("").snapshots().is_some() {
        rig.project
            .write("sandfan.toml", format!("defaults.provider = '{0}'\n[providers.{0}]\ninclude = ['.env']", rig.kind));
        check_shared_set_up(&rig.project, |args| rig.cli(args));
        rig.assert_empty();
    }
}
