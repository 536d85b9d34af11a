mod organization;

use std::time::{Duration, SystemTime};

use sandfan::{Command, ErrorKind, Provider, TerminalSize, Workspace, WorkspaceStatus};
use sandfan_emulators::Vendor::Daytona;
use sandfan_emulators::{Fault, Options};
use sandfan_testkit::{Ran, Sdk};
use serde_json::json;

use crate::every::{Facts, use_everything};
use crate::{Rig, fails, is_online, quirk, rig, served, sh};

const LOGS: &str = "GET /toolbox/*/logs";
const START: &str = "POST /toolbox/*/processes$";
const MINUTE: Duration = Duration::from_secs(60);

every_cloud!(Facts {
    vendor: Daytona,
    key_variable: "DAYTONA_API_KEY",
    create: "POST /sandboxes$",
    delete: "DELETE /sandboxes/",
    output: LOGS,
    requests: 17,
});

/// Switches on every quirk that leaves the account usable.
fn awkward(options: &mut Options) {
    let quirks = ["slow-start", "short-tokens", "short-streams", "late-frames", "slow-delete", "no-search"];
    options.quirks = quirks.map(Into::into).into();
}

fn recording_a_paid_plan(options: &mut Options) {
    (options.record, options.quirks) = (true, vec!["paid-plan".into()]);
}

fn count(rig: &Rig, method: &str, path_end: &str) -> usize {
    rig.cloud.requests().iter().filter(|request| request.method == method && request.path.ends_with(path_end)).count()
}

/// Does to the one sandbox what its owner might do from elsewhere.
fn meddle(rig: &Rig, action: &str) {
    let key = format!("authorization: Bearer {}", rig.cloud.environment()["DAYTONA_API_KEY"]);
    let url = format!("{}/sandboxes/{}/{action}", rig.cloud.url(), rig.only_sandbox().id);
    Ran::from(rig.project.command("curl").args(["-sf", "-X", "POST", "-H", &key, &url])).exits(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite_with_every_quirk() {
    rig!(Daytona, awkward).conform("on_expiry = 'pause'", "", &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_life_cycle_checks_although_search_lags() {
    rig!(Daytona).conform("", "lifecycle/", &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sdk_drives_every_call_of_ours_and_requests_and_replies_fit_its_models() {
    let (sdk, theirs) = (Sdk::find("with_daytona"), rig!(Daytona, recording_a_paid_plan));
    sdk.call(&theirs.cloud, "tour");
    sdk.call(&theirs.cloud, "validate_replies");
    let awkward = rig!(Daytona, |options| {
        awkward(options);
        options.record = true;
        options.quirks.extend(["no-persistent-room".into(), "key-without-images".into()]);
    });
    sdk.call(&awkward.cloud, "awkward_tour");
    sdk.call(&awkward.cloud, "validate_replies");

    let ours = rig!(Daytona, recording_a_paid_plan);
    let workspace =
        use_everything(&ours, "on_expiry = 'pause'\nregion = 'us'\nallow = ['a.invalid', '192.0.2.1']").await;
    workspace.keep_alive(SystemTime::now() + 120 * MINUTE).await.unwrap();
    meddle(&ours, "stop");
    ours.cloud.inject(START, Fault::LostReply);
    ours.cloud.inject(START, Fault::LostReply);
    sh(&workspace, "true").await;
    let spec = ours.spec().gpu("H100:2".parse().unwrap()).cpus(4.0).memory(1 << 30);
    ours.provider("").create(&spec).await.unwrap().destroy().await.unwrap();
    sdk.vouch_for(&ours.cloud, &[&theirs.cloud, &awkward.cloud], 25, &[]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dev_server_answers_through_its_preview_link_until_that_expires() {
    let rig = rig!(Daytona);
    rig.run(&["ws", "create", "--provider", "daytona", "--name", "try", "--lifetime", "24h"]).exits(0);
    rig.project.write("sandfan.toml", "providers.daytona.link_lifetime = '1h'");
    let link = rig.run(&["ws", "url", "try", "3000"]).exits(0).stdout();
    assert_eq!(served(&rig, "3000", link.trim()), "served\n");
    let unsigned = format!("http://3000-{}.{}", rig.only_sandbox().id, link.trim().split_once('.').unwrap().1);
    Ran::from(rig.project.command("curl").args(["-sf", &unsigned])).exits(22);
    rig.cloud.advance(61 * MINUTE);
    Ran::from(rig.project.command("curl").args(["-sf", link.trim()])).exits(22);
    rig.run(&["ws", "url", "try", "2280"]).exits(2).says(["reserved"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_key_of_a_self_hosted_install_goes_nowhere() {
    let rig = rig!(Daytona);
    let mut command = rig.cli(&["run", "--provider", "daytona", "--shell", "true"]);
    // Were it to call the public cloud, the emulator would see that as its proxy.
    command.env_remove("DAYTONA_V2_API_URL").env("HTTPS_PROXY", rig.cloud.url());
    Ran::from(command.env("DAYTONA_API_URL", "https://daytona.corp.invalid/api"))
        .exits(2)
        .says(["self-hosted (v0)", "not supported"]);
    assert_eq!(rig.cloud.traffic().connections, 0);
    Ran::from(command.envs(rig.cloud.environment())).exits(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_bad_request_has_its_own_error() {
    let rig = rig!(Daytona);
    let create = async |keys, spec| rig.provider(keys).create(&spec).await;
    fails(
        create("image = 'nope'", rig.spec()).await,
        ErrorKind::NotFound,
        &["`nope` not found", "(request ", "`image`"],
    );
    fails(create("image = 'missing:1'", rig.spec()).await, ErrorKind::NotFound, &["missing:1", "manifest unknown"]);
    fails(create("", rig.spec().gpu("A100".parse().unwrap())).await, ErrorKind::Unsupported, &["h100"]);
    fails(create("on_expiry = 'pause'", rig.spec().gpu("1".parse().unwrap())).await, ErrorKind::Unsupported, &["GPU"]);
    fails(create("folder = '/usr/nowhere'", rig.spec()).await, ErrorKind::Other, &["/usr/nowhere"]);
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_image_is_imported_once_and_a_sandbox_gets_what_was_asked() {
    let rig = rig!(Daytona, recording_a_paid_plan);
    let tasks: String = (0..6).map(|number| format!("[[task]]\nid = 't{number}'\nrun = 'true'\n")).collect();
    Ran::from(&mut rig.plan("image = 'node:22'", &tasks, &[])).exits(0);
    assert_eq!((count(&rig, "POST", "/images"), count(&rig, "DELETE", "")), (1, 6));

    let spec = rig.spec().gpu("H100:2".parse().unwrap()).cpus(3.0).lifetime(10 * MINUTE);
    let workspace = rig.provider("allow = ['localhost']").create(&spec).await.unwrap();
    let request = rig.only_sandbox().request;
    assert_eq!(
        [&request["gpu"], &request["gpu_type"], &request["cores_max"]],
        [&json!(2), &json!("h100"), &json!(1.5)]
    );
    assert_eq!(
        request["lifecycle_policy"],
        json!({ "timeout_seconds": 600, "on_timeout": "delete", "idle_expiry_seconds": -1 })
    );
    assert!(is_online(&rig, &workspace).await && !is_online(&rig, &rig.workspace("allow = ['192.0.2.1']").await).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lifetime_is_renewed_but_never_shortened_and_tokens_are_renewed_too() {
    let rig = rig!(Daytona);
    let workspace = rig.workspace("").await;
    workspace.keep_alive(SystemTime::now() + MINUTE).await.unwrap();
    rig.cloud.advance(50 * MINUTE);
    workspace.keep_alive(SystemTime::now() + 100 * MINUTE).await.unwrap();
    rig.cloud.advance(99 * MINUTE);
    assert_eq!(sh(&workspace, "cat README").await, "hello");
    fails(
        workspace.keep_alive(SystemTime::now() + 25 * 60 * MINUTE).await,
        ErrorKind::Unsupported,
        &["timeout_seconds"],
    );
    rig.cloud.advance(2 * MINUTE);
    fails(workspace.exec(&Command::new("true")).await, ErrorKind::WorkspaceLost, &[]);
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn attaching_starts_a_stopped_sandbox() {
    let rig = rig!(Daytona, quirk("slow-start"));
    let workspace = rig.workspace("on_expiry = 'pause'").await;
    sh(&workspace, "echo kept >kept").await;
    meddle(&rig, "stop");
    rig.cloud.advance(MINUTE);
    assert_eq!(rig.provider("").list().await.unwrap()[0].status, WorkspaceStatus::Stopped);
    let again = rig.provider("").attach(workspace.id()).await.unwrap();
    assert_eq!((rig.only_sandbox().state.as_str(), sh(&again, "cat kept").await.as_str()), ("running", "kept"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_that_never_starts_is_replaced() {
    let rig = rig!(Daytona);
    let keys = "image = 'wedged:1'\nstart_timeout = '1s'";
    Ran::from(&mut rig.plan(keys, "[[task]]\nid = 'a'\nrun = 'true'", &[]))
        .exits(0)
        .says(["did not start in 1s, so it is replaced"]);
    assert_eq!(rig.cloud.traffic().created, 2);
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_sandbox_that_search_still_shows_is_neither_listed_nor_deleted_again() {
    let rig = rig!(Daytona, |options| (options.record, options.quirks) = (true, vec!["slow-delete".into()]));
    let workspace = rig.workspace("").await;
    rig.cloud.advance(MINUTE);
    workspace.destroy().await.unwrap();
    assert_eq!(rig.provider("").list().await.unwrap(), []);
    workspace.destroy().await.unwrap();
    assert_eq!(count(&rig, "DELETE", ""), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn far_more_than_daytona_keeps_survives_a_stall_and_a_502() {
    let rig = rig!(Daytona, |options| options.record = true);
    let workspace = rig.workspace("").await;
    for fault in [Fault::Stalled(8), Fault::BadGateway, Fault::Cut(30)] {
        rig.cloud.inject(LOGS, fault);
    }
    let before = rig.cloud.traffic().bytes_out;
    let both = Command::shell("seq 3000000 >&2 & seq 3000000; wait").output_limit(usize::MAX);
    let (output, numbers) = (workspace.exec(&both).await.unwrap(), rig.project.sh("seq 3000000") + "\n");
    assert!(output.stdout == numbers && output.stderr == numbers && rig.cloud.faults_pending() == 0);
    assert!(rig.cloud.traffic().bytes_out - before < 3 * numbers.len() as u64, "something was read twice");
    assert_eq!(count(&rig, "POST", "/signals"), 0);
}

/// A terminal has no relay, so this is the one way to lose output.
#[tokio::test(flavor = "multi_thread")]
async fn output_that_daytona_dropped_is_an_error() {
    let rig = rig!(Daytona);
    let (workspace, size) = (rig.workspace("").await, TerminalSize { columns: 80, rows: 24 });
    let flood =
        workspace.pty().unwrap().open(&Command::shell("head -c 40000000 /dev/zero; : >done"), size).await.unwrap();
    sh(&workspace, "until [ -e done ]; do sleep 0.1; done").await;
    fails(flood.wait_with_output(0).await, ErrorKind::Transport, &["dropped"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_whose_reply_is_lost_runs_once_and_no_relay_outlives_its_command() {
    let rig = rig!(Daytona);
    let workspace = rig.workspace("").await;
    let shells = async || sh(&workspace, "sleep 2; pgrep -cx sh").await;
    let before = shells().await;
    rig.cloud.inject(START, Fault::LostReply);
    assert_eq!(sh(&workspace, "echo ran >>ran; cat ran").await, "ran");
    drop(workspace.stream(&Command::new("yes")).await.unwrap());
    assert_eq!(shells().await, before);
}
