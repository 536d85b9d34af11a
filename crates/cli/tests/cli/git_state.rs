//! A task's git state and included files are its own. The conformance suite has what holds on every backend.

use sandfan_testkit::{Project, require, wait_until};
use serde_json::json;

use crate::{Sandfan, finish, on_worktrees_and_docker, task, until};

#[test]
fn set_up_that_installs_hooks_and_writes_config_reaches_no_one_else() {
    let project = Project::new();
    project.sh(r#"git config --global user.name Me; git config --global user.email me@example.invalid
        printf '#!/bin/sh\necho "Hooked: yes" >>"$1"\n' >.git/hooks/commit-msg; chmod +x .git/hooks/commit-msg"#);
    let state = "cksum .git/config .git/hooks/* ../home/.gitconfig; git stash list";
    let before = project.sh(state);
    let prepare =
        r#"prepare = 'echo false >"$(git rev-parse --git-path hooks)/pre-push"; git config --global pull.rebase true'"#;
    let work = "touch a; git add a; git commit -qm a; git config core.hooksPath /nowhere; touch b; git stash -qu";
    project.plan(&(task("t", work) + prepare), &[]).exits(0);
    assert_eq!(project.sh(state), before);
    assert_eq!(project.sh("git log -1 --format=%an%n%B agent/shell/t"), "Me\na\nHooked: yes");
    project.assert_tidy();
}

#[test]
fn a_task_changes_its_own_remotes_and_no_credential_is_copied() {
    let project = Project::new();
    project.sh(r#"git remote add origin ../up; git remote add 'a."b' ../other"#);
    let work =
        r#"git remote set-url origin ../fork; git remote remove 'a."b'; git config --get-regexp 'remote.*url' >seen"#;
    project.plan(&task("t", work), &[]).exits(0);
    assert_eq!(
        project.sh("git show agent/shell/t:seen; git config remote.origin.url"),
        "remote.origin.url ../fork\n../up"
    );

    project.sh("git remote set-url origin https://dummy-login@forge.invalid/up");
    project.plan(&task("t", "git config remote.origin.url | grep -q @forge"), &["--keep"]).exits(0);
    assert_eq!(project.sh("grep -rl dummy-login .git/sandfan || :"), "");
}

#[test]
fn a_task_that_starts_late_sees_the_branches_as_they_were_when_the_run_began() {
    let project = Project::new();
    let began = project.sh("git rev-parse main");
    let plan = task("first", &format!("touch work $TOP/started; {}", until("go")))
        + &task("late", "git for-each-ref --format='%(refname) %(objectname)' refs/heads >seen");
    project.write("../plan.toml", plan);
    let run = project.spawn(&["run", "../plan.toml", "-j", "1"]);
    wait_until("the first task runs", || project.top().join("started").exists());
    project.sh("commit_all other; touch ../go");
    finish(run).exits(0);
    assert_eq!(project.sh("git show agent/shell/late:seen"), format!("refs/heads/main {began}"));
}

#[test]
fn included_links_become_private_copies_that_work_also_on_docker() {
    for project in on_worktrees_and_docker() {
        project.sh(
            r#"mkdir -p ../packages/pkg venv/bin; echo original >../packages/pkg/index.js; ln -s ../packages modules
            printf '#!/bin/sh\ncat %s/README\n' "$PWD" >venv/bin/tool; chmod +x venv/bin/tool
            printf 'modules\nvenv/\n' >>.gitignore; commit_all ignore"#,
        );
        let include =
            "providers.worktree.include = ['modules', 'venv/']\nproviders.docker.include = ['modules', 'venv/']\n";
        let work = "cat modules/pkg/index.js >seen; echo changed >modules/pkg/index.js; echo own >README; venv/bin/tool >>seen";
        project.plan(&(include.to_owned() + &task("t", work)), &[]).exits(0);
        assert_eq!(project.sh("git show agent/shell/t:seen; cat ../packages/pkg/index.js"), "original\nown\noriginal");
        assert_eq!(project.changed("agent/shell/t"), ["README", "seen"]);
    }
}

#[test]
fn git_crypt_files_come_back_encrypted_also_on_docker() {
    for project in on_worktrees_and_docker() {
        require(project.command("git-crypt").arg("--version").output().is_ok(), "git-crypt");
        project.sh("git-crypt init; echo '*.key filter=git-crypt' >.gitattributes; echo old >old.key; commit_all keys");
        let work = "printf 'plain%s' text >new.key; git add -A; git commit -qm key; printf 'plain%s' text >loose.key";
        assert_eq!(project.plan(&task("t", work), &[]).exits(0).tasks("artifacts"), json!([[]]));
        assert_eq!(project.changed("agent/shell/t"), ["loose.key", "new.key"]);
        assert_eq!(project.sh("git cat-file --batch-all-objects --batch | grep -ac plaintext || :"), "0");
        assert_eq!(project.sh("git merge -q --ff-only agent/shell/t; cat new.key loose.key"), "plaintextplaintext");
    }
}
