//! `gc`, on worktrees. The clouds' own tests have two runners on one account.

use sandfan::{Provider, Source, Spec, Workspace};
use sandfan_testkit::{Project, Ran, wait_until};
use serde_json::json;

use crate::{Sandfan, orphan, task, until};

fn fates(ran: &Ran) -> Vec<String> {
    let describe = |left: &serde_json::Value| format!("{} {}", left["name"], left["status"]).replace('"', "");
    let mut fates = Vec::from_iter(ran.json()["workspaces"].as_array().unwrap().iter().map(describe));
    fates.sort();
    fates
}

#[tokio::test(flavor = "multi_thread")]
async fn only_what_a_dead_run_left_goes_unasked_and_its_work_is_saved_first() {
    let project = Project::new();
    let busy = |id| task(id, &format!("seq 100000 >work; mkdir out; echo 1 >out/a; touch $TOP/{id}; {}", until("go")));
    project.plan(&task("kept", "touch work"), &["--keep"]).exits(0);
    project.run(&["ws", "create", "--name", "manual"]).exits(0);
    project.run(&["ws", "exec", "manual", "--", "touch", "work"]).exits(0);
    let provider = sandfan::Config::builder(project.root()).build().unwrap().default_provider().unwrap();
    let spec = || Spec::new(Source::head(project.root()));
    provider.create(&spec().name("library")).await.unwrap().files().write("work", "").await.unwrap();
    let foreign = provider.create(&spec().id(sandfan::WorkspaceId::generate("someone else"))).await.unwrap();
    orphan(&project, &(busy("dead") + "artifacts = 'out'\n" + &task("unstarted", "touch x")), &["-j", "1"], &["dead"]);
    let dead = project.run(&["status", "--json"]).json()["run"].as_str().unwrap().to_owned();
    project.plan(&busy("live"), &["--detach"]).exits(0);
    wait_until("the live run is at work", || project.top().join("live").exists());

    let dry = project.run(&["gc", "--dry-run", "--json"]).exits(0);
    assert_eq!(fates(&dry), ["dead removable", "kept spared", "library spared", "manual spared"]);
    assert_eq!((provider.list().await.unwrap().len(), project.branches().len()), (6, 1));
    let ran = project.run(&["gc", "--json"]).exits(0);
    assert_eq!(fates(&ran), ["dead removed", "kept spared", "library spared", "manual spared"]);
    assert!([dry, ran].iter().all(|ran| ran.json()["bytes"].as_u64() > Some(588_000)));
    let state = project.run(&["status", &dead, "--json"]);
    assert_eq!(
        (state.tasks("status"), project.changed("agent/shell/dead")),
        (json!(["cancelled", "pending"]), vec!["work".into()])
    );
    assert_eq!(std::fs::read(state.tasks("artifacts")[0][0].as_str().unwrap()).unwrap(), b"1\n");
    assert_eq!(project.run(&["resume", &dead, "--json"]).exits(1).tasks("status"), json!(["cancelled", "succeeded"]));

    let ran = project.run(&["gc", "--include", "kept,manual,library", "--json"]).exits(0);
    assert_eq!(fates(&ran), ["kept removed", "library removed", "manual removed"]);
    for name in ["kept", "manual", "library"] {
        assert_eq!(project.changed(&format!("agent/shell/{name}")), ["work"]);
    }
    project.write("../go", "");
    project.run(&["wait"]).exits(0);
    assert_eq!(Vec::from_iter(provider.list().await.unwrap().into_iter().map(|info| info.id)), [foreign.id().clone()]);
}

#[test]
fn a_workspace_that_cannot_be_saved_stays() {
    let project = Project::new();
    orphan(
        &project,
        &task("a", &format!("echo garbage >$(git rev-parse --git-path index); touch work $TOP/a; {}", until("go"))),
        &[],
        &["a"],
    );
    assert_eq!(fates(&project.run(&["gc", "--json"]).exits(1)), ["a failed"]);
    project.run(&["ws", "exec", "a", "--", "sh", "-c", "rm $(git rev-parse --git-path index)"]).exits(0);
    assert!(project.run(&["gc"]).exits(0).stdout().contains("saved on agent/shell/a"));
    project.assert_tidy();
}

#[test]
fn merged_branches_and_old_logs_go_when_asked_and_artifacts_stay() {
    let project = Project::new();
    let plan =
        ["merged", "squashed", "open", "extended"].map(|id| task(id, &format!("echo said; touch {id}"))).concat();
    project.plan(&plan, &[]).exits(0);
    project.run(&["merge", "merged", "extended"]).exits(0);
    let line = project.run(&["merge", "squashed", "--squash"]).exits(0).stdout();
    project.sh(&format!(
        "{}; git checkout -q agent/shell/extended; commit_all more; git checkout -q main",
        line.lines().last().unwrap()
    ));
    let artifact =
        project.plan(&(task("t", "echo said; touch out") + "artifacts = 'out'"), &[]).exits(0).tasks("artifacts");

    assert_eq!(project.run(&["gc", "--older-than", "30d", "--json"]).exits(0).json()["runs"], json!([]));
    let both = ["gc", "--merged", "--older-than", "0", "--json"];
    let dry = project.run(&[&both[..], &["--dry-run"]].concat()).exits(0).json();
    assert_eq!((project.branches().len(), &dry), (5, &project.run(&both).exits(0).json()));
    assert_eq!(project.branches(), ["agent/shell/extended", "agent/shell/open"]);
    assert_eq!(project.sh("find $PWD/.git/sandfan/runs -path '*/tasks/*' -type f"), artifact[0][0]);
    assert_eq!(project.sh("ls .git/sandfan/runs | wc -l"), "1");
}
