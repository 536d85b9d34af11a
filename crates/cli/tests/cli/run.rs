//! The main job: tasks in, branches out.

use sandfan_testkit::{Project, Ran};
use serde_json::json;

use crate::{Sandfan, finish};

const CHECKOUT: &str = "git --no-optional-locks status --porcelain --ignored; git stash list; git worktree list
    cat .git/HEAD .git/config .git/index | cksum; git ls-files -coz | xargs -0 cat | cksum";

#[test]
fn eight_tasks_give_eight_branches_and_leave_a_large_dirty_checkout_alone() {
    let project = Project::new();
    (0..3000).for_each(|n| project.write(&format!("src/{}/{n}.txt", n % 50), format!("{n}\n")));
    project.sh("commit_all many; echo staged >>src/1/1.txt; git add -u; echo unstaged >>README; echo new >untracked");
    let before = project.sh(CHECKOUT);
    let lines: Vec<_> = (0..8).map(|n| format!("echo {n} >>src/{n}/{n}.txt")).collect();
    let args: Vec<_> = ["run", "--json", "--shell"].into_iter().chain(lines.iter().map(String::as_str)).collect();
    let ran = project.run(&args).exits(0);

    assert_eq!(ran.stderr().matches("uncommitted changes").count(), 1);
    for (n, branch) in ran.tasks("branch").as_array().unwrap().iter().enumerate() {
        let change = project.sh(&format!("git diff --numstat main {}", branch.as_str().unwrap()));
        assert_eq!(change, format!("1\t0\tsrc/{n}/{n}.txt"));
    }
    assert_eq!((project.branches().len(), project.sh(CHECKOUT)), (8, before));
    project.assert_tidy();
}

#[test]
fn two_runners_at_once_lose_no_task() {
    run_two_at_once(24);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn two_runners_at_once_lose_none_of_320_tasks() {
    run_two_at_once(160);
}

fn run_two_at_once(tasks_each: usize) {
    let project = Project::new();
    project
        .sh("git clone -q --bare . ../origin; git remote add origin ../origin; git fetch -q; touch .git/config.lock");
    let runners = ["a", "b"].map(|side| {
        let plan: String =
            (0..tasks_each).map(|n| format!("[[task]]\nid = '{side}{n}'\nrun = 'echo {n} >{side}{n}'\n")).collect();
        project.write(&format!("../{side}.toml"), plan);
        project.spawn(&["run", &format!("../{side}.toml"), "-j", "32", "--base", "origin/main", "--json"])
    });
    std::thread::scope(|scope| {
        runners.map(|runner| scope.spawn(|| finish(runner).exits(0))).map(|ran| ran.join().unwrap())
    });
    assert_eq!(project.branches().len(), 2 * tasks_each);
    assert_eq!(
        project.sh("git fsck --no-dangling; git log --all --not main --format= --name-only | sort -u | wc -l"),
        (2 * tasks_each).to_string()
    );
    project.assert_tidy();
}

#[test]
fn the_json_has_the_fixed_fields_and_status_repeats_it() {
    let project = Project::new();
    let ran = project.run(&["run", "--json", "--shell", "echo x >x", "true", "exit 3"]).exits(1);
    assert_eq!(ran.tasks("id"), json!(["echo-x-x", "true", "exit-3"]));
    assert_eq!(ran.tasks("status"), json!(["succeeded", "succeeded", "failed"]));
    assert_eq!(ran.tasks("provider"), json!(["worktree", "worktree", "worktree"]));
    assert_eq!(ran.tasks("branch"), json!(["agent/shell/echo-x-x", null, null]));
    assert_eq!(ran.tasks("commit"), json!([project.sh("git rev-parse agent/shell/echo-x-x"), null, null]));
    assert_eq!(ran.tasks("exit_code"), json!([0, 0, 3]));
    assert_eq!(ran.tasks("error"), json!([null, null, "exit code 3"]));
    assert_eq!(project.run(&["status", "--json"]).exits(0).json(), ran.json());
    project.run(&["run", "--shell", "true"]).exits(0);
    assert_eq!(project.run(&["status", ran.json()["run"].as_str().unwrap(), "--json"]).json(), ran.json());
}

#[test]
fn the_diff_applies_and_the_raw_log_is_exact() {
    let project = Project::new();
    let script = r"printf 'a\000\377\r\n' | tee binary; printf 'crlf\r\n' >>README; echo noise >&2";
    project.plan(&format!("[[task]]\nid = 'odd'\nrun = '''{script}'''"), &[]).exits(0);
    assert_eq!(project.run(&["logs", "odd", "--raw"]).exits(0).0.stdout, b"a\0\xff\r\n");
    assert_eq!(project.run(&["diff", "odd", "--json"]).json()["files"][1]["path"], "binary");
    project.write("../patch", project.run(&["diff", "odd"]).exits(0).0.stdout);
    assert_eq!(
        project.sh("git apply --index ../patch; git write-tree"),
        project.sh("git rev-parse agent/shell/odd^{tree}")
    );
}

#[test]
fn a_taken_or_blocked_branch_is_never_moved() {
    let project = Project::new();
    let plan = "[[task]]\nid = 'fix'\nrun = 'echo x >x'";
    project.sh("git branch agent/shell/fix");
    assert_eq!(project.plan(plan, &[]).exits(0).says(["is taken"]).tasks("branch"), json!(["agent/shell/fix-2"]));
    assert_eq!(project.changed("agent/shell/fix"), [""; 0]);
    project.sh("git branch -D agent/shell/fix agent/shell/fix-2; git branch agent");
    assert_eq!(project.plan(plan, &[]).exits(0).tasks("branch"), json!(["agent-shell-fix"]));
}

#[test]
fn base_and_dirty_choose_the_starting_point() {
    let project = Project::new();
    project.sh("echo second >README; commit_all second; echo dirty >README");
    for (flags, expected) in [(&[][..], "second"), (&["--base", "HEAD~"], "hello"), (&["--dirty"], "dirty")] {
        let ran = project.plan("[[task]]\nid = 'copy'\nrun = 'cp README seen'", flags).exits(0);
        assert_eq!(project.sh(&format!("git show {}:seen", ran.tasks("branch")[0])), expected);
        assert_eq!(ran.tasks("files"), json!([1]));
    }
    project.assert_tidy();
}

#[test]
fn secrets_are_masked_in_all_that_is_shown_or_stored() {
    let project = Project::new();
    let plan = r#"[[task]]
        id = "leak"
        pass_env = ["PASSED"]
        env = { MY_TOKEN = "table-secret", PLAIN = "plain-value" }
        run = 'printf "%.5s" "$PASSED"; sleep 0.2; echo "${PASSED#?????} $MY_TOKEN $PLAIN"; echo "$PASSED" >&2; exit 1'"#;
    project.write("../plan.toml", plan);
    let ran = Ran::from(project.cli(&["run", "../plan.toml"]).env("PASSED", "passed-secret").env("RUST_LOG", "trace"))
        .exits(1);
    assert_eq!(project.run(&["logs", "leak", "--raw"]).stdout(), "************* ************ plain-value\n");
    assert!(!(ran.stdout() + &ran.stderr()).contains("-secret"));
    assert_eq!(project.sh("grep -r -l -e -secret .git/sandfan || :"), "");
}

#[test]
fn only_a_worktree_inherits_the_hosts_environment() {
    let project = Project::new();
    project.write("../plan.toml", "[[task]]\nid = 'env'\nrun = 'echo \"$HOST_ONLY,$SANDFAN_TASK,$SANDFAN_RUN\"'");
    for (provider, inherited) in [("worktree", "yes"), ("reference", "")] {
        let ran =
            Ran::from(project.cli(&["run", "../plan.toml", "--json", "--provider", provider]).env("HOST_ONLY", "yes"))
                .exits(0);
        let expected = format!("{inherited},env,{}\n", ran.json()["run"].as_str().unwrap());
        assert_eq!(project.run(&["logs", "env", "--raw"]).stdout(), expected);
    }
}

#[test]
fn a_gigabyte_with_no_newline_takes_little_memory_and_costs_no_other_task() {
    let project = Project::new();
    let ran = project.plan(
        "[[task]]\nid = 'noisy'\nrun = 'head -c 1073741824 /dev/zero'
        [[task]]\nid = 'quiet'\nrun = 'echo done >done'
        [[task]]\nid = 'peak'\nafter = 'noisy'
        run = 'ps -o rss= -p $(ps -o ppid= -p $PPID)'",
        &[],
    );
    assert_eq!(ran.exits(0).tasks("files"), json!([0, 1, 0]));
    assert_eq!(project.sh("wc -c <$(echo .git/sandfan/runs/*/tasks/noisy/1/run.stdout)"), "1073741824");
    let kilobytes: u64 = project.run(&["logs", "peak", "--raw"]).stdout().trim().parse().unwrap();
    assert!(kilobytes < 100_000, "{kilobytes}");
}

#[test]
fn a_large_new_file_comes_back_beside_the_branch() {
    let project = Project::new();
    let plan = "[[task]]\nid = 'big'\nmax_file_size = '1KB'\nrun = 'mkdir out; head -c 1001 /dev/zero >out/weights; echo x >small'
        [[task]]\nid = 'next'\ncollect = 'big'\nrun = 'test -s $SANDFAN_INPUTS/big/artifacts/out/weights'";
    let ran = project.plan(plan, &[]).exits(0).says(["out/weights is too large"]);
    assert_eq!(project.changed("agent/shell/big"), ["small"]);
    assert_eq!(std::fs::read(ran.tasks("artifacts")[0][0].as_str().unwrap()).unwrap(), [0; 1001]);
}
