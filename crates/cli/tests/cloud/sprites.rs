mod awkward;

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Duration;

use sandfan::{Command, ErrorKind, JobEnd, Network, Provider, Workspace};
use sandfan_emulators::Fault;
use sandfan_emulators::Vendor::Sprites;
use sandfan_testkit::{Ran, Sdk, wait_until};
use serde_json::json;

use crate::every::{Facts, use_everything};
use crate::{fails, is_online, quirk, rig, served, sh};

const EXEC: &str = "GET /v1/sprites/*/exec";
const MINUTE: Duration = Duration::from_secs(60);

every_cloud!(Facts {
    vendor: Sprites,
    key_variable: "SPRITES_TOKEN",
    create: "POST /v1/sprites$",
    delete: "DELETE /v1/sprites/",
    output: EXEC,
    requests: 6,
});

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite_with_every_quirk() {
    let rig = rig!(Sprites, |options| {
        options.lift_limits();
        options.quirks = vec!["all".into()];
    });
    rig.conform("", "", &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sdk_drives_every_call_of_ours_that_it_offers() {
    let (sdk, theirs) = (Sdk::find("with_sprites"), rig!(Sprites, |options| options.record = true));
    sdk.call(&theirs.cloud, "tour");
    let ours = rig!(Sprites, |options| options.record = true);
    let workspace = use_everything(&ours, "allow = ['defaults', 'a.invalid']").await;
    ours.cloud.inject("/checkpoint$", Fault::LostReply);
    workspace.checkpoints().unwrap().create().await.unwrap();
    let closed_port = workspace.ports().unwrap().endpoint(1).await.unwrap().url;
    // A request would race with the close, which is a reset only if the request came first.
    assert_eq!(TcpStream::connect(closed_port.strip_prefix("http://").unwrap()).unwrap().read(&mut [0]).unwrap(), 0);
    workspace.destroy().await.unwrap();
    sdk.vouch_for(&ours.cloud, &[&theirs.cloud], 12, &["GET /v1/sprites/*/proxy"]);
    sdk.call(&theirs.cloud, "validate_replies");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sprite_is_checkpointed_damaged_and_restored() {
    let rig = rig!(Sprites);
    let exec = |line: &str| rig.run(&["ws", "exec", "try", "--", "sh", "-c", line]);
    rig.run(&["ws", "create", "--provider", "sprites", "--name", "try"]).exits(0);
    exec("echo work >work; echo tool >/usr/local/bin/tool").exits(0);
    let name = rig.run(&["ws", "checkpoint", "try"]).exits(0).stdout();
    exec("echo later >~/later; rm -rf /usr/local/bin ~/sandfan");
    exec("true").exits(125);
    rig.run(&["ws", "restore", "try", "v99", "--discard"]).exits(1).says(["checkpoint v99 not found"]);
    let restored = rig.run(&["ws", "restore", "try", name.trim(), "--json"]).exits(0).json();
    assert_eq!(restored, json!({ "checkpoint": "v1", "before": "v2" }));
    assert_eq!(exec("cat work /usr/local/bin/tool; ls ~").exits(0).stdout(), "work\ntool\nsandfan\n");
    exec("echo more >more").exits(0);
    rig.run(&["ws", "restore", "try", "v1"]).exits(0).says(["agent/shell/try-v3"]);
    rig.run(&["ws", "destroy", "try"]).exits(0);
    assert_eq!(rig.project.changed("agent/shell/try"), ["work"]);
    assert_eq!(rig.project.changed("agent/shell/try-v3"), ["more", "work"]);

    rig.run(&["ws", "create", "--name", "local"]).exits(0);
    rig.run(&["ws", "checkpoint", "local"]).exits(2).says(["`worktree` has no checkpoints"]);
    rig.run(&["ws", "destroy", "local"]).exits(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_is_made_once_and_a_report_that_ends_early_is_no_success() {
    let rig = rig!(Sprites);
    let workspace = rig.workspace("").await;
    let checkpoints = workspace.checkpoints().unwrap();
    for (fault, name) in [(Fault::LostReply, "v1"), (Fault::Shortened(1), "v2"), (Fault::Unavailable, "v3")] {
        rig.cloud.inject("/checkpoint$", fault);
        assert_eq!(checkpoints.create().await.unwrap(), name);
    }
    (0..4).for_each(|_| rig.cloud.inject("/restore", Fault::Shortened(1)));
    fails(checkpoints.restore("v1").await, ErrorKind::Transport, &["before it was complete"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kept_sprite_serves_later_runs_with_its_tools_and_is_never_destroyed() {
    let rig = rig!(Sprites);
    let run = |line: &str| {
        Ran::from(&mut rig.plan(
            "sprite = 'dev'",
            &format!("[[task]]\nid = 'a'\nrun = '{line}'\n[[task]]\nid = 'b'\nrun = 'ls ..'"),
            &[],
        ))
    };
    run("echo echo installed >/usr/local/bin/tool; chmod +x /usr/local/bin/tool").exits(0);
    rig.cloud.advance(60 * MINUTE);
    assert_eq!(rig.only_sandbox().state, "cold");
    run("tool >said").exits(0);
    assert_eq!(
        (rig.project.sh("git show agent/shell/a:said").as_str(), rig.only_sandbox().id.as_str()),
        ("installed", "dev")
    );
    assert_eq!(
        (rig.provider("sprite = 'dev'").list().await.unwrap(), rig.provider("").list().await.unwrap()),
        (vec![], vec![])
    );

    let suite = sandfan_conformance::Suite::new(rig.provider("sprite = 'dev'")).parallel(8).filter("lifecycle/");
    let report = suite.run(|_| {}).await;
    assert!(report.passed() && rig.cloud.traffic().created == 1 && rig.only_sandbox().id == "dev", "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sprite_stays_awake_while_a_job_runs_and_sleeps_afterwards() {
    let rig = rig!(Sprites);
    let workspace = rig.workspace("").await;
    let tasks = "curl -s --unix-socket /.sprite/api.sock http://sprite/v1/tasks";
    let job =
        workspace.jobs().start(&"long".parse().unwrap(), &Command::shell("read -r _").piped_stdin()).await.unwrap();
    sh(&workspace, &format!("until {tasks} | grep -q sandfan; do sleep 0.1; done")).await;
    for _ in 0..4 {
        tokio::time::sleep(Duration::from_millis(300)).await;
        rig.cloud.advance(MINUTE);
        assert_eq!(rig.only_sandbox().state, "running");
    }
    job.send(0, "\n").await.unwrap();
    assert!(matches!(job.wait().await.unwrap(), JobEnd::Exited(status) if status.success()));
    sh(&workspace, &format!("while {tasks} | grep -q sandfan; do sleep 0.1; done")).await;
    wait_until("it sleeps", || {
        rig.cloud.advance(Duration::from_secs(1));
        rig.only_sandbox().state == "warm"
    });
    assert_eq!(sh(&workspace, "cat README").await, "hello");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_sprite_cannot_give_is_unsupported() {
    let rig = rig!(Sprites);
    for spec in [
        rig.spec().cpus(2.0),
        rig.spec().memory(1 << 30),
        rig.spec().gpu("1".parse().unwrap()),
        rig.spec().snapshot("a"),
    ] {
        fails(rig.provider("").create(&spec).await, ErrorKind::Unsupported, &[]);
    }
    Ran::from(&mut rig.plan("image = 'node:22'", "[[task]]\nid = 'a'\nrun = 'true'", &[]))
        .exits(2)
        .says(["cannot start from an image"]);
    assert_eq!(rig.cloud.traffic().requests, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn short_commands_lose_nothing_and_nothing_of_theirs_is_in_a_url() {
    let rig = rig!(Sprites, |options| (options.record, options.quirks) = (true, vec!["all".into()]));
    let workspace = rig.workspace("").await;
    let command = Command::shell("head -c 70000 /dev/zero; echo $SECRET $HOME ${#0} >&2").arg("hunter2".repeat(9000));
    // If each waited for the server's close, this would take longer than CI may.
    for _ in 0..200 {
        let output = workspace.exec(&command.clone().env("SECRET", "hunter2")).await.unwrap();
        assert_eq!((output.stdout.len(), output.stderr_text().as_ref()), (70000, "hunter2 /home/sprite 63000\n"));
    }
    assert!(rig.cloud.requests().iter().all(|request| !request.query.contains("hunter2") && request.query.len() < 300));
    fails(workspace.exec(&Command::new("true").cwd("/nowhere")).await, ErrorKind::NotFound, &[]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_command_is_not_taken_for_dead_even_with_input_waiting() {
    let rig = rig!(Sprites);
    let (workspace, quiet) = (rig.workspace("").await, Command::shell("sleep 23; wc -c"));
    let with_input = quiet.clone().input(vec![0; 500_000]);
    let (bare, fed) = tokio::try_join!(workspace.exec(&quiet), workspace.exec(&with_input)).unwrap();
    assert_eq!((bare.stdout_text().as_ref(), fed.stdout_text().as_ref()), ("0\n", "500000\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_path_leaves_a_session_open() {
    let rig = rig!(Sprites, quirk("detached-awake"));
    let workspace = rig.workspace("").await;
    for _ in 0..4 {
        drop(workspace.stream(&Command::new("cat").piped_stdin()).await.unwrap());
        workspace.exec(&Command::new("no-such-program")).await.unwrap_err();
        rig.cloud.inject(EXEC, Fault::Cut(3));
        workspace.exec(&Command::shell("echo; sleep 600")).await.unwrap_err();
    }
    wait_until("nothing keeps it awake", || {
        rig.cloud.advance(Duration::from_secs(1));
        rig.only_sandbox().state == "warm"
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_is_never_an_empty_list_and_a_server_is_reached_by_tunnel_or_url() {
    let rig = rig!(Sprites);
    let closed = rig.provider("allow = ['localhost']").create(&rig.spec().network(Network::None)).await.unwrap();
    assert!(!is_online(&rig, &closed).await && is_online(&rig, &rig.workspace("allow = ['localhost']").await).await);

    rig.project.write("sandfan.toml", "providers.sprites = { public_url = true, prefix = 'team-' }");
    rig.run(&["ws", "create", "--provider", "sprites", "--name", "try"]).exits(0);
    let url = rig.run(&["ws", "url", "try", "8080"]).exits(0).stdout();
    assert!(url.starts_with("http://team-ws-") && served(&rig, "8080", url.trim()) == "served\n", "{url}");
    let mut tunnel =
        rig.cli(&["ws", "url", "try", "3000"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let url = BufReader::new(tunnel.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(served(&rig, "3000", &url), "served\n");
    tunnel.kill().and_then(|()| tunnel.wait()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn every_sprite_of_ours_is_listed_whatever_became_of_its_create_and_no_other() {
    let rig = rig!(Sprites, |options| (options.page_size, options.quirks) = (1, vec!["all".into()]));
    let (token, url) = (&rig.cloud.environment()["SPRITES_TOKEN"], format!("{}/v1/sprites", rig.cloud.url()));
    for name in ["sandfan-ws-half-made", "sandfan-notes", "ws-theirs"] {
        let body = json!({ "name": name }).to_string();
        Ran::from(rig.project.command("curl").args(["--oauth2-bearer", token, "-d", &body, &url])).exits(0);
    }
    rig.run(&["ws", "create", "--provider", "sprites", "--name", "mine"]).exits(0);
    let listing = Ran::from(rig.cli(&["ws", "ls", "--json"]).env_remove("SPRITES_TOKEN").env("SPRITE_TOKEN", token))
        .exits(0)
        .json();
    let names: Vec<_> = listing["workspaces"].as_array().unwrap().iter().map(|row| &row["name"]).collect();
    assert_eq!(names, [&json!("mine"), &json!(null)]);
    // It cannot be told from one whose state was damaged, and that may hold work.
    let destroy = ["ws", "destroy", "ws-half-made", "--provider", "sprites", "--force", "--discard"];
    rig.run(&destroy[..6]).exits(1).says(["does not open", "--discard"]);
    assert_eq!(rig.cloud.sandboxes().len(), 4);
    rig.run(&destroy).exits(0);
    assert_eq!(rig.cloud.sandboxes().len(), 3);
}

#[test]
fn a_sprite_from_before_one_was_kept_is_still_saved_and_removed() {
    let rig = rig!(Sprites);
    rig.run(&["ws", "create", "--provider", "sprites", "--name", "try"]).exits(0);
    rig.project.write("sandfan.toml", "providers.sprites.sprite = 'dev'");
    rig.run(&["ws", "exec", "try", "--", "touch", "work"]).exits(0);
    assert_eq!(rig.run(&["ws", "ls", "--json"]).exits(0).json()["workspaces"][0]["status"], "ready");
    assert_eq!(rig.run(&["ws", "destroy", "try"]).exits(0).stdout(), "agent/shell/try\n");
    rig.assert_empty();
}
