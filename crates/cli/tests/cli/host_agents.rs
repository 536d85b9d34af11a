//! An agent on the host has two workspaces. Neither may lose work because of what is done to the other.

use sandfan_testkit::{Project, wait_until};

use crate::{Sandfan, until};

/// A plan whose agent makes an artifact in its remote workspace, and then runs `line` on the host.
fn plan(line: &str) -> String {
    format!(
        "[agents.mine]\ncommand = ['sh', '-c', '''$SANDFAN_REMOTE sh -c 'mkdir -p out; echo $$ >out/model'; {line}''']\n\
         [[task]]\nid = 'a'\nagent = 'mine'\nprompt = 'Go'\nagent_on = 'host'\nprovider = 'reference'\nartifacts = 'out'\n"
    )
}

#[test]
fn a_remote_workspace_is_saved_also_when_the_one_on_the_host_is_gone() {
    let project = Project::new();
    project.plan(&plan("true"), &["--keep"]).exits(0);
    project.run(&["ws", "destroy", "a"]).exits(0);
    project.run(&["ws", "exec", "a-remote", "--", "sh", "-c", "echo by hand >mine"]).exits(0);
    project.run(&["gc", "--include", "kept"]).exits(0);
    assert_eq!(project.sh("git show agent/mine/a-remote:mine"), "by hand");
    project.assert_tidy();
}

#[test]
fn the_remote_workspaces_of_a_task_and_its_follow_up_keep_their_own_artifacts() {
    let project = Project::new();
    project.plan(&plan("echo more >>README"), &["--keep"]).exits(0);
    project.run(&["send", "a", "Again"]).exits(0);
    project.run(&["gc", "--include", "kept"]).exits(0);
    assert_eq!(
        project.sh("cat .git/sandfan/runs/*/tasks/a/1/artifacts/remote*/out/model | sort -u | wc -l").trim(),
        "2"
    );
    project.assert_tidy();
}

#[test]
fn a_remote_workspace_is_not_destroyed_under_a_live_task() {
    let project = Project::new();
    project.plan(&plan(&format!("touch $TOP/started; {}", until("go"))), &["--detach"]).exits(0);
    wait_until("the agent has started", || project.top().join("started").exists());
    project.run(&["ws", "destroy", "a-remote"]).exits(2).says(["is at work"]);
    project.write("../go", "");
    project.run(&["wait"]).exits(0);
}
