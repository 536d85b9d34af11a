mod input;
mod team;

use std::time::{Duration, SystemTime};

use sandfan::{Command, ErrorKind, JobEnd, Provider, Workspace, WorkspaceStatus};
use sandfan_emulators::Vendor::E2b;
use sandfan_emulators::{Fault, Options};
use sandfan_testkit::{Ran, Sdk, wait_until};
use serde_json::json;

use crate::every::{Facts, use_everything};
use crate::{fails, is_online, quirk, rig, sh};

const START: &str = "Process/Start";
const HOUR: Duration = Duration::from_secs(3600);

every_cloud!(Facts {
    vendor: E2b,
    key_variable: "E2B_API_KEY",
    create: "POST /v2/sandboxes",
    delete: "DELETE /sandboxes/",
    output: START,
    requests: 13,
});

/// What a team with no special features cannot have.
const LIMITED: &[&str] = &["capability/limits", "capability/snapshot"];

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite_on_a_hobby_account() {
    rig!(E2b).conform("", "", LIMITED).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_rest_of_the_suite_where_the_team_has_the_features() {
    let rig = rig!(E2b, quirk("team-features"));
    for check in LIMITED {
        rig.conform("template = 'flexible'", check, &[]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_template_with_an_old_envd_is_refused_and_leaves_nothing() {
    let rig = rig!(E2b);
    let refused = rig.provider("template = 'outdated'").create(&rig.spec()).await;
    fails(refused, ErrorKind::Unsupported, &["build it again", "envd 0.5.2"]);
    assert!(rig.cloud.sandboxes().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn works_with_an_old_server() {
    let rig = rig!(E2b, |options| {
        options.lift_limits();
        options.quirks = vec!["old-server".into()];
    });
    for group in ["exec/", "stream/", "files/", "capability/p"] {
        rig.conform("", group, &[]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sdk_drives_every_call_of_ours_and_requests_and_replies_fit_its_models() {
    let recording = |name: &'static str| {
        move |options: &mut Options| {
            options.lift_limits();
            (options.record, options.quirks) = (true, vec![name.into()]);
        }
    };
    let (sdk, theirs) = (Sdk::find("with_e2b"), rig!(E2b, recording("team-features")));
    sdk.call(&theirs.cloud, "tour");
    sdk.call(&theirs.cloud, "validate_replies");
    let hobby = rig!(E2b, |options| options.record = true);
    sdk.call(&hobby.cloud, "hobby_tour");
    sdk.call(&hobby.cloud, "validate_replies");

    for (server, calls) in [("team-features", 16), ("old-server", 17)] {
        let ours = rig!(E2b, recording(server));
        let workspace = use_everything(&ours, "template = 'flexible'\nallow = ['example.invalid']").await;
        ours.cloud.inject(START, Fault::LostReply);
        sh(&workspace, "true").await;
        wait_until("the stray is killed", || {
            ours.cloud.requests().iter().any(|request| request.path.ends_with("Signal"))
        });
        workspace.destroy().await.unwrap();
        sdk.vouch_for(&ours.cloud, &[&theirs.cloud], calls, &[]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_key_of_e2bs_own_cli_is_used_if_no_variable_is_set() {
    let rig = rig!(E2b);
    let (key, list) = (&rig.cloud.environment()["E2B_API_KEY"], ["ws", "ls", "--provider", "e2b"]);
    let with_file = |content: String| {
        rig.project.write("../home/.e2b/config.json", content);
        Ran::from(rig.cli(&list).env_remove("E2B_API_KEY"))
    };
    with_file(json!({ "version": 2, "projectApiKey": key }).to_string()).exits(0);
    with_file(json!({ "version": 1, "teamApiKey": key }).to_string()).exits(0);
    with_file("{".into()).exits(1).says([".e2b/config.json", "E2B_API_KEY"]);
    with_file(json!({ "teamApiKey": "e2b_old" }).to_string()).exits(1).says([".e2b/config.json", "E2B_API_KEY"]);
    rig.run(&list).exits(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_bad_request_has_its_own_error() {
    let rig = rig!(E2b, quirk("team-features"));
    let create = async |keys, spec| rig.provider(keys).create(&spec).await;
    fails(
        create("template = 'nope'", rig.spec()).await,
        ErrorKind::NotFound,
        &["'nope' not found", "(request ", "`template`"],
    );
    fails(create("", rig.spec().memory(2 << 30)).await, ErrorKind::Unsupported, &["belongs to the template"]);
    fails(create("", rig.spec().cpus(0.5)).await, ErrorKind::Unsupported, &["whole CPUs"]);
    fails(create("folder = '/usr/nowhere'", rig.spec()).await, ErrorKind::Other, &["cannot make"]);
    let long = "[[task]]\nid = 'long'\nrun = 'true'\nverify = 'true'\ntimeout = '30m'";
    let ran =
        Ran::from(&mut rig.plan("on_expiry = 'delete'", long, &[])).exits(1).says(["must last 1h 3m", "`timeout`"]);
    assert_eq!(ran.tasks("error_kind"), json!(["quota"]));
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_server_neither_ignores_a_size_nor_keeps_a_twin() {
    let rig = rig!(E2b, |options| (options.creates_per_second, options.quirks) = (0, vec!["old-server".into()]));
    fails(rig.provider("").create(&rig.spec().cpus(4.0)).await, ErrorKind::Unsupported, &["2 CPUs and 512 MiB"]);
    rig.assert_empty();
    rig.cloud.inject("POST /sandboxes", Fault::Late(Duration::from_secs(2)));
    let (provider, spec) = (rig.provider(""), rig.spec());
    sh(&provider.create(&spec).await.unwrap(), "echo mine >mine").await;
    wait_until("the first request has made a twin", || rig.cloud.sandboxes().len() == 2);
    assert_eq!(sh(&rig.provider("").attach(spec.get_id()).await.unwrap(), "cat mine").await, "mine");
    provider.remove(spec.get_id()).await.unwrap();
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lifetime_is_set_renewed_and_never_shortened() {
    let rig = rig!(E2b);
    let (provider, spec) = (rig.provider("on_expiry = 'delete'"), rig.spec().lifetime(HOUR / 3));
    let workspace = provider.create(&spec).await.unwrap();
    let minutes = |count: u64| Duration::from_secs(60 * count);
    workspace.keep_alive(SystemTime::now()).await.unwrap();
    rig.provider("lifetime = '1s'").attach(spec.get_id()).await.unwrap();
    rig.cloud.advance(minutes(19));
    workspace.keep_alive(SystemTime::now() + minutes(20)).await.unwrap();
    rig.cloud.advance(minutes(19));
    fails(workspace.keep_alive(SystemTime::now() + minutes(30)).await, ErrorKind::Unsupported, &["for only 2"]);
    rig.cloud.advance(minutes(23));
    fails(workspace.exec(&Command::new("true")).await, ErrorKind::WorkspaceLost, &["lifetime"]);
    fails(workspace.keep_alive(SystemTime::now()).await, ErrorKind::WorkspaceLost, &[]);
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_runner_renews_a_sandbox_during_a_silent_task() {
    let rig = rig!(E2b);
    let quiet = "[[task]]\nid = 'quiet'\nrun = 'sleep 25; echo done >done'";
    Ran::from(&mut rig.plan("lifetime = '15s'\non_expiry = 'delete'", quiet, &[])).exits(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_sandbox_stops_billing_and_keeps_its_work_for_a_week() {
    let rig = rig!(E2b);
    let (provider, spec) = (rig.provider(""), rig.spec());
    let workspace = provider.create(&spec).await.unwrap();
    let job =
        workspace.jobs().start(&"slow".parse().unwrap(), &Command::shell("sleep 2; echo work >work")).await.unwrap();
    let expire = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        rig.cloud.advance(HOUR);
    };
    assert!(matches!(tokio::join!(job.wait(), expire).0.unwrap(), JobEnd::Exited(status) if status.success()));
    rig.cloud.advance(24 * HOUR);
    assert_eq!(provider.list().await.unwrap()[0].status, WorkspaceStatus::Stopped);
    assert_eq!(rig.provider("").attach(spec.get_id()).await.unwrap().fetch_diff().await.unwrap().files.len(), 1);
    rig.cloud.advance(8 * 24 * HOUR);
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_whose_reply_is_lost_leaves_no_shell_and_runs_once() {
    let rig = rig!(E2b);
    let workspace = rig.workspace("").await;
    let _other_tag = workspace.stream(&Command::new("cat").piped_stdin()).await.unwrap();
    let shells = async || sh(&workspace, "sleep 1; pgrep -c -P 1").await;
    let before = shells().await;
    rig.cloud.inject(START, Fault::LostReply);
    assert_eq!(sh(&workspace, "echo ran >>ran; cat ran").await, "ran");
    assert_eq!(shells().await, before);
    rig.cloud.inject("StreamInput", Fault::LostReply);
    workspace.exec(&Command::shell("echo again >>ran")).await.ok();
    assert!(matches!(sh(&workspace, "cat ran").await.as_str(), "ran" | "ran\nagain"));
}

/// On one HTTP/2 connection, E2B would queue every stream past the hundredth.
#[tokio::test(flavor = "multi_thread")]
async fn more_than_a_hundred_streams_are_open_at_once() {
    let rig = rig!(E2b);
    let (workspace, cat) = (rig.workspace("").await, Command::new("cat").piped_stdin());
    let _open = futures::future::try_join_all((0..110).map(|_| workspace.stream(&cat))).await.unwrap();
    sh(&workspace, "until [ $(pgrep -cx cat) = 110 ]; do sleep 0.1; done").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ports_are_private_and_the_network_can_be_narrowed() {
    let rig = rig!(E2b);
    let workspace = rig.workspace("allow = ['example.invalid']").await;
    assert_eq!(rig.only_sandbox().request["network"]["allowPublicTraffic"], false);
    let refused = workspace.ports().unwrap().endpoint(3000).await;
    assert_eq!(refused.as_ref().unwrap_err().hint(), Some(&sandfan::Hint::DeclarePort));
    fails(refused, ErrorKind::NotFound, &["private"]);
    assert!(!is_online(&rig, &workspace).await && is_online(&rig, &rig.workspace("allow = ['localhost']").await).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_holds_no_included_file_and_its_parent_loses_none() {
    let rig = rig!(E2b, quirk("team-features"));
    rig.project.write(".env", "hunter2");
    let workspace = rig.workspace("include = ['.env']").await;
    let job = workspace.jobs().start(&"say".parse().unwrap(), &Command::shell("cat .env")).await.unwrap();
    job.wait().await.unwrap();
    let name = workspace.snapshot().unwrap().take().await.unwrap();
    assert!(matches!(job.wait().await.unwrap(), JobEnd::Exited(_)) && sh(&workspace, "cat .env").await == "hunter2");
    let child = rig.provider("").create(&rig.spec().snapshot(&name)).await.unwrap();
    assert_eq!(sh(&child, "grep -rlF hunter2 /home /tmp /var || :").await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_sandbox_waits_for_room_and_resumes_from_its_disk_if_it_must() {
    let rig = rig!(E2b, |options| (options.max_sandboxes, options.quirks) = (1, vec!["frozen-envd".into()]));
    let sleeper = rig.workspace("").await;
    sh(&sleeper, "echo kept >kept").await;
    sleeper.pause().unwrap().pause().await.unwrap();
    let other = rig.workspace("").await;
    let make_room = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        other.destroy().await.unwrap();
    };
    assert_eq!(tokio::join!(sh(&sleeper, "cat kept"), make_room).0, "kept");
}

#[test]
fn claude_code_is_installed_reports_early_and_is_followed_up() {
    let model = sandfan_testkit::ModelServer::start(1);
    let rig = rig!(E2b, |options| options.reach = vec![model.port]);
    rig.plan("", &sandfan_testkit::reporting_task(model.port), &[]);
    sandfan_testkit::check_report_and_follow_up(&rig.project, "user", |args| rig.run(args));
    rig.assert_empty();
}
