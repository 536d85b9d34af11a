//! Tasks run random git commands while the user works on. Plain git, in a clone, says what the result must be.

use fastrand::Rng;
use sandfan_testkit::{GNU_IMAGE, Project, Ran, wait_until};

use crate::docker::{assert_engine_tidy, project_on};
use crate::{Sandfan, finish};

const SEEDS: u64 = 6;
const SCRIPTS: usize = 4;
const PROVIDERS: [&str; 2] = ["worktree", "docker"];

/// Commits get the same ids everywhere. A command that git refuses changes nothing, anywhere.
const PRELUDE: &str =
    "export GIT_AUTHOR_DATE='@1700000000 +0000' GIT_COMMITTER_DATE='@1700000000 +0000' GIT_EDITOR=true
    commit() { git add -A; git commit -q --allow-empty \"$@\"; }
";

/// All that is the user's.
const USERS_STATE: &str = "git for-each-ref --format='%(refname) %(objectname)' | grep -v '^refs/heads/agent/\\|^refs/sandfan/'
    git stash list --format=%H; git symbolic-ref HEAD; git --no-optional-locks status --porcelain --ignored | grep -v worktrees
    cksum .git/config .git/hooks/* ../home/.gitconfig; git ls-files -s; git ls-files -z -c -o -x .worktrees | xargs -0 cksum";

fn command(random: &mut Rng) -> String {
    let (number, file) = (random.u32(..), random.choice(["README", "a", "b", "c"]).unwrap());
    let edit = format!("echo {number} >>{file}");
    let target = random.choice(["main", "origin/main", "v1", "side", "fix"]).unwrap();
    match random.u8(..17) {
        0 | 1 => edit,
        2..=4 => format!("{edit}; commit -m {number}"),
        5 => format!("echo {number} >new{number}; commit --amend -m {number}"),
        6 => format!("git reset -q {} {target}", random.choice(["--soft", "--mixed", "--hard"]).unwrap()),
        7 => format!("{edit}; git stash -qu"),
        8 => "git stash pop -q || git reset -q --hard".into(),
        9 => format!("git switch -qC {} {target}", random.choice(["side", "fix"]).unwrap()),
        10 => format!("git checkout -q {target}"),
        11 => format!("git rebase -q {target} || git rebase --abort"),
        12 => format!("git merge -q --no-edit {target} || git merge --abort"),
        13 => "git clean -qfdx".into(),
        14 => format!("git config alias.a{number} status; git tag -f t{number}; git branch -qD side"),
        15 => "git gc -q --prune=now".into(),
        _ => "git stash clear".into(),
    }
}

fn users_command(random: &mut Rng) -> String {
    let number = random.u32(..);
    match random.u8(..3) {
        0 => format!("echo {number} >user{number}; commit_all {number}"),
        1 => format!("echo {number} >stashed; git stash -qu"),
        _ => format!("git switch -qc topic{number}"),
    }
}

/// Does the work in a clone of the base. Returns its tree, and that of merging it into the user's `HEAD`.
fn with_plain_git(project: &Project, script: &str) -> (String, Option<String>) {
    let in_clone =
        |line: &str| Ran::from(project.command("sh").arg("-c").arg(line).current_dir(project.top().join("clone")));
    project.sh("rm -rf ../clone; cp -a ../at-the-start ../clone; git -C ../clone checkout -q --detach");
    let tree = in_clone(&format!("{PRELUDE}{{\n{script}}} >&2; commit -m rest; git rev-parse HEAD^{{tree}}")).exits(0);
    let merged = in_clone("git fetch -q ../repo HEAD && git merge-tree --write-tree FETCH_HEAD HEAD");
    (tree.stdout().trim().into(), merged.0.status.success().then(|| merged.stdout().trim().into()))
}

/// Every task waits halfway until the user has worked. Returns the run's result, and the user's state by then.
fn run_beside_the_user(project: &Project, random: &mut Rng, scripts: &[[String; 2]]) -> (Ran, String) {
    let pause = "sandfan-report report --title halfway --body here; until [ -e $(git rev-parse --git-dir)/go ]; do sleep 0.1; done";
    let mut plan = String::new();
    for (number, [before, after]) in scripts.iter().enumerate() {
        for provider in PROVIDERS {
            let run = format!("{PRELUDE}{before}{pause}\n{after}true");
            plan += &format!("[[task]]\nid = 'on-{provider}{number}'\nprovider = '{provider}'\nrun = {run:?}\n");
        }
    }
    project.write("../plan.toml", plan);
    let run = project.spawn(&["run", "../plan.toml", "--json"]);
    wait_until("every task is halfway", || {
        project.run(&["reports", "--json"]).stdout().matches("\"halfway\"").count() >= SCRIPTS * PROVIDERS.len()
    });

    (0..4).for_each(|_| drop(project.sh(&users_command(random))));
    project.sh("echo uncommitted >notes; echo ignored >.env; git gc -q --prune=now");
    let state = project.sh(USERS_STATE);
    for id in project.run(&["status", "--json"]).tasks("workspace").as_array().unwrap() {
        project
            .run(&["ws", "exec", id.as_str().unwrap(), "--", "sh", "-c", "touch $(git rev-parse --git-dir)/go"])
            .exits(0);
    }
    (finish(run), state)
}

#[test]
fn random_git_commands_leave_the_user_alone_and_merge_as_plain_git_would_also_on_docker() {
    compare_with_plain_git(0..1);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn more_random_git_commands_also_on_docker() {
    compare_with_plain_git(1..SEEDS);
}

fn compare_with_plain_git(seeds: std::ops::Range<u64>) {
    let chosen = std::env::var("SANDFAN_SEED").map(|seed| seed.parse().unwrap());
    for seed in chosen.map_or(seeds, |seed: u64| seed..seed + 1) {
        let project = project_on(GNU_IMAGE);
        project.sh("git config --global user.name Me; git config --global user.email me@example.invalid
            git tag v1; git update-ref refs/remotes/origin/main HEAD; echo unpushed >mine; commit_all unpushed
            cp -a . ../at-the-start; echo early >README; git stash -q");
        let mut random = Rng::with_seed(seed);
        let mut half = || (0..6).map(|_| command(&mut random) + "\n").collect::<String>();
        let scripts = Vec::from_iter((0..SCRIPTS).map(|_| [half(), half()]));

        let (ran, before) = run_beside_the_user(&project, &mut random, &scripts);
        ran.exits(0);
        assert_eq!(project.sh(USERS_STATE), before, "seed {seed}");

        for (number, script) in scripts.iter().map(|halves| halves.concat()).enumerate() {
            let (tree, merged) = with_plain_git(&project, &script);
            for id in PROVIDERS.map(|provider| format!("on-{provider}{number}")) {
                let context = format!("seed {seed}, {id}:\n{script}");
                // A task that has only checked an older commit out has no branch.
                let saved = project.sh(&format!("git rev-parse -q --verify agent/shell/{id}^{{tree}} || :"));
                assert!(saved == tree || saved.is_empty(), "{context}");
                let result = project.run(&["merge", &id, "--into", &id]).0.status.success();
                assert_eq!(result.then(|| project.sh(&format!("git rev-parse {id}^{{tree}}"))), merged, "{context}");
            }
        }
        assert_eq!(project.sh("git fsck --no-dangling; git for-each-ref refs/sandfan; git worktree list | sed 1d"), "");
        assert_engine_tidy(&project);
    }
}
