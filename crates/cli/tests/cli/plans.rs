//! What each key of a plan does.

use sandfan_testkit::{Project, Ran};
use serde_json::json;

use crate::Sandfan;

fn task(id: &str, run: &str, more: &str) -> String {
    format!("[[task]]\nid = '{id}'\nrun = '''{run}'''\n{more}\n")
}

#[test]
fn the_readmes_demo_gives_the_same_trees_on_both_providers() {
    let demo = include_str!("../../../../examples/plans/demo.toml");
    let trees = ["worktree", "reference"].map(|provider| {
        let project = Project::new();
        project.plan(demo, &["--provider", provider]).exits(0).says(["[report] summary/status:succeeded"]);
        assert_eq!(project.changed("agent/shell/summary"), ["FILES.txt", "LATEST.txt", "SUMMARY.txt"]);
        project.assert_tidy();
        project.sh("git for-each-ref --format='%(refname) %(tree)' refs/heads")
    });
    assert_eq!(trees[0], trees[1]);
}

#[test]
fn a_task_starts_as_soon_as_its_own_dependencies_end() {
    let plan = [
        task("slow", "until [ -e $TOP/go ]; do sleep 0.05; done", "timeout = '60s'"),
        task("quick", "echo x >x", ""),
        task("idle", "true", "after = ['quick']"),
        task("next", "test -e x && touch $TOP/go", "after = ['idle']"),
    ];
    let ran = Project::new().plan(&plan.concat(), &[]).exits(0);
    assert_eq!(ran.tasks("branch"), json!([null, "agent/shell/quick", null, null]));
}

#[test]
fn a_failure_skips_what_comes_after_it_and_nothing_else() {
    let project = Project::new();
    let plan = [
        task("bad", "echo half >half; exit 1", ""),
        task("child", "true", "after = ['bad']"),
        task("grandchild", "true", "after = ['child']"),
        task("other", "echo x >x", ""),
        task(
            "look",
            "test ! -e half; cat $SANDFAN_INPUTS/*/status; git apply $SANDFAN_INPUTS/bad/patch",
            "collect = ['bad', 'child']",
        ),
    ];
    let ran = project.plan(&plan.concat(), &[]).exits(1);
    assert_eq!(ran.tasks("status"), json!(["failed", "skipped", "skipped", "succeeded", "succeeded"]));
    assert_eq!(project.run(&["logs", "look", "--raw"]).stdout(), "failed\nskipped\n");
    assert_eq!([project.changed("agent/shell/bad"), project.changed("agent/shell/look")], [["half"], ["half"]]);
    project.assert_tidy();
}

#[test]
fn dependencies_that_conflict_fail_the_task_and_name_the_files() {
    let plan =
        [task("a", "echo a >README", ""), task("b", "echo b >README", ""), task("c", "true", "after = ['a', 'b']")];
    let ran = Project::new().plan(&plan.concat(), &[]).exits(1).says(["`b`", "`a`", "conflict in README"]);
    assert_eq!(ran.tasks("status"), json!(["succeeded", "succeeded", "failed"]));
}

#[test]
fn prepare_and_verify_decide_the_outcome_but_stay_off_the_branch() {
    let project = Project::new();
    let plan = [
        task("good", "cp installed work", "prepare = 'echo x >installed; echo x >>README'\nverify = 'cp work report'"),
        task("rejected", "echo x >work", "verify = 'echo tests failed; exit 4'"),
        task("unprepared", "echo x >work", "prepare = 'echo x >installed; exit 5'"),
    ];
    let ran = project.plan(&plan.concat(), &[]).exits(1);
    assert_eq!(ran.tasks("error"), json!([null, "`verify` failed: exit code 4", "`prepare` failed: exit code 5"]));
    assert_eq!(project.branches(), ["agent/shell/good", "agent/shell/rejected"]);
    assert_eq!(project.changed("agent/shell/good"), ["work"]);
    assert_eq!(project.run(&["logs", "rejected"]).stdout(), "[verify] tests failed\n");
}

/// Each task notes how many run beside it, and waits until `expected` have started.
fn most_at_once(config: &str, flags: &[&str], expected: usize) -> usize {
    let project = Project::new();
    project.sh("mkdir ../running ../started");
    let run = format!(
        "touch $TOP/running/$SANDFAN_TASK $TOP/started/$SANDFAN_TASK; until [ $(ls $TOP/started | wc -l) -ge {expected} ]; do sleep 0.05; done
        sleep 0.3; ls $TOP/running | wc -l >>$TOP/counts; rm $TOP/running/$SANDFAN_TASK"
    );
    let tasks: String = (0..expected + 3).map(|n| task(&format!("t{n}"), &run, "timeout = '60s'")).collect();
    project.plan(&format!("{config}\n{tasks}"), flags).exits(0);
    project.sh("sort -n ../counts | tail -n 1").parse().unwrap()
}

#[test]
fn limits_on_parallel_tasks_hold() {
    assert_eq!(most_at_once("", &[], 8), 8);
    assert_eq!(most_at_once("max_parallel = 5", &["-j", "2"], 2), 2);
    assert_eq!(most_at_once("[providers.worktree]\nmax_parallel = 3", &["-j", "6"], 3), 3);
    assert_eq!(most_at_once("[providers.worktree]\nmax_parallel = 10", &[], 10), 10);
}

#[test]
fn later_sources_win_key_by_key() {
    let project = Project::new();
    project.write(
        "../home/.config/sandfan/config.toml",
        "[defaults.env]\nA = 'user'\nB = 'user'\nC = 'user'\nD = 'user'\n[providers.mine]\nkind = 'worktree'",
    );
    project.write("sandfan.toml", "[defaults]\nenv = { B = 'repo', C = 'repo', D = 'repo' }\nprovider = 'mine'\n[providers.mine]\ndir = '~/trees'");
    let plan = "[defaults.env]\nC = 'plan'\nD = 'plan'\n".to_owned()
        + &task("t", "echo $A $B $C $D ${PWD#$TOP}", "env = { D = 4 }");
    assert_eq!(project.plan(&plan, &[]).exits(0).tasks("provider"), json!(["mine"]));
    assert_eq!(project.run(&["logs", "t", "--raw"]).stdout(), "user repo plan 4 /home/trees/shell-t\n");
}

#[test]
fn a_plan_may_come_on_stdin_with_a_mark_and_carriage_returns() {
    let project = Project::new();
    project.write(
        "../plan",
        format!("\u{feff}version = 1\n{}", task("t", "\ncd .\necho x >x\n", "")).replace('\n', "\r\n"),
    );
    Ran::from(project.cli(&["run", "-"]).stdin(std::fs::File::open(project.top().join("plan")).unwrap())).exits(0);
    assert_eq!(project.changed("agent/shell/t"), ["x"]);
}

#[test]
fn a_dry_run_starts_nothing() {
    let project = Project::new();
    let ran =
        project.plan(&(task("a", "touch $TOP/ran", "") + &task("b", "true", "after = 'a'")), &["--dry-run"]).exits(0);
    assert_eq!(ran.tasks("waits_for"), json!([[], ["a"]]));
    project.sh("test ! -e ../ran && test ! -e .git/sandfan");
}
