//! `resume`, and what else goes on from a runner that has died.

use sandfan_testkit::{Project, Ran, wait_until};
use serde_json::json;

use crate::steering::{OBEDIENT, agent_task};
use crate::{SANDFAN, Sandfan, kill_after, orphan, task, until};

/// Works, says so, and waits for `go`.
fn slow() -> String {
    format!("echo ran >>ran; echo before; touch $TOP/$SANDFAN_TASK; {}; echo after", until("go"))
}

#[test]
fn status_tells_a_dead_runner_from_a_live_one_and_only_a_dead_one_is_replaced() {
    let project = Project::new();
    orphan(&project, &(task("a", &slow()) + &task("b", "touch b")), &["-j", "1"], &["a"]);
    let dead = project.run(&["status", "--json"]).exits(0).says(["has died", "sandfan resume"]);
    assert_eq!((&dead.json()["runner"], dead.tasks("status")), (&json!("dead"), json!(["running", "pending"])));
    assert!(project.run(&["status"]).stdout().contains("running (no runner)"));

    project.sh("rm ../plan.toml");
    project.run(&["resume", "--detach"]).exits(0);
    assert_eq!(project.run(&["status", "--json"]).json()["runner"], "live");
    project.run(&["resume"]).exits(2).says(["has a runner", "sandfan wait"]);
    project.write("../go", "");
    assert_eq!(project.run(&["wait", "--json"]).exits(0).json()["runner"], json!(null));
    assert_eq!(project.run(&["logs", "a", "--raw"]).stdout(), "before\nafter\n");
    project.run(&["resume"]).exits(0).says(["nothing is left to do"]);
    assert_eq!((project.sh("git show agent/shell/a:ran"), project.branches().len()), ("ran".into(), 2));
}

#[test]
fn a_job_that_died_with_its_machine_is_lost_with_its_work_saved() {
    let project = Project::new();
    orphan(&project, &task("a", &format!("{}; kill -KILL 0", slow())), &[], &["a"]);
    project.write("../go", "");
    let ran = project.run(&["resume", "--json"]).exits(1);
    assert_eq!((ran.tasks("error_kind"), project.sh("git show agent/shell/a:ran")), (json!(["lost"]), "ran".into()));
    project.assert_tidy();
}

#[test]
fn only_what_did_not_succeed_is_run_again_and_its_earlier_work_stays() {
    let project = Project::new();
    let counted = |id, line: &str| task(id, &format!("echo {id} >>$TOP/tally; {line}"));
    let plan = counted("good", "touch good")
        + &counted("flaky", "echo try; test -e $TOP/fixed && touch whole || { touch half; false; }")
        + &counted("later", "test -e whole && touch later")
        + "after = 'flaky'\n";
    project.plan(&plan, &["-j", "1"]).exits(1);
    project.run(&["resume"]).exits(1);
    project.write("../fixed", "");
    let ran = project.run(&["resume", "--failed", "--json"]).exits(0).says(["agent/shell/flaky-attempt-1"]);
    assert_eq!(
        (ran.tasks("attempt"), project.sh("xargs <../tally")),
        (json!([1, 2, 1]), "good flaky flaky later".into())
    );
    let changed =
        ["flaky", "flaky-attempt-1", "later"].map(|name| project.changed(&format!("agent/shell/{name}")).join(" "));
    assert_eq!(changed, ["whole", "half", "later whole"]);
    for attempt in ["1", "2"] {
        assert_eq!(project.run(&["logs", "flaky", "--raw", "--attempt", attempt]).stdout(), "try\n");
    }
    project.assert_tidy();
}

#[test]
fn a_torn_last_line_loses_nothing() {
    for cut in [1, 9, 40] {
        let project = Project::new();
        orphan(&project, &(task("a", &slow()) + "prepare = 'touch by-product'\n"), &[], &["a"]);
        project.sh(&format!("f=$(echo .git/sandfan/runs/*/journal.jsonl); head -c $(($(wc -c <$f) - {cut})) $f >../torn; cp ../torn $f; touch ../go"));
        project.run(&["resume"]).exits(0);
        assert_eq!(
            (project.changed("agent/shell/a"), project.sh("git show agent/shell/a:ran")),
            (vec!["ran".into()], "ran".into())
        );
        assert_eq!(project.run(&["logs", "a", "--raw"]).stdout(), "before\nafter\n");
        assert_eq!(project.run(&["status", "--json"]).tasks("status"), json!(["succeeded"]));
        project.assert_tidy();
    }
}

#[test]
fn a_full_disk_loses_nothing_and_the_run_goes_on_once_there_is_room() {
    let project = Project::new();

    let fill = format!(
        "seq 50000 >work; head -c 9000000 /dev/zero >{:?}; printf %50000s . | tr ' ' '\\0'",
        project.top().join("small/filler")
    );
    let plan =
        task("first", "touch first") + &task("filler", &fill) + "after = 'first'\n" + &task("last", "touch last");
    project.write("../plan.toml", format!("defaults.provider = 'reference'\n{plan}after = 'filler'\n"));
    let script = format!(
        "git clone -q . ../small/repo; cd ../small/repo; ! {SANDFAN} run $TOP/plan.toml >&2; git branch --list 'agent/*'
        rm ../filler; {SANDFAN} resume >&2; git ls-tree --name-only agent/shell/last | xargs
        {SANDFAN} logs filler --raw | wc -c; {SANDFAN} ws ls --provider reference | wc -l"
    );
    let mut confined = project.command("bwrap");
    confined
        .args(sandfan_testkit::bind_host_files())
        .args(["--size", "4000000", "--tmpfs"])
        .arg(project.top().join("small"));
    let ran = Ran::from(confined.args(["sh", "-ec", &script])).exits(0).says(["No space left", "sandfan resume"]);
    assert_eq!(ran.stdout(), "  agent/shell/first\n.gitignore README first last work\n50000\n1\n");
}

#[test]
fn a_save_that_failed_is_tried_again_and_nothing_is_run_again() {
    let project = Project::new();
    let damage = "echo ran >>ran; echo garbage >$(git rev-parse --git-path index)";
    project
        .plan(&(task("a", damage) + "verify = 'test -e ran'\n" + &task("b", "touch b") + "after = 'a'"), &[])
        .exits(1);
    project.run(&["ws", "exec", "a", "--", "sh", "-c", "rm $(git rev-parse --git-path index)"]).exits(0);
    project.run(&["resume"]).exits(0);
    assert_eq!(project.sh("git show agent/shell/b:ran"), "ran");
    project.assert_tidy();
}

#[test]
fn a_secret_must_be_there_again_and_stays_masked_across_the_kill() {
    let project = Project::new();
    let line = format!("printf dummy-; touch $TOP/a; {}; echo value $MY_TOKEN", until("go"));
    project.write("../plan.toml", task("a", &line) + "pass_env = 'MY_TOKEN'");
    let with_secret = |args: &[&str]| {
        let mut command = project.cli(args);
        command.env("MY_TOKEN", "dummy-value");
        command
    };
    kill_after(&project, with_secret(&["run", "../plan.toml"]), &["a"]);
    project.write("../go", "");
    project.run(&["resume"]).exits(2).says(["MY_TOKEN is not set"]);
    Ran::from(&mut with_secret(&["resume"])).exits(0);
    assert_eq!(project.run(&["logs", "a", "--raw"]).stdout(), "*********** ***********\n");
}

#[test]
fn messages_outlast_their_runner_and_one_resumes_its_run() {
    let project = Project::new();
    let plan =
        agent_task("t", &format!("touch 1 $TOP/t; {}", until("go"))) + &task("other", "touch x") + "after = 't'\n";
    project.write("../plan.toml", plan + OBEDIENT);
    let mut runner = project.spawn(&["run", "../plan.toml"]);
    wait_until("the agent is at work", || project.top().join("t").exists());
    project.run(&["send", "t", "$ echo once >>2"]).exits(0);
    runner.kill().and_then(|()| runner.wait()).unwrap();
    project.run(&["send", "t", "and be brief", "--detach"]).exits(0);
    project.write("../go", "");
    project.run(&["wait"]).exits(0);
    assert_eq!(
        (project.changed("agent/shell/other").join(" "), project.sh("git show agent/mine/t:2")),
        ("1 2 x".into(), "once".into())
    );
    assert!(project.sh("cat ../prompt").ends_with("$ echo once >>2\n\nand be brief"));
}

#[test]
fn a_message_that_a_failed_task_had_yet_to_get_is_a_follow_up() {
    for args in [&["resume"][..], &["send", "other", "$ true"]] {
        let project = Project::new();
        project.plan(&(agent_task("t", "touch first; false") + &agent_task("other", "true") + OBEDIENT), &[]).exits(1);
        // As if a runner had died between taking the message and reopening the task.
        project.write(
            "../line",
            json!({ "at": 1, "event": "message", "task": "t", "text": "$ touch second" }).to_string(),
        );
        project.sh("cd .git/sandfan/runs/*/; { cat $TOP/line; echo; } >>journal.jsonl");
        project.run(args).exits(0);
        assert_eq!(project.branches(), ["agent/mine/t"], "{args:?}");
        assert_eq!(project.changed("agent/mine/t"), ["first", "second"]);
        project.assert_tidy();
    }
}

#[test]
fn cancel_gives_a_dead_run_up_and_saves_its_work() {
    let project = Project::new();
    orphan(
        &project,
        &(task("a", &slow()) + &task("b", &slow()) + &task("c", "true") + "after = 'a'"),
        &[],
        &["a", "b"],
    );
    assert_eq!(
        project.run(&["cancel", "b", "--json"]).exits(0).tasks("status"),
        json!(["running", "cancelled", "pending"])
    );
    let ran = project.run(&["cancel", "--json"]).exits(0);
    assert_eq!(
        (ran.tasks("branch"), &ran.json()["ended"]),
        (json!(["agent/shell/a", "agent/shell/b", null]), &json!(true))
    );
    project.assert_tidy();
}

#[test]
fn a_base_with_uncommitted_changes_outlives_a_git_gc() {
    let project = Project::new();
    project.write("dirty", "");
    orphan(&project, &(task("a", &slow()) + &task("b", "test -e dirty")), &["--dirty", "-j", "1"], &["a"]);
    project.run(&["cancel", "a"]).exits(0);
    project.sh("git branch -qD agent/shell/a; rm dirty; git gc -q --prune=now");
    assert_eq!(project.run(&["resume", "--json"]).exits(1).tasks("status"), json!(["cancelled", "succeeded"]));
    project.assert_tidy();
}

#[test]
fn a_follow_up_outlives_the_sweep_of_its_tasks_last_workspace() {
    let project = Project::new();
    project.plan(&(OBEDIENT.to_owned() + &agent_task("a", "touch first")), &["--keep"]).exits(0);
    // As if the runner had died just before it removed the workspace.
    project.sh(r#"f=$(echo .git/sandfan/runs/*/plan.json); sed 's/"keep": *true/"keep":false/' $f >../edited; cp ../edited $f"#);
    let ran = project.run(&["send", "a", "$ sleep 1; touch second", "--json"]).exits(0);
    assert_eq!(
        (ran.tasks("status"), project.changed("agent/mine/a")),
        (json!(["succeeded"]), vec!["first".into(), "second".into()])
    );
    project.sh("! grep cancelled .git/sandfan/runs/*/journal.jsonl");
    project.assert_tidy();
}

#[test]
fn one_damaged_workspace_is_kept_and_holds_up_no_other() {
    for damage in [": >.git/sandfan/workspaces/$id.json", "rm .git/sandfan/worktrees/$id/ready"] {
        let project = Project::new();
        orphan(&project, &(task("a", &slow()) + &task("b", &slow())), &[], &["a", "b"]);
        let id = project.run(&["status", "--json"]).tasks("workspace")[0].clone();
        project.sh(&format!("id={id}; {damage}; touch ../go"));
        assert_eq!(project.run(&["resume", "--json"]).exits(1).tasks("status"), json!(["failed", "succeeded"]));
        project.run(&["gc", "--include", "kept"]).exits(1);
        assert_eq!(project.sh("cat .worktrees/shell-a/ran"), "ran");
    }
}
