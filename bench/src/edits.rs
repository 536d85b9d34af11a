//! Whole runs, each of which must end with a branch for every task.

use std::path::Path;

use sandfan_testkit::{GNU_IMAGE, Project, tools_dir, wait_until};

use crate::measure::{
    Samples, Target, compare, in_turns, sandfan, seconds, state, take_branches, time, use_docker, write_plan,
};

const TASKS: usize = 32;

/// Git fails on a worktree that another is half way through adding or removing, hence the lock.
const PLAIN_GIT: &str = r#"
    flock .git/turn git worktree add -q --no-checkout -b "t$$" "../t$$"
    (cd "../t$$"; git reset -q --hard; echo edit >>"$0"; git add -A; git commit -qm edit)
    rm -rf "../t$$"; flock .git/turn git worktree remove "../t$$""#;

/// Its add and remove can fail beside another's too, so they are repeated. A lock would make checkouts take turns.
const WORKTRUNK: &str = r#"
    again() { "$@" || "$@" || "$@"; }
    git branch "t$$"; again "$WT" switch --no-cd "t$$"
    (cd "../repo.t$$"; echo edit >>"$0"; git add -A; git commit -qm edit)
    again "$WT" remove --no-delete-branch "t$$""#;

const DOCKER_CLI: &str = r#"
    id=$($DOCKER run -d --init "$IMAGE" sleep 3600)
    $DOCKER cp - "$id:/opt" <../code.tar
    $DOCKER exec -u 0 -w /opt/code "$id" sh -c 'echo edit >>"$0"' "$0"
    $DOCKER cp "$id:/opt/code" "../t$$"; $DOCKER rm -f "$id"
    export GIT_INDEX_FILE="$TOP/index$$"
    git read-tree HEAD; git --work-tree="../t$$" add -A
    git branch "t$$" "$(git commit-tree -p HEAD -m edit "$(git write-tree)")"
    rm -rf "../t$$" "$GIT_INDEX_FILE""#;

/// A copy of the repository, with a plan and `../files`, the files to edit.
fn copy_of(repository: &Path, provider: &str) -> Project {
    let project = Project::new();
    project.sh(&format!(
        "git fetch -q --depth 2 {repository:?} HEAD; git reset -q --hard FETCH_HEAD; git gc -q; git config gc.auto 0
        git config user.name Bench; git config user.email bench@example.invalid
        git ls-files -s | grep ^100644 | cut -f 2 | grep -x '[a-z][-a-z_/]*[.][a-z]*' | tail -n {TASKS} >../files"
    ));
    let files = project.sh("cat ../files");
    let edits = files.lines().map(|file| format!("echo edit >>{file}"));
    write_plan(&project, &format!("defaults.provider = '{provider}'"), edits);
    project
}

/// Returns the seconds to the command's exit, and those for which it then went on deleting.
fn run(project: &Project, command: &mut std::process::Command) -> [f64; 2] {
    project.sh("sync");
    let spent = time(command);
    let left = "find .git/sandfan/spare-trees .git/wt/trash -mindepth 1 -maxdepth 1 2>/dev/null || :";
    let after = seconds(|| wait_until("the trees are deleted", || project.sh(left).is_empty()));
    take_branches(project, TASKS);
    [spent, after]
}

fn ours(project: &Project) -> [f64; 2] {
    run(project, &mut sandfan(project, &["run", "../plan.toml", "-j", "4"]))
}

fn script(project: &Project, code: &str, env: &[(&str, &str)]) -> [f64; 2] {
    run(project, project.command("xargs").args(["-a", "../files", "-P4", "-n1", "sh", "-ec", code]).envs(env.to_vec()))
}

pub(crate) fn on_worktrees(repository: &Path, rounds: u8) {
    let (project, wt) = (copy_of(repository, "worktree"), tools_dir().join("worktrunk/bin/wt"));
    let [own, own_after, git, wt, wt_after] = in_turns(rounds, || {
        let ([own, own_after], [git, _]) = (ours(&project), script(&project, PLAIN_GIT, &[]));
        let [wt, wt_after] = script(&project, WORKTRUNK, &[("WT", wt.to_str().unwrap())]);
        [own, own_after, git, wt, wt_after]
    });
    compare("32 edits on worktrees", "s", &own, ("git script", &git), Target::AtLeast(3.0));
    compare("32 edits on worktrees", "s", &own, ("worktrunk", &wt), Target::AtLeast(3.0));
    compare("deleting that goes on after the exit", "s", &own_after, ("worktrunk", &wt_after), Target::None);
}

pub(crate) fn on_docker(repository: &Path, rounds: u8) {
    let project = copy_of(repository, "docker");
    let docker = use_docker(&project);
    project.sh("git archive --prefix=code/ HEAD >../code.tar");
    let env = [("DOCKER", docker.as_str()), ("IMAGE", GNU_IMAGE)];
    let [own, cli] = in_turns(rounds, || [ours(&project)[0], script(&project, DOCKER_CLI, &env)[0]]);
    compare("32 edits on Docker", "s", &own, ("docker script", &cli), Target::AtLeast(1.5));
}

pub(crate) fn with_prepare() {
    let project = Project::new();
    use_docker(&project);
    let head = "[defaults]\nprovider = 'docker'\nprepare = 'sleep 20; touch $HOME/ready'";
    write_plan(&project, head, vec!["cp $HOME/ready .".into(); 16]);
    for (which, most) in [("first", 40.0), ("second", 20.0)] {
        let spent = Samples(vec![time(&mut sandfan(&project, &["run", "../plan.toml", "-j", "4"]))]);
        take_branches(&project, 16);
        let work = format!("16 Docker tasks, 4 at a time, with a 20 s `prepare`: {which} run");
        state(&work, "s", &spent, Target::AtMost(most));
    }
    time(&mut sandfan(&project, &["gc", "--include", "snapshots"]));
}
