//! Docker as a user meets it: finding the daemon, getting images, and what can go wrong.

mod devcontainer;
mod engines;

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;

use sandfan_testkit::{
    BUSYBOX_IMAGE, GNU_IMAGE, MODEL_SERVER, Project, Ran, Registry, Sshd, check_report_and_follow_up, claude_wheel,
    docker, reporting_task, require_docker,
};
use serde_json::json;

use crate::{SANDFAN, Sandfan};

const TASK: &str = "[[task]]\nid = 't'\nrun = 'echo x >x'\n";

/// The socket of the engine that the tests use.
fn engine() -> String {
    docker("docker context inspect --format '{{.Endpoints.docker.Host}}'")
}

/// A project whose tasks run on that engine by default.
pub(crate) fn project_on(image: &str) -> Project {
    require_docker();
    let project = Project::new();
    project.write("../home/.config/sandfan/config.toml", format!("[providers.docker]\nhost = '{}'\n", engine()));
    project.write("sandfan.toml", format!("[defaults]\nprovider = 'docker'\n[providers.docker]\nimage = '{image}'\n"));
    project.sh("commit_all config");
    project
}

/// Asserts that the engine holds nothing of this project's runs. Other tests use it too.
#[track_caller]
pub(crate) fn assert_engine_tidy(project: &Project) {
    let ids = project.sh("cat .git/sandfan/runs/*/journal.jsonl | grep -o 'ws-[0-9a-f-]*' | sort -u; ! ls .git/sandfan/workspaces | grep .");
    let look = |id| {
        format!("docker ps -aq -f label=sandfan.workspace={id}; docker volume ls -q -f label=sandfan.workspace={id}\n")
    };
    assert_eq!(docker(&ids.lines().map(look).collect::<String>()), "");
    assert_eq!(project.run(&["ws", "ls", "--json"]).exits(0).json()["snapshots"], json!([]));
}

/// An image made from the BusyBox one by `script`, until this is dropped.
struct Variant(String);

impl Variant {
    fn new(script: &str) -> Self {
        let name = format!("sandfan-test:{}", sandfan::random_token(6));
        docker(&format!(
            "id=$(docker create {BUSYBOX_IMAGE} sh -c '{script}'); docker start -a $id; docker commit $id {name}; docker rm $id"
        ));
        Self(name)
    }
}

impl Drop for Variant {
    fn drop(&mut self) {
        docker(&format!("docker rmi {} || :", self.0));
    }
}

#[test]
fn one_plan_spans_three_backends_and_docker_builds_on_ssh() {
    let (project, sshd) = (project_on(GNU_IMAGE), Sshd::start(""));
    let tasks = r#"
        [[task]]
        id = "far"
        provider = "lab"
        run = "echo ssh >chain; git add chain; git commit -qm far"
        [[task]]
        id = "near"
        provider = "worktree"
        run = "echo worktree >other"
        [[task]]
        id = "boxed"
        after = ["far", "near"]
        collect = ["far"]
        run = "cat other $SANDFAN_INPUTS/far/status >>chain; id -un >>chain"
        verify = "grep ssh chain""#;
    let ran = project.plan(&(sshd.table(sshd.port) + tasks), &[]).exits(0);
    assert_eq!(ran.tasks("provider"), json!(["lab", "worktree", "docker"]));
    assert_eq!(
        project.sh("git merge-base --is-ancestor agent/shell/far agent/shell/boxed; git show agent/shell/boxed:chain"),
        "ssh\nworktree\nsucceeded\ndev"
    );
    assert_eq!(sshd.workspaces(), 0);
    assert_engine_tidy(&project);
}

/// A project whose image has no agent, but can serve the scripted model and Claude Code's wheel.
fn project_with_server(user: &str) -> (Project, Variant) {
    let (project, wheel) = (project_on(GNU_IMAGE), claude_wheel());
    project.write("../model.py", MODEL_SERVER);
    let image = Variant(format!("sandfan-test:{}", sandfan::random_token(6)));
    docker(&format!(
        "id=$(docker create {GNU_IMAGE} true); docker cp {wheel:?} $id:/opt/; docker cp {:?} $id:/opt/model.py
        docker commit $id {}; docker rm $id",
        project.top().join("model.py"),
        image.0
    ));
    let serve = "python3 /opt/model.py 8099 1 /opt/*.whl >/tmp/port 2>&1 & until [ -s /tmp/port ]; do sleep 0.1; done";
    let plan = format!("{}network = 'none'\nprepare = '! command -v claude && {{ {serve}; }}'\n", reporting_task(8099));
    project.write("../plan.toml", format!("{plan}[providers.docker]\nimage = '{}'\nuser = '{user}'\n", image.0));
    (project, image)
}

#[test]
fn claude_code_is_installed_as_root_reports_early_and_is_followed_up() {
    let (project, _image) = project_with_server("root");
    check_report_and_follow_up(&project, "root", |args| project.run(args));
    assert_engine_tidy(&project);
}

#[test]
fn an_agent_gets_its_own_credentials_alone_and_cannot_start_without_one() {
    let project = project_on(BUSYBOX_IMAGE);
    let run = |keys: &str, variables: &[(&str, &str)]| {
        project.write("../plan.toml", format!("[[task]]\nid = 't'\nprompt = 'p'\n{keys}"));
        Ran::from(project.cli(&["run", "../plan.toml", "--json"]).envs(variables.iter().copied()))
    };
    run("agent = 'claude'", &[("CODEX_API_KEY", "dummy-key"), ("ANTHROPIC_API_KEY", "")])
        .exits(2)
        .says(["claude setup-token", "CLAUDE_CODE_OAUTH_TOKEN"]);
    assert_eq!(project.sh("ls .git/sandfan/runs 2>/dev/null || :"), "");

    let keys = [("MINE", "dummy-mine"), ("CLAUDE_CODE_OAUTH_TOKEN", "dummy-token")];
    run("agent = 'claude'\ninstall = false", &keys).exits(1).says(["no executable program named claude"]);
    let no_index = "agent = 'claude'\nnetwork = 'none'\nenv.PIP_INDEX_URL = 'http://127.0.0.1:9/simple'";
    run(no_index, &keys).exits(1).says(["cannot install claude", "PIP_INDEX_URL"]);
    let mine = r#"agent = 'mine'
        verify = '[ -z "$MINE" ]'
        [agents.mine]
        command = ['mine']
        credentials = 'MINE'
        install = 'echo "env | grep dummy" >"$SANDFAN_PREFIX/bin/mine"; chmod +x "$SANDFAN_PREFIX/bin/mine"'"#;
    assert_eq!(run(mine, &keys).exits(0).tasks("result"), json!(["MINE=**********"]));
    // The agent's install is kept for later runs.
    project.run(&["gc", "--include", "snapshots"]).exits(0);
    assert_engine_tidy(&project);
}

#[test]
fn reports_and_the_commit_under_review_reach_a_container_that_has_only_busybox() {
    let project = project_on(BUSYBOX_IMAGE);
    crate::reports::check_bad_data(&project);
    crate::reports::check_against(&project);
    assert_engine_tidy(&project);
}

#[test]
fn a_private_image_is_pulled_once_with_the_users_login() {
    let (project, registry) = (project_on("unused"), Registry::start());
    let image = Variant(format!("{}/private", registry.address));
    let tasks: String = (0..4).map(|n| TASK.replace("'t'", &format!("'t{n}'"))).collect();
    let run = |image: &str| project.plan(&format!("[providers.docker]\nimage = '{image}'\n{tasks}"), &[]);
    run(&image.0).exits(1).says(["refused the login", &format!("docker login {}", registry.address)]);

    project.write("../home/.docker/config.json", registry.login());
    run(&format!("{}/unknown:1", registry.address)).exits(1).says(["there is no image", "/unknown:1"]);
    run(&image.0).exits(0);
    assert_eq!((registry.pulls(), project.branches().len()), (1, 4));

    docker(&format!("docker rmi {}", image.0));
    project.write("../home/.docker/config.json", r#"{"credsStore": "test"}"#);
    project.write(
        "../bin/docker-credential-test",
        "#!/bin/sh\ncat >/dev/null; echo '{\"Username\": \"tester\", \"Secret\": \"dummy-password\"}'",
    );
    project.sh("chmod +x ../bin/*");
    let ran = Ran::from(crate::agents::with_own_programs(&project, &["run", "../plan.toml"]).env("RUST_LOG", "trace"))
        .exits(0);
    assert!(registry.pulls() == 2 && !ran.stderr().contains("dummy-password"));
    assert_engine_tidy(&project);
}

#[test]
fn the_daemon_is_found_as_the_docker_cli_finds_it() {
    let project = project_on(BUSYBOX_IMAGE);
    project.sh("rm -r ~/.config");
    let list = |variables: &[(&str, &str)]| {
        Ran::from(project.cli(&["ws", "ls", "--provider", "docker"]).envs(variables.iter().copied()))
    };
    let nowhere = format!("unix://{}/nowhere.sock", project.top().display());
    project.sh(&format!("docker context create real --docker host={}; docker context create gone --docker host={nowhere}; docker context use gone", engine()));
    list(&[]).exits(1).says(["there is no Docker daemon at", "nowhere.sock (from the Docker context `gone`)"]);
    list(&[("DOCKER_CONTEXT", "real")]).exits(0);
    list(&[("DOCKER_CONTEXT", "typo")]).exits(1).says(["context `typo` does not exist"]);
    list(&[("DOCKER_HOST", &engine())]).exits(0);
    Ran::from(project.cli(&["run", "--shell", "true"]).env("DOCKER_HOST", &nowhere))
        .exits(2)
        .says(["from DOCKER_HOST"]);
    project
        .plan(&format!("[providers.docker]\nhost = '{nowhere}'\n{TASK}"), &[])
        .exits(2)
        .says(["plan.toml:2:1", "your own"]);
    project.sh("test ! -e .git/sandfan");
}

#[test]
fn a_denied_socket_says_how_to_get_access() {
    let project = Project::new();
    let socket = project.top().join("docker.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o000)).unwrap();
    project.sh(&format!("chmod 755 $TOP; ln {SANDFAN} ../sandfan || cp {SANDFAN} ../sandfan"));
    let mut check = project.command(project.top().join("sandfan"));
    check
        .args(["conformance", "--provider", "docker"])
        .current_dir(project.home())
        .env("DOCKER_HOST", format!("unix://{}", socket.display()));
    // Nothing is denied to root.
    if socket.metadata().unwrap().uid() == 0 {
        check.uid(65534).gid(65534);
    }
    Ran::from(&mut check).exits(2).says(["is denied", "`docker` group"]);
}

#[test]
fn an_image_without_git_or_a_shell_is_named_with_the_fix() {
    let project = project_on("unused");
    for (damage, missing) in [("rm /usr/bin/git", "no `git`"), ("rm /bin/sh", "no /bin/sh")] {
        let image = Variant::new(damage);
        project
            .plan(&format!("[providers.docker]\nimage = '{}'\n{TASK}", image.0), &[])
            .exits(1)
            .says([&image.0, missing, "choose"]);
    }
    assert_engine_tidy(&project);
}

#[test]
fn running_out_of_memory_is_reported_as_such_and_the_work_is_saved() {
    let project = project_on(GNU_IMAGE);
    let plan = "[[task]]\nid = 't'\nmemory = '128MiB'\nrun = 'echo x >x; python3 -c \"b\\\"x\\\" * 2**30\"'";
    assert_eq!(project.plan(plan, &[]).exits(1).tasks("error"), json!(["out of memory"]));
    assert_eq!(project.changed("agent/shell/t"), ["x"]);
    assert_engine_tidy(&project);
}

#[test]
fn a_sandbox_that_lies_harms_nothing_on_the_host() {
    let project = project_on(BUSYBOX_IMAGE);
    let commit = |name| {
        format!(
            r#"blob=$(echo evil | git hash-object -w --stdin); inner=$(printf "100755 blob $blob\tx\n" | git mktree)
            tree=$(printf "040000 tree $inner\t{name}\n" | git mktree); git update-ref HEAD $(git commit-tree -p HEAD -m evil $tree)"#
        )
    };
    let fake = |verb, answer| {
        format!(
            r#"printf '%s\n' '#!/bin/sh' 'case "$*" in *{verb}*) {answer} ;; *) exec /git "$@" ;; esac' >/fake; chmod +x /fake; mv /usr/bin/git /git; mv /fake /usr/bin/git"#
        )
    };
    let attacks = [
        (commit(".git"), "hasDotgit"),
        (commit(".."), "hasDotdot"),
        (fake("pack-objects", "/git \"$@\" | tr a-z b-za"), "a pack that git refuses"),
        (fake("pack-objects", "/git pack-objects --stdout </dev/null"), "not whole"),
        (fake("diff-tree", r#"printf ":0 1 a b A\0%s\0-\t-\t%s\0" ../x ../x"#), "unsafe path"),
        (fake("diff-tree", r#"printf ":0 1 a b A\0%s\0-\t-\t%s\0" .git/hooks/x .git/hooks/x"#), "unsafe path"),
        (
            "git update-ref HEAD $(git commit-tree -m root HEAD^{tree}); git rev-parse HEAD >/sandfan/state/base"
                .into(),
            "another base",
        ),
    ];
    let host = "find $TOP -type f ! -path '*/.git/sandfan/*' ! -name plan.toml | sort | xargs cksum";
    let before = project.sh(host);
    let plan: String = attacks
        .iter()
        .enumerate()
        .map(|(n, (attack, _))| format!("[[task]]\nid = 't{n}'\nrun = '''echo work >work; {attack}'''\n"))
        .collect();
    let errors = project.plan(&plan, &[]).exits(1).tasks("error");
    (0..attacks.len()).for_each(|n| drop(project.run(&["ws", "destroy", &format!("t{n}"), "--discard"])));
    for (n, (_, complaint)) in attacks.iter().enumerate() {
        assert!(
            errors[n].as_str().is_some_and(|error| error.contains(complaint) && error.contains("is kept")),
            "{n}: {}",
            errors[n]
        );
    }
    assert_eq!(project.sh(host), before);
    assert_engine_tidy(&project);
}

#[test]
fn a_task_that_wrecks_its_container_is_saved_all_the_same() {
    let project = project_on(BUSYBOX_IMAGE);
    let tasks = [
        ("full", "while (sleep 600 &); do :; done"),
        ("stuck", "exec 2>&-; while :; do (sleep 600 &) || exec sleep 600; done"),
        ("killer", "kill -KILL -1; sleep 600"),
    ];
    let plan: String = tasks
        .map(|(id, run)| format!("[[task]]\nid = '{id}'\nrun = 'echo work >work; {run}'\ntimeout = '3s'\n"))
        .concat();
    project.plan(&format!("[providers.docker]\npids = 64\n{plan}"), &[]).exits(1);
    assert_eq!(tasks.map(|(id, _)| project.changed(&format!("agent/shell/{id}"))), [["work"]; 3]);
    assert_engine_tidy(&project);
}

#[test]
fn set_up_runs_once_for_all_tasks_and_later_runs() {
    check_shared_set_up_on(BUSYBOX_IMAGE);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn set_up_runs_once_also_on_gnu_tools() {
    check_shared_set_up_on(GNU_IMAGE);
}

fn check_shared_set_up_on(image: &str) {
    let project = project_on(image);
    project.sh("echo \"include = ['.env']\" >>sandfan.toml");
    sandfan_testkit::check_shared_set_up(&project, |args| project.cli(args));
    assert_engine_tidy(&project);
}

#[test]
fn set_up_that_no_snapshot_can_stand_for_runs_in_each_workspace() {
    let project = project_on(GNU_IMAGE);
    let task = |id, prepare| {
        format!("[[task]]\nid = '{id}'\nprepare = {prepare:?}\nrun = 'pgrep sleep -a | grep 77 || test -s made'\n")
    };
    let plan = task("server", "sleep 777 &")
        + &task("orphan", "env -i setsid sleep 778 &")
        + &task("named", "echo $SANDFAN_TASK >made")
        + &task("git", "git config my.key 1; echo x >made")
        + &task("secret", "env | grep canary >made")
        + "env.MY_TOKEN = 'canary-value'\n";
    project.sh("echo 'printf %s $SANDFAN_TASK >made' >set-up.sh; commit_all script");
    project.plan(&task("script", "sh ./set-up.sh"), &[]).exits(0);
    project.plan(&plan, &[]).exits(0).says([
        "leaves a process running",
        "git's own state",
        "none of the task's secrets",
    ]);
    assert_engine_tidy(&project);
}

#[test]
fn a_runner_that_is_killed_during_shared_set_up_leaves_nothing_after_resume() {
    let project = project_on(BUSYBOX_IMAGE);
    project.write("../plan.toml", format!("{TASK}prepare = 'sleep 2; touch made'\n"));
    let mut runner = project.spawn(&["run", "../plan.toml"]);
    let scaffold = || project.sh("grep -ho 'ws-[0-9a-f-]*' .git/sandfan/workspaces/*.json 2>/dev/null || :");
    sandfan_testkit::wait_until("it has a container", || {
        !scaffold().is_empty() && docker("docker ps --format '{{.Names}}'").lines().any(|name| name == scaffold())
    });
    let id = scaffold();
    runner.kill().and_then(|()| runner.wait()).unwrap();
    project.run(&["resume"]).exits(0);
    assert_eq!(
        (project.branches(), project.changed("agent/shell/t")),
        (vec!["agent/shell/t".into()], vec!["x".into()])
    );
    project.run(&["gc", "--include", "snapshots"]).exits(0);
    assert_eq!(docker(&format!("docker ps -aq -f label=sandfan.workspace={id}")), "");
}
