//! What comes back is what the task did, and all of it.

use sandfan_testkit::{Project, Ran};
use serde_json::json;

use crate::{Sandfan, on_worktrees_and_docker, task};

/// The content of all the artifacts of one task.
fn artifacts(ran: &Ran, task: usize) -> String {
    let paths = ran.tasks("artifacts")[task].as_array().unwrap().clone();
    paths.iter().map(|path| std::fs::read_to_string(path.as_str().unwrap()).unwrap()).collect()
}

#[test]
fn work_off_the_branch_comes_back_and_work_that_is_half_done_fails_also_on_docker() {
    for project in on_worktrees_and_docker() {
        let conflict = "git switch -qc side; echo a >README; git commit -qam a; git switch -q main; echo b >README; git commit -qam b";
        let plan =
            task("left", "git switch -qc fix; echo mended >fix; git add fix; git commit -qm fix; git switch -q main")
                + &task("ignored", "echo notes >.env")
                + &task("merging", &format!("{conflict}; git merge side; true"))
                + &task("rebasing", &format!("{conflict}; git rebase side; true"));
        let ran = project.plan(&plan, &[]).exits(1);
        assert_eq!(ran.tasks("status"), json!(["succeeded", "succeeded", "failed", "failed"]));
        assert!(artifacts(&ran, 0).contains("+mended"));
        assert_eq!(artifacts(&ran, 1), "notes\n");
        assert_eq!(ran.tasks("error")[2], "it ended in the middle of a merge");
        assert_eq!(project.run(&["merge", "merging", "--json"]).exits(1).tasks("status"), json!(["rejected"]));
    }
}

#[test]
fn edits_by_hand_in_a_kept_workspace_join_the_result_and_those_of_verify_do_not() {
    let project = Project::new();
    project.plan(&(task("t", "touch work") + "verify = 'touch by-product'\nartifacts = 'out'"), &["--keep"]).exits(0);
    project.run(&["ws", "exec", "t", "--", "sh", "-c", "touch by-hand; echo late >out"]).exits(0);
    assert!(project.run(&["diff", "t"]).exits(0).stdout().contains("b/by-hand"));
    project.run(&["merge", "--into", "result"]).exits(0);
    assert_eq!(project.changed("result"), ["by-hand", "work"]);

    project.run(&["ws", "exec", "t", "--", "touch", "last"]).exits(0);
    project.run(&["ws", "destroy", "t"]).exits(0);
    assert_eq!(project.changed("agent/shell/t"), ["by-hand", "last", "work"]);
    assert_eq!(artifacts(&project.run(&["status", "--json"]), 0), "late\n");
    project.assert_tidy();
}

#[test]
fn an_ignored_file_that_is_put_in_a_kept_workspace_by_hand_comes_back() {
    let project = Project::new();
    project.plan(&task("t", "touch work"), &["--keep"]).exits(0);
    project.run(&["ws", "exec", "t", "--", "sh", "-c", "echo by hand >.env"]).exits(0);
    project.run(&["ws", "destroy", "t"]).exits(0);
    assert_eq!(artifacts(&project.run(&["status", "--json"]), 0), "by hand\n");
    assert_eq!(project.changed("agent/shell/t"), ["work"]);
}

#[test]
fn a_task_that_starts_from_an_older_commit_undoes_nothing_also_on_docker() {
    for project in on_worktrees_and_docker() {
        project.sh("git update-ref refs/remotes/origin/main HEAD; touch mine; commit_all unpushed");
        let plan = task("switched", "git switch -qc fix origin/main; touch a")
            + &task("reset", "git reset -q --hard origin/main; touch b");
        assert_eq!(project.plan(&plan, &[]).exits(0).tasks("files"), json!([1, 1]));
        assert_eq!(project.run(&["diff", "reset", "--json"]).json()["files"].as_array().unwrap().len(), 1);
        let merged = project.run(&["merge", "--into", "result", "--json"]).exits(0);
        assert!(merged.tasks("reason")[1].as_str().unwrap().ends_with("their changes to mine stay"));
        assert_eq!(project.changed("result"), ["a", "b"]);
    }
}
