//! `merge`.

use rustix::process::Signal;
use sandfan_testkit::{Project, Ran, wait_until};
use serde_json::json;

use crate::{Sandfan, finish, kill_after, signal, task, until};

const CHECKOUT: &str =
    "git status --porcelain; git rev-parse HEAD; git stash list; cksum .git/index .git/config README notes";

fn into(ran: &Ran) -> String {
    ran.json()["into"].as_str().unwrap().into()
}

fn rivals() -> String {
    task("one", "echo one >README") + &task("two", "echo two >README; touch two")
}

#[test]
fn of_five_branches_three_land_two_are_explained_and_a_dirty_checkout_is_untouched() {
    let project = Project::new();
    let plan = rivals() + &task("breaks", "touch broken") + &task("docs", "touch docs") + &task("api", "touch api");
    project.plan(&plan, &[]).exits(0).says(["the branches of `one` and `two` conflict in README"]);
    project.sh("echo staged >notes; git add notes; echo edited >>notes; echo mine >>.gitignore; git status -s");
    let before = project.sh(CHECKOUT);

    let test = "touch by-product; if [ -e broken ]; then echo test_login FAILED; exit 1; fi";
    let ran = project.run(&["merge", "--verify", test, "--json"]).exits(1);
    assert_eq!(ran.tasks("status"), json!(["merged", "conflict", "rejected", "merged", "merged"]));
    assert_eq!((&ran.tasks("files")[1], &ran.tasks("conflicts_with")[1]), (&json!(["README"]), &json!(["one"])));
    assert_eq!(project.changed(&into(&ran)), ["README", "api", "docs"]);
    assert_eq!(project.sh(&format!("git rev-list --merges --count {}", into(&ran))), "3");

    let again = project.run(&["merge", "--verify", test]).exits(1).stdout();
    assert!(again.contains("conflicts with `one` in README") && again.contains("| test_login FAILED"), "{again}");
    assert!(again.ends_with(&format!("\ngit merge --ff-only {}\n", into(&ran))), "{again}");
    assert_eq!(project.sh(&format!("git rev-parse {}", into(&ran))), ran.json()["commit"]);
    assert_eq!((project.sh(CHECKOUT), project.branches().len()), (before, 6));
    assert_eq!(project.run(&["status", "--json"]).tasks("id")[4], "api");
    project.assert_tidy();
    project.sh(again.lines().last().unwrap());
}

#[test]
fn what_is_left_out_is_explained_with_no_empty_log_and_no_agent_that_the_user_lacks() {
    let project = Project::new();
    project.plan(&(rivals() + &task("breaks", "touch broken")), &[]).exits(0);
    let shown = project.run(&["merge", "--verify", "test ! -e broken"]).exits(1).says(["--resolve AGENT"]).stdout();
    assert!(shown.contains("`verify` failed") && !shown.contains("ends with"), "{shown}");
}

#[test]
fn no_git_merge_is_suggested_if_nothing_was_merged() {
    let project = Project::new();
    project.plan(&task("breaks", "touch broken"), &[]).exits(0);
    let shown = project.run(&["merge", "--verify", "test ! -e broken"]).exits(1).stdout();
    assert!(shown.contains("rejected") && !shown.contains("git merge"), "{shown}");
}

#[test]
fn a_conflict_blocks_only_its_dependants_and_order_follows_dependencies() {
    let project = Project::new();
    let plan = task("last", "touch last") + "after = 'idle'\n" + &task("idle", "true") + "after = 'two'\n";
    project.plan(&(plan + &task("builds", "echo more >>README") + "after = 'one'\n" + &rivals()), &[]).exits(0);
    for flags in [&["--into", "plain"][..], &["--into", "flat", "--squash"]] {
        let ran = project.run(&[&["merge", "--json"], flags].concat()).exits(1);
        assert_eq!(ran.tasks("id"), json!(["one", "two", "builds", "last"]));
        assert_eq!(ran.tasks("status"), json!(["merged", "conflict", "merged", "skipped"]));
        assert_eq!(project.sh(&format!("git show {}:README", into(&ran))), "one\nmore");
        assert_eq!(project.run(&[&["merge", "--json"], flags].concat()).json()["commit"], ran.json()["commit"]);
    }
    assert_eq!(project.sh("git log --format=%s flat"), "echo more >>README\necho one >README\nfirst");
}

#[test]
fn an_agent_resolves_a_conflict_and_its_result_is_checked() {
    let project = Project::new();
    let agent = |name, line| format!("[agents.{name}]\ncommand = ['sh', '-c', '{line}', '{{prompt}}']\n");
    let agents = agent("good", r#"case $0 in *README*) printf "one\ntwo\n" >README ;; esac"#) + &agent("idle", "true");
    project
        .plan(&(rivals() + "verify = 'grep two README'\n" + &agents + &agent("wrong", "echo one >README")), &[])
        .exits(0);
    project.write("sandfan.toml", agents + &agent("wrong", "echo one >README"));
    let resolve = |name| project.run(&["merge", "--resolve", name, "--json"]);
    resolve("nobody").exits(2).says(["no agent `nobody`"]);
    for (name, status, why) in
        [("idle", "conflict", "left conflict markers in README"), ("wrong", "rejected", "`verify` failed")]
    {
        let ran = resolve(name).exits(1);
        assert!(
            ran.tasks("status")[1] == status && ran.tasks("reason")[1].as_str().unwrap().contains(why),
            "{}",
            ran.json()
        );
    }
    let branch = into(&resolve("good").exits(0));
    assert_eq!(project.sh(&format!("git show {branch}:README {branch}:two")), "one\ntwo");
    assert_eq!(project.sh(&format!("git rev-parse {branch}^2")), project.sh("git rev-parse agent/shell/two"));
    assert_eq!(project.branches(), ["agent/shell/one", "agent/shell/two", "agent/wrong/resolve-two", &branch]);
    project.assert_tidy();
}

#[test]
fn a_merge_that_is_interrupted_or_killed_keeps_what_passed_and_goes_on() {
    let project = Project::new();
    project.plan(&(task("a", "touch a") + &task("b", "touch b")), &[]).exits(0);
    let test = format!("echo $SANDFAN_TASK >>$TOP/tally; [ ! -e b ] || {{ touch $TOP/waits; {}; }}", until("go"));
    let args = ["merge", "--into", "both", "--verify", &test];
    let merging = project.spawn(&args);
    wait_until("the second is tested", || project.top().join("waits").exists());
    signal(&merging, Signal::INT);
    finish(merging).exits(130);
    project.assert_tidy();
    project.sh("rm ../waits");
    kill_after(&project, project.cli(&args), &["waits"]);
    assert_eq!(project.changed("both"), ["a"]);
    project.write("../go", "");
    project.run(&args).exits(0);
    assert_eq!((project.changed("both").join(" "), project.sh("xargs <../tally")), ("a b".into(), "a b b b".into()));
    project.assert_tidy();
}

#[test]
fn the_branch_follows_head_and_a_checkout_a_bad_name_or_a_secret_is_refused() {
    let project = Project::new();
    project.sh("echo secret >.env; echo .env >.worktreeinclude");
    let plan = task("a", "touch a")
        + &task("leaks", "git add -f .env; git commit -qm oops")
        + &task("bad", "touch bad; false");
    project.plan(&plan, &[]).exits(1);
    project.run(&["merge", "--into", "main"]).exits(2).says(["is checked out"]);
    project.run(&["merge", "--into", "a..b"]).exits(2).says(["cannot be the name"]);
    project.run(&["merge", "leeks"]).exits(2).says(["did you mean `leaks`"]);
    project.run(&["merge", "a", "--verify"]).exits(2).says(["no `verify` of its own"]);
    let ran = project.run(&["merge", "--json"]).exits(1).says(["`bad` is not merged unless you name it"]);
    assert_eq!(ran.tasks("status"), json!(["merged", "rejected"]));

    project.sh("touch later; commit_all later");
    let ran = project.run(&["merge", "leaks", "bad", "--force", "--json"]).exits(0);
    assert_eq!((&ran.json()["fast_forwards"], project.changed(&into(&ran)).join(" ")), (&json!(true), "a bad".into()));
}

#[test]
fn a_repeat_brings_in_only_new_commits_that_pass() {
    let project = Project::new();
    project.plan(&task("a", "touch a"), &[]).exits(0);
    let merge = || into(&project.run(&["merge", "--verify", "test ! -e broken", "--json"]).exits(0));
    let has = |branch: String| project.sh(&format!("git ls-tree --name-only {branch} a broken fine | xargs"));
    merge();
    project.sh("touch broken; commit_all bad");
    assert_eq!(has(merge()), "a");
    project.sh("mv broken fine; commit_all good");
    assert_eq!(has(merge()), "a fine");
}

#[test]
fn an_agent_that_changes_nothing_has_resolved_nothing() {
    let project = Project::new();
    let plan = task("one", r"printf '\0one' >data") + &task("two", r"printf '\0two' >data");
    project.write("sandfan.toml", "agents.idle.command = ['true', '{prompt}']");
    project.plan(&plan, &[]).exits(0);
    assert_eq!(
        project.run(&["merge", "--resolve", "idle", "--json"]).exits(1).tasks("status"),
        json!(["merged", "conflict"])
    );
}
