mod service;

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use sandfan::{Command, ErrorKind, Network, Provider, Workspace};
use sandfan_conformance::Suite;
use sandfan_emulators::Fault;
use sandfan_emulators::Vendor::Modal;
use sandfan_testkit::{Ran, Sdk, check_ssh_login, require, wait_until};
use serde_json::json;

use crate::every::{Facts, use_everything};
use crate::{Rig, fails, quirk, rig, served, sh};

const HOUR: Duration = Duration::from_secs(3600);

every_cloud!(Facts {
    vendor: Modal,
    key_variable: "MODAL_TOKEN_SECRET",
    create: "/SandboxCreate$",
    delete: "/SandboxTerminate$",
    output: "/TaskExecStdioRead$",
    requests: 38,
});

fn bodies(rig: &Rig, rpc: &str) -> Vec<Vec<u8>> {
    let of_rpc = rig.cloud.requests().into_iter().filter(|request| request.path.rsplit('/').next() == Some(rpc));
    of_rpc.map(|request| request.body).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite_with_every_quirk() {
    let awkward = Modal.quirks().iter().map(|(name, _)| name.to_string()).filter(|name| name != "paid-plan");
    let rig = rig!(Modal, |options| options.quirks = awkward.collect());
    rig.conform_with(Suite::new(rig.provider("")).gpu("H100:2".parse().unwrap()), "", &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sdk_drives_every_call_of_ours_and_our_messages_match_its_descriptors() {
    let (sdk, theirs) = (Sdk::find("with_modal"), rig!(Modal, |options| options.record = true));
    sdk.call(&theirs.cloud, "tour");
    let awkward = rig!(Modal, |options| (options.record, options.quirks) = (true, vec!["all".into()]));
    sdk.call(&awkward.cloud, "awkward_tour");

    let ours = rig!(Modal, |options| (options.record, options.quirks) = (true, vec!["bare-lists".into()]));
    ours.cloud.inject("/TaskExecStdinWriteStream", Fault::LostReply);
    let keys = "secrets = ['example']\nregistry_secret = 'example'\nvolumes = { '/data' = 'example' }\n\
                region = 'us-east'\nallow = ['127.0.0.1', 'a.invalid']\nsetup = ['true']";
    let workspace = use_everything(&ours, keys).await;
    workspace.destroy().await.unwrap();
    // A name that is not found is looked up the old way too.
    fails(ours.provider(keys).attach(workspace.id()).await, ErrorKind::NotFound, &[]);
    sdk.vouch_for(&ours.cloud, &[&theirs.cloud, &awkward.cloud], 32, &[]);
}

#[test]
fn a_sweep_sets_up_once_asks_for_each_gpu_and_returns_each_artifact() {
    let rig = rig!(Modal, |options| (options.record, options.quirks) = (true, vec!["few-gpus".into()]));
    let sweep = r#"[[task]]
        id = "sweep"
        gpu = "a100"
        timeout = "10m"
        matrix = { LR = ["0.1", "0.01", "0.001", "0.0001"], SEED = [1, 2, 3, 4] }
        artifacts = ["out/*.json"]
        run = 'mkdir out; sleep 3; echo "$LR $SEED $(nvidia-smi) $EXAMPLE_TOKEN" >out/metrics.json'"#;
    let keys = "secrets = ['example']\nvolumes = { '/data' = 'example' }\ncreates_per_second = 50";
    let ran = Ran::from(&mut rig.plan(keys, sweep, &["-j", "16"])).exits(0).says(["waiting for a GPU (A100)"]);
    let (ids, artifacts) = (ran.tasks("id"), ran.tasks("artifacts"));
    assert_eq!((ids.as_array().unwrap().len(), &ids[5]), (16, &json!("sweep-0.01-2")));
    for (id, artifacts) in ids.as_array().unwrap().iter().zip(artifacts.as_array().unwrap()) {
        let [path] = &artifacts.as_array().unwrap()[..] else { panic!("{artifacts}") };
        let values = id.as_str().unwrap()["sweep-".len()..].replace('-', " ");
        assert_eq!(
            std::fs::read_to_string(path.as_str().unwrap()).unwrap(),
            format!("{values} NVIDIA A100 example-token-value\n")
        );
    }
    for rpc in ["AppGetOrCreate", "ImageGetOrCreate", "SecretGetOrCreate"] {
        assert_eq!(bodies(&rig, rpc).len(), 1, "{rpc}");
    }
    // The user's volume is looked up once. Each task's own is made, and found again to be deleted.
    assert_eq!(bodies(&rig, "VolumeGetOrCreate").len(), 1 + 2 * 16);
    assert_eq!((rig.cloud.traffic().created, rig.project.branches()), (16, vec![]));
    rig.assert_empty();
}

#[test]
fn the_wait_for_a_gpu_does_not_count_against_the_timeout() {
    let rig = rig!(Modal, quirk("few-gpus"));
    let plan = "[[task]]\nid = 't'\ngpu = 'H100:8'\ntimeout = '5s'\nmatrix.N = [1, 2, 3]\nrun = 'sleep 3'";
    Ran::from(&mut rig.plan("queue_allowance = '3s'", plan, &[])).exits(0).says(["waiting for a GPU (H100)"]);
    assert!(rig.cloud.traffic().created > 3, "a sandbox that waited past its allowance was not replaced");
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_that_is_cancelled_in_the_gpu_queue_leaves_nothing() {
    let (rig, cancel) = (rig!(Modal, quirk("few-gpus")), sandfan::Cancel::new());
    let (provider, spec) = (rig.provider(""), || rig.spec().gpu("T4:8".parse().unwrap()));
    provider.create(&spec()).await.unwrap();
    let queued = spec().cancel_with(cancel.clone()).on_progress(move |news| {
        if news == sandfan::Progress::Step("waiting for a GPU (T4)".into()) {
            cancel.cancel();
        }
    });
    fails(provider.create(&queued).await, ErrorKind::Cancelled, &[]);
    assert_eq!((rig.cloud.traffic().created, rig.only_sandbox().state.as_str()), (2, "ready"));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_setting_reaches_the_definition() {
    let rig = rig!(Modal);
    let provider = rig.provider(
        "region = 'eu'\ntags.team = 'vision'\nsetup = ['echo built >/opt/made']\nvolumes.'/data' = 'example'",
    );
    let spec = rig
        .spec()
        .gpu("h100:2".parse().unwrap())
        .cpus(1.5)
        .memory(1 << 30)
        .lifetime(HOUR)
        .network(Network::None)
        .port(80);
    let workspace = provider.create(&spec).await.unwrap();
    let request = rig.only_sandbox().request;
    let resources = json!({
        "memory_mb": 1024, "memory_mb_max": 1024, "milli_cpu": 1500, "milli_cpu_max": 1500,
        "gpu_config": { "count": 2, "gpu_type": "H100" },
    });
    let definition = &request["definition"];
    assert_eq!((&definition["resources"], &definition["timeout_secs"]), (&resources, &json!(4500)));
    assert_eq!(
        (&definition["network_access"], &definition["scheduler_placement"]),
        (&json!({ "network_access_type": 3 }), &json!({ "regions": ["eu"] }))
    );
    assert!(request["tags"].as_array().unwrap().contains(&json!({ "tag_name": "team", "tag_value": "vision" })));
    assert_eq!(sh(&workspace, "cat /opt/made; echo kept >/data/file").await, "built");
    workspace.keep_alive(SystemTime::now() + HOUR).await.unwrap();
    fails(workspace.keep_alive(SystemTime::now() + 2 * HOUR).await, ErrorKind::Unsupported, &["cannot extend"]);
    rig.cloud.advance(2 * HOUR);
    fails(workspace.exec(&Command::new("true")).await, ErrorKind::WorkspaceLost, &["lifetime"]);
    assert_eq!(sh(&provider.create(&rig.spec()).await.unwrap(), "cat /data/file").await, "kept");
}

#[test]
fn bad_input_is_named_and_starts_nothing() {
    let rig = rig!(Modal);
    let refused = |keys, task: &str, code, words: [&str; 2]| {
        Ran::from(&mut rig.plan(keys, &format!("[[task]]\nid = 't'\nrun = 'true'\n{task}"), &[]))
            .exits(code)
            .says(words);
    };
    refused("", "gpu = 'H1000'", 2, ["did you mean `H100`", "extra_gpus"]);
    refused("", "gpu = 'H100:9'", 2, ["9 GPUs", "8 at most"]);
    refused("", "timeout = '25h'", 2, ["24h at most", "`timeout`"]);
    refused("secrets = ['wandb']", "", 2, ["no secret `wandb`", "modal secret create"]);
    refused("volumes.'/data' = 'weights'", "", 2, ["no volume `weights`", "modal volume create"]);
    refused("volumes.weights = 'example'", "", 2, ["\"weights\"", "absolute path"]);
    refused("setup = [\"a\\nFROM b\"]", "", 2, ["`setup`", "one line"]);
    refused("client_version = '0.5'", "", 2, ["no longer supported", "`client_version`"]);
    refused("setup = ['seq 5000; echo no such package; exit 7']", "", 1, ["no such package", "could not build"]);
    refused("image = 'no-such:1'", "", 1, ["manifest unknown", "`image`"]);
    refused("extra_gpus = ['Z9']", "gpu = 'z9'", 1, ["Modal says", "\"Z9\" is not a valid GPU"]);
    assert_eq!(rig.cloud.traffic().created, 0);
}

#[test]
fn the_token_comes_from_the_active_profile_and_the_first_server_that_answers_is_used() {
    let rig = rig!(Modal);
    let (known, closed) =
        (rig.cloud.environment(), std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let (id, secret, url) = (&known["MODAL_TOKEN_ID"], &known["MODAL_TOKEN_SECRET"], rig.cloud.url());
    let profiles = format!(
        "[old]\ntoken_id = 'ak-1'\ntoken_secret = 'as-1'\nserver_url = '{url}'\n\
         [work]\ntoken_id = '{id}'\ntoken_secret = '{secret}'\nserver_url = 'http://{closed},{url}'\nactive = true"
    );
    std::fs::write(rig.project.home().join(".modal.toml"), profiles).unwrap();
    let run = |profile| {
        let mut command = rig.plan("", "[[task]]\nid = 't'\nrun = 'true'", &[]);
        known.keys().for_each(|name| _ = command.env_remove(name));
        Ran::from(command.env("MODAL_PROFILE", profile))
    };
    run("").exits(0);
    run("old").exits(2).says(["Token not found", "the profile `old`"]);
}

#[test]
fn pre_emption_is_an_error_of_its_own() {
    let rig = rig!(Modal, quirk("lagging-status"));
    let mut command = rig.plan("", "[[task]]\nid = 't'\ngpu = 1\nrun = 'echo started; sleep 600'", &[]);
    let runner = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the task has started", || rig.run(&["logs", "t", "--raw"]).stdout() == "started\n");
    rig.cloud.vanish(&rig.only_sandbox().id);
    let ran = Ran(runner.wait_with_output().unwrap()).exits(1).says(["pre-empted"]);
    assert_eq!(ran.tasks("error_kind"), json!(["preempted"]));
}

#[test]
fn a_server_answers_through_its_tunnel() {
    let rig = rig!(Modal);
    rig.run(&["ws", "create", "--provider", "modal", "--name", "try", "--port", "3000"]).exits(0);
    assert_eq!(served(&rig, "3000", rig.run(&["ws", "url", "try", "3000"]).exits(0).stdout().trim()), "served\n");
    rig.run(&["ws", "url", "try", "3001"]).says(["no tunnel", "--port"]);
}

#[test]
fn openssh_logs_in() {
    let rig = rig!(Modal);
    require(rustix::process::geteuid().is_root(), "root, for an emulated sandbox in which sshd can run");
    rig.run(&["ws", "create", "--provider", "modal", "--name", "try"]).exits(0);
    let access = rig.run(&["ws", "ssh-config", "try", "--json"]).exits(0).json();
    check_ssh_login(&rig.project, &access, "root", &Vec::from_iter(rig.cloud.environment()));
}

#[test]
fn an_agent_on_the_host_runs_its_edits_remotely_and_leaves_one_branch() {
    let rig = rig!(Modal);
    let agent = r#"set -e; ! command -v nvidia-smi; case $0 in *"$SANDFAN_REMOTE"*) ;; *) exit 9 ;; esac
        mkdir src; cd src; echo 'echo "first on $(nvidia-smi) with $(cat ../built)" >result' >train.sh
        "$SANDFAN_REMOTE" sh train.sh; cat result
        git add -A; git commit -qm 'Train'
        echo 'echo second $MODE; rm ../README; mkdir ../out; echo weights >../out/model.bin; exit 3' >train.sh
        "$SANDFAN_REMOTE" sh train.sh || echo "exit $?"; ls .."#;
    let plan = format!(
        "[agents.mine]\ncommand = ['sh', '-c', {agent:?}, '{{prompt}}']\n\
         [[task]]\nid = 'tune'\nagent = 'mine'\nprompt = 'Tune it'\nagent_on = 'host'\ngpu = 'L4'\nenv.MODE = 'fast'\n\
         prepare = 'echo tools >built'\nverify = 'nvidia-smi && grep second src/train.sh'\nartifacts = ['out/*']"
    );
    let ran = Ran::from(&mut rig.plan("", &plan, &[])).exits(0);
    assert_eq!(
        rig.run(&["logs", "tune", "--raw"]).stdout(),
        "first on NVIDIA L4 with tools\nsecond fast\nexit 3\nsrc\n"
    );
    assert_eq!(rig.project.branches(), ["agent/mine/tune"]);
    assert_eq!(rig.project.changed("agent/mine/tune"), ["README", "src/result", "src/train.sh"]);
    assert_eq!(rig.project.sh("git log --format=%s -1 agent/mine/tune~"), "Train");
    assert_eq!(std::fs::read(ran.tasks("artifacts")[0][0].as_str().unwrap()).unwrap(), b"weights\n");
    assert_eq!(rig.project.sh("git for-each-ref refs/sandfan; git worktree list | wc -l"), "1");
    rig.assert_empty();
}
