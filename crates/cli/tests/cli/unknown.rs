//! What cannot be shown to be saved is never removed, and trouble on the host changes no verdict.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use sandfan_testkit::{Project, Ran, wait_until};
use serde_json::json;

use crate::{SANDFAN, Sandfan, finish, orphan, task, until};

fn busy() -> String {
    task("t", &format!("echo precious >work; touch $TOP/started; {}", until("go")))
}

/// Runs a script in a namespace in which the repository is on a disk of 8 MiB.
fn on_a_small_disk(project: &Project, script: &str) -> String {
    let mount = "mkdir ../small; mount -t tmpfs -o size=8m small ../small; cp -a . ../small/repo; cd ../small/repo";
    let mut unshare = project.command("unshare");
    unshare.args(["-rm", "sh", "-ec", &format!("{mount}\n{script}")]).env("SANDFAN", SANDFAN);
    Ran::from(&mut unshare).exits(0).stdout()
}

#[test]
fn whichever_line_of_the_journal_is_damaged_the_work_is_saved_or_left() {
    for line in 1.. {
        let project = Project::new();
        orphan(&project, &busy(), &[], &["started"]);
        let lines = project
            .sh(&format!("cd .git/sandfan/runs/*; sed -i.bak '{line}s/^./#/' journal.jsonl; wc -l <journal.jsonl"));
        project.run(&["gc"]);
        assert_eq!(project.sh("git show agent/shell/t:work || cat .worktrees/*/work"), "precious", "line {line}");
        if lines == line.to_string() {
            break;
        }
    }
}

#[test]
fn a_copy_of_the_repository_leaves_the_originals_workspaces_alone() {
    let project = Project::new();
    orphan(&project, &busy(), &[], &["started"]);
    project.sh("cp -a . ../copy");
    for command in [&["gc"][..], &["ws", "destroy", "t"]] {
        project.cli(command).current_dir(project.top().join("copy")).output().unwrap();
    }
    project.write("../go", "");
    project.run(&["resume"]).exits(0);
    assert_eq!(project.changed("agent/shell/t"), ["work"]);
}

#[test]
fn a_repository_that_is_moved_during_a_run_loses_nothing() {
    let project = Project::new();
    project.write("../plan.toml", busy());
    let run = project.spawn(&["run", "../plan.toml"]);
    wait_until("the task runs", || project.top().join("started").exists());
    project.sh("touch ../go.soon; mv ../repo ../moved; mv ../go.soon ../go");
    finish(run).exits(1);
    Ran::from(project.cli(&["gc", "--include", "kept"]).current_dir(project.top().join("moved"))).exits(1);
    std::fs::rename(project.top().join("moved"), project.root()).unwrap();
    project.run(&["gc", "--include", "kept"]).exits(0);
    assert_eq!(project.sh("git show agent/shell/t:work"), "precious");
}

#[test]
fn what_a_run_needs_outlasts_deleted_branches_and_a_prune() {
    let project = Project::new();
    project.sh("git switch -qc topic; touch base; commit_all base");
    let plan =
        task("first", "touch first") + &busy() + &task("last", "ls base first work >seen") + "after = ['first', 't']";
    orphan(&project, &plan, &["-j", "1"], &["started"]);
    project.sh("git switch -q main; git branch -qD topic agent/shell/first
        git reflog expire --expire=now --all; git gc -q --prune=now; touch ../go");
    project.run(&["resume"]).exits(0);
    assert_eq!(project.sh("git show agent/shell/last:seen"), "base\nfirst\nwork");
    project.assert_tidy();
}

#[test]
fn a_workspace_that_another_account_cannot_see_is_not_forgotten() {
    let project = Project::new();
    let use_root = |root: &str| project.write("sandfan.toml", format!("providers.reference.root = '~/../{root}'"));
    use_root("one");
    project.run(&["ws", "create", "--provider", "reference", "--name", "w"]).exits(0);
    project.run(&["ws", "exec", "w", "--", "touch", "work"]).exits(0);
    use_root("other");
    project.run(&["gc", "--include", "manual"]).exits(1);
    project.run(&["ws", "destroy", "w"]).exits(1).says(["another key, account, daemon or host"]);
    use_root("one");
    project.run(&["ws", "destroy", "w"]).exits(0);
    assert_eq!(project.changed("agent/shell/w"), ["work"]);
}

#[test]
fn time_for_which_the_runner_is_suspended_is_not_idleness() {
    let project = Project::new();
    let chatty = task("t", "touch $TOP/started$N; until [ -e $TOP/go ]; do echo working; sleep 0.1; done");
    project.write("../plan.toml", chatty + "idle_timeout = '3s'\nmatrix.N = ['1', '2', '3']");
    let run = project.spawn(&["run", "../plan.toml"]);
    wait_until("all run", || (1..=3).all(|number| project.top().join(format!("started{number}")).exists()));
    for (signal, seconds) in [(Signal::STOP, 4), (Signal::CONT, 1)] {
        kill_process(Pid::from_child(&run), signal).unwrap();
        std::thread::sleep(Duration::from_secs(seconds));
    }
    project.write("../go", "");
    finish(run).exits(0);
}

#[test]
fn a_task_whose_disk_was_full_succeeds_only_with_a_whole_log() {
    let project = Project::new();
    let work =
        "touch work; cat /dev/zero >$TOP/small/ballast; seq 30000; sleep 1; rm $TOP/small/ballast; seq 30001 60000";
    project.write("../plan.toml", task("t", work));
    let script = r#"if "$SANDFAN" run $TOP/plan.toml >/dev/null; then "$SANDFAN" logs t --raw | wc -l; else echo failed; fi
        git diff --name-only main agent/shell/t"#;
    let said = on_a_small_disk(&project, script);
    assert!(["60000\nwork\n", "failed\nwork\n"].contains(&said.as_str()), "{said}");
}

#[test]
fn a_copy_to_a_full_disk_leaves_the_old_file_on_either_side() {
    let script = r#"head -c 9000000 /dev/urandom >$TOP/large; echo old >old
        "$SANDFAN" ws create --name near >/dev/null; "$SANDFAN" ws cp $TOP/large near:README && exit 1
        "$SANDFAN" ws cp near:$TOP/large old && exit 1
        "$SANDFAN" ws cp near:README -; cat old; "$SANDFAN" ws diff near"#;
    let said = on_a_small_disk(&Project::new(), script);
    assert_eq!(said, "hello\nold\n");
}

#[test]
fn every_report_that_is_accepted_is_kept() {
    let project = Project::new();
    let flood = "text=$(head -c 120000 /dev/zero | tr '\\0' x); count=0
        while sandfan-report report --title $text --body $text; do count=$((count + 1)); done; echo $count >accepted";
    let ran = project.plan(&task("t", flood), &[]).exits(0);
    let accepted: u64 = project.sh("git show agent/shell/t:accepted").parse().unwrap();
    assert!(accepted > 100);
    assert_eq!(ran.tasks("reports"), json!([accepted]));
}
