//! `requires`, `local_only`, `retries` and `fallback`. The clouds' own tests have providers that fail.

use sandfan_testkit::Project;
use serde_json::json;

use crate::{Sandfan, task};

/// Nothing listens at either address, and nothing here goes to them.
const PROVIDERS: &str = "[providers.zone]\nkind = 'modal'\n[providers.box]\nkind = 'docker'\n\
                         [providers.lab]\nkind = 'ssh'\nhost = '127.0.0.1'\nport = 1\n";

fn needing(keys: &[&str]) -> String {
    keys.iter().enumerate().map(|(index, keys)| task(&format!("t{index}"), "true") + keys + "\n").collect()
}

#[test]
fn a_task_gets_the_first_provider_that_has_what_it_requires() {
    let project = Project::new();
    let tasks = needing(&[
        "after = 't1'",
        "requires = 'pty'",
        "requires = ['isolation']\nfallback = ['lab', 'box', 'worktree']",
        "requires = ['isolation', 'pty']",
        "gpu = 'H100'\nafter = 't0'",
        "gpu = 'RTX-3090'",
    ]);
    let ran = project.plan(&format!("{tasks}{PROVIDERS}"), &["--dry-run"]).exits(0);
    assert_eq!(ran.tasks("provider"), json!(["worktree", "worktree", "zone", "box", "zone", "box"]));
    assert_eq!((ran.tasks("stage"), &ran.tasks("fallback")[2]), (json!([2, 1, 1, 1, 3, 1]), &json!(["box"])));
    let table = project.run(&["run", "../plan.toml", "--dry-run"]).exits(0).stdout();
    assert!(table.contains("zone, then box") && table.contains("`lab` is not used as a fallback"), "{table}");
    assert!(table.lines().last().unwrap().contains("t4") && table.contains("the first with `gpu`"), "{table}");

    let ran = project.plan(&format!("defaults.provider = 'box'\n{tasks}{PROVIDERS}"), &["--dry-run"]).exits(0);
    assert_eq!(ran.tasks("provider"), json!(vec!["box"; 6]));
}

#[test]
fn a_need_that_cannot_be_met_is_named_and_no_cloud_is_chosen_without_a_table() {
    let project = Project::new();
    let refused = |keys, flags: &[&str], words: [&str; 2]| project.plan(&needing(&[keys]), flags).exits(2).says(words);
    refused("requires = ['isolation']", &[], ["plan.toml:4:", "[providers.NAME]"]);
    refused("requires = ['isolaton']", &[], ["plan.toml:4:", "did you mean `isolation`"]);
    refused("requires = 'isolation'", &["--provider", "worktree"], ["plan.toml:4:", "lacks `isolation`"]);
    refused("fallback = 'dokcer'", &[], ["plan.toml:4:", "did you mean `docker`"]);
    refused("retries = -1", &[], ["plan.toml:4:", "from 0 up"]);
}

#[test]
fn local_only_cannot_be_lifted_and_covers_a_remote_docker_daemon() {
    let project = Project::new();
    project.write("../home/.config/sandfan/config.toml", "local_only = true");
    let plan = |keys| format!("local_only = false\n{}{PROVIDERS}", needing(&[keys]));
    assert_eq!(
        project.plan(&plan("requires = 'isolation'"), &["--dry-run"]).exits(0).tasks("provider"),
        json!(["box"])
    );
    for name in ["zone", "lab", "e2b"] {
        project.plan(&plan(""), &["--provider", name]).exits(2).says(["local_only"]);
    }
    project.run(&["ws", "create", "--provider", "e2b"]).exits(2).says(["config.toml:1:", "local_only"]);
    for (host, code) in [
        ("tcp://far.invalid:2376", 2),
        ("ssh://far.invalid", 2),
        ("tcp://localhost:1@far.invalid:2", 2),
        ("unix:///none", 0),
    ] {
        let mut command = project.cli(&["run", "--dry-run", "--provider", "docker", "--shell", "true"]);
        sandfan_testkit::Ran::from(command.env("DOCKER_HOST", host)).exits(code);
    }
}

#[test]
fn a_provider_that_is_down_sends_its_tasks_to_the_fallback() {
    let project = Project::new();
    let plan = |keys: &str| task("t", "touch x") + "provider = 'lab'\n" + keys + PROVIDERS;
    let ran = project
        .plan(&plan("fallback = ['worktree']\n"), &[])
        .exits(0)
        .says(["`lab` cannot be used", "trying `worktree`"]);
    assert_eq!((ran.tasks("provider"), project.changed("agent/shell/t")), (json!(["worktree"]), vec!["x".into()]));
    project.plan(&plan("retries = 2\n"), &[]).exits(2);
    project.assert_tidy();
}

#[test]
fn a_lost_job_is_retried_and_a_failed_one_is_not() {
    let project = Project::new();
    let counted = |id, line: &str| task(id, &format!("echo >>$TOP/{id}; touch $(wc -l <$TOP/{id}); {line}"));
    let plan =
        counted("fails", "false") + &counted("dies", "kill -KILL 0") + &counted("once", "test -e 2 || kill -KILL 0");
    let ran = project.plan(&format!("defaults.retries = 1\n{plan}"), &[]).exits(1);
    assert_eq!(
        (ran.tasks("attempt"), ran.tasks("status")),
        (json!([1, 2, 2]), json!(["failed", "failed", "succeeded"]))
    );
    assert_eq!([project.changed("agent/shell/once-attempt-1"), project.changed("agent/shell/once")], [["1"], ["2"]]);
    project.assert_tidy();
}
