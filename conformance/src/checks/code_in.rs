use std::sync::Arc;

use parking_lot::Mutex;

use sandfan_core::{LeftBehindReason, Progress, Source, Workspace};
use sandfan_git::Repo;

use super::Outcome;
use super::helpers::{deliver, paths, sh};
use crate::context::Cx;
use crate::fixture::Fixture;

checks![
    the_work_tree_is_a_clean_checkout_of_the_base: 1,
    any_revision_can_be_the_base: 1,
    a_dirty_source_brings_its_changes_but_no_ignored_file: 1,
    the_users_checkout_is_untouched: 1,
    a_plain_folder_needs_no_repository: 1,
    an_empty_source_gives_an_empty_tree: 1,
    a_repository_with_one_empty_commit_works: 1,
    a_shallow_clone_with_no_remote_works_and_stays_shallow: 1,
    a_sha256_repository_works: 1,
    a_sparse_checkout_gives_a_whole_workspace: 1,
    the_agent_has_the_users_identity,
    the_hosts_ignore_rules_apply: 1,
    the_hosts_line_endings_apply: 1,
    submodules_arrive_and_their_changes_are_named: 1,
    lfs_content_arrives_and_edits_come_back_as_pointers: 1,
];

/// Everything about a checkout that belongs to its user.
const CHECKOUT_STATE: &str = "
    git --no-optional-locks status --porcelain --ignored; git for-each-ref; git stash list; git worktree list
    cat .git/config .git/HEAD .git/index notes.txt | cksum; ls -A . .git/hooks";

const DIRTY: &str = "
    echo stashed >version && git stash -q
    echo staged >staged.txt && git add staged.txt
    echo unstaged >>notes.txt && echo untracked >untracked.txt && echo secret >secret.ignored && rm crlf.txt";

const SUBMODULE: &str = "
    mkdir ../inner && (cd ../inner && new_repo && echo inner >inner.txt && commit_all inner)
    git -c protocol.file.allow=always submodule add -q ../inner 'lib/sub module' && commit_all submodule
    rm -rf ../inner";

/// One LFS file whose content the host has, and one whose content it lacks.
const LFS: &str = r#"
    pointer() { printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 8\n' "$1"; }
    oid=434728a410a78f56fc1b5899c3593436e61ab0c731e9072d95e96db290205e53
    mkdir -p .git/lfs/objects/43/47 && echo content >.git/lfs/objects/43/47/$oid
    pointer $oid >have.big && pointer "$(printf '%064d' 1)" >lack.big
    echo '*.big filter=lfs diff=lfs merge=lfs -text' >.gitattributes && commit_all lfs
    git config filter.lfs.clean 'git-lfs clean -- %f' && git config filter.lfs.smudge 'git-lfs smudge -- %f'
    git config filter.lfs.required true"#;

async fn the_work_tree_is_a_clean_checkout_of_the_base(cx: Cx) -> Outcome {
    let (repo, workspace) = (cx.repo(DIRTY).await?, cx.shared().await?);
    let look = "./tool.sh; readlink link; cat tracked.ignored; od -An -c crlf.txt | tr -d ' '; git symbolic-ref -q HEAD || echo detached";
    ensure_eq!(sh(&workspace, look).await?, "tool\nnotes.txt\ntracked\na\\r\\nb\\r\\n\ndetached");
    let from_dirty_host = cx.start(repo.head()).await?;
    let state = sh(&from_dirty_host, "git status --porcelain --ignored; git rev-parse HEAD").await?;
    ensure_eq!(state, repo.sh("git rev-parse HEAD").await?);
    Ok(())
}

async fn any_revision_can_be_the_base(cx: Cx) -> Outcome {
    let repo = cx.repo("git tag -a -m old old HEAD~2 && git checkout -q --detach").await?;
    let workspace = cx.start(Source::commit(repo.path().join("src"), "old")).await?;
    ensure_eq!(sh(&workspace, "cat version").await?, "first");
    ensure_eq!(workspace.fetch_diff().await?.base.as_str(), repo.sh("git rev-parse HEAD~2").await?);
    Ok(())
}

async fn a_dirty_source_brings_its_changes_but_no_ignored_file(cx: Cx) -> Outcome {
    let repo = cx.repo(DIRTY).await?;
    let workspace = cx.start(Source::Dirty(repo.path())).await?;
    let look = "cat staged.txt untracked.txt version; tail -n 1 notes.txt; ls crlf.txt secret.ignored 2>/dev/null || :";
    ensure_eq!(sh(&workspace, look).await?, "staged\nuntracked\nthird\nunstaged");
    ensure!(workspace.fetch_diff().await?.is_empty(), "the user's changes count as the workspace's");
    Ok(())
}

async fn the_users_checkout_is_untouched(cx: Cx) -> Outcome {
    let repo = cx.repo(DIRTY).await?;
    repo.sh("git config core.hooksPath hooks && mkdir hooks .git/hooks 2>/dev/null || :
        for hook in post-checkout pre-commit reference-transaction post-index-change; do
          printf '#!/bin/sh\necho hook ran >>\"%s/notes.txt\"\nexit 1\n' \"$PWD\" >hooks/$hook && chmod +x hooks/$hook
        done")
        .await?;
    let before = repo.sh(CHECKOUT_STATE).await?;
    let workspace = cx.start(Source::Dirty(repo.path())).await?;
    sh(&workspace, "echo edit >version").await?;
    let status = "git --no-optional-locks status --porcelain";
    ensure!(before.starts_with(&repo.sh(status).await?), "the workspace shows in the user's `git status`");
    Repo::discover(repo.path()).await?.import(&workspace.fetch_diff().await?).await?;
    workspace.destroy().await?;
    ensure_eq!(repo.sh(CHECKOUT_STATE).await?, before);
    Ok(())
}

async fn a_plain_folder_needs_no_repository(cx: Cx) -> Outcome {
    let folder =
        cx.folder("echo one >a.txt; echo '*.log' >.gitignore; echo x >b.log; mkdir d; echo two >d/c.txt").await?;
    let workspace = cx.start(Source::Directory(folder.path())).await?;
    ensure_eq!(sh(&workspace, "ls; cat d/c.txt; echo more >>a.txt").await?, "a.txt\nd\ntwo");
    let diff = workspace.fetch_diff().await?;
    let applied = folder.sh_on("git apply ../input; cat a.txt; ls -A | LC_ALL=C sort | xargs", &diff.patch).await?;
    ensure_eq!(applied, "one\nmore\n.gitignore a.txt b.log d");
    Ok(())
}

async fn an_empty_source_gives_an_empty_tree(cx: Cx) -> Outcome {
    let workspace = cx.start(Source::Empty).await?;
    ensure_eq!(sh(&workspace, "ls; echo new >new.txt; git add new.txt; git commit -qm new").await?, "");
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["new.txt"]);
    Ok(())
}

async fn a_repository_with_one_empty_commit_works(cx: Cx) -> Outcome {
    let repo = cx.repo("rm -rf .git .gitignore ./* && new_repo && commit_all empty").await?;
    edit_and_deliver(&cx, &repo).await
}

async fn a_shallow_clone_with_no_remote_works_and_stays_shallow(cx: Cx) -> Outcome {
    let shallow = r#"cd .. && mv repo full && git clone -q --depth 1 "file://$PWD/full" repo && rm -rf full
        cd repo && configure && git remote remove origin"#;
    let repo = cx.repo(shallow).await?;
    edit_and_deliver(&cx, &repo).await?;
    ensure_eq!(repo.sh("git rev-list --count HEAD; git rev-parse --is-shallow-repository").await?, "1\ntrue");
    Ok(())
}

async fn a_sha256_repository_works(cx: Cx) -> Outcome {
    let repo = cx.repo("rm -rf .git && new_repo --object-format=sha256 && commit_all only").await?;
    edit_and_deliver(&cx, &repo).await
}

async fn a_sparse_checkout_gives_a_whole_workspace(cx: Cx) -> Outcome {
    let repo = cx.repo("git sparse-checkout set --cone nothing && ! test -e src").await?;
    let workspace = cx.start(repo.head()).await?;
    sh(&workspace, "echo more >>src/main.rs").await?;
    let diff = workspace.fetch_diff().await?;
    ensure_eq!((paths(&diff), diff.files[0].deletions), (vec!["src/main.rs".into()], Some(0)));
    Ok(())
}

async fn edit_and_deliver(cx: &Cx, repo: &Fixture) -> Outcome {
    let workspace = cx.start(repo.head()).await?;
    sh(&workspace, "echo one >one.txt; git add one.txt; git commit -qm one; echo two >two.txt").await?;
    let diff = workspace.fetch_diff().await?;
    ensure_eq!(paths(&diff), ["one.txt", "two.txt"]);
    Repo::discover(repo.path()).await?.import(&diff).await?;
    deliver(repo, &diff).await.map(drop)
}

async fn the_agent_has_the_users_identity(cx: Cx) -> Outcome {
    let identity = sh(&cx.shared().await?, "git config user.name; git config user.email").await?;
    ensure_eq!(identity, "Conformance\nconformance@example.invalid");
    Ok(())
}

async fn the_hosts_ignore_rules_apply(cx: Cx) -> Outcome {
    let rules = r#"mkdir -p .git/info && printf local.txt >.git/info/exclude
        printf 'global.txt' >../ignore && git config core.excludesFile "$top/ignore""#;
    let workspace = cx.start(cx.repo(rules).await?.head()).await?;
    sh(&workspace, "touch local.txt global.txt kept.txt").await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["kept.txt"]);
    Ok(())
}

async fn the_hosts_line_endings_apply(cx: Cx) -> Outcome {
    let repo = cx.repo("git config core.autocrlf true").await?;
    let workspace = cx.start(repo.head()).await?;
    ensure_eq!(workspace.files().read("version").await?, "third\r\n");
    sh(&workspace, r"printf 'four\r\n' >>notes.txt; printf 'c\r\n' >>crlf.txt").await?;
    let diff = workspace.fetch_diff().await?;
    let stored = deliver(&repo, &diff).await?.sh_with(r#"git show "$1:crlf.txt" "$1:notes.txt""#, &diff.commit).await?;
    ensure_eq!(stored, "a\r\nb\r\nc\r\none\ntwo\nthree\nfour");
    Ok(())
}

async fn submodules_arrive_and_their_changes_are_named(cx: Cx) -> Outcome {
    let repo = cx.repo(SUBMODULE).await?;
    let workspace = cx.start(repo.head()).await?;
    ensure_eq!(sh(&workspace, "cat lib/*/inner.txt; git status --porcelain").await?, "inner");
    ensure!(workspace.fetch_diff().await?.left_behind.is_empty(), "an untouched submodule counts as changed");
    let edits =
        "echo outer >>notes.txt; cd lib/*/; echo committed >>inner.txt; git commit -qam inner; echo new >new.txt
        git init -q nested; echo deep >nested/deep.txt";
    sh(&workspace, edits).await?;
    let diff = workspace.fetch_diff().await?;
    ensure_eq!(paths(&diff), ["notes.txt"]);
    let left: Vec<_> = diff.left_behind.iter().map(|left| (left.path.to_str(), left.reason)).collect();
    ensure_eq!(left, [(Some("lib/sub module"), LeftBehindReason::Submodule)]);
    let patch = workspace.files().download(&diff.left_behind[0].rescue, 1 << 20).await?;
    let rescued =
        repo.sh_on(r#"cd lib/*/ && git apply "$top/input" && cat inner.txt new.txt nested/*"#, &patch).await?;
    ensure_eq!(rescued, "inner\ncommitted\nnew\ndeep");
    Ok(())
}

async fn lfs_content_arrives_and_edits_come_back_as_pointers(cx: Cx) -> Outcome {
    let repo = cx.repo(LFS).await?;
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let seen = warnings.clone();
    let spec = cx.spec(repo.head()).on_progress(move |news| {
        if let Progress::Warning(text) = news {
            seen.lock().push(text);
        }
    });
    let workspace = cx.create(&spec).await?;
    let warnings = warnings.lock().concat();
    ensure!(warnings.contains("1 Git LFS file"), "no warning names the missing content: {warnings:?}");
    sh(&workspace, "touch have.big lack.big").await?;
    ensure!(workspace.fetch_diff().await?.is_empty(), "untouched LFS files are in the diff");
    if warnings.contains("not on PATH") {
        return Err(super::Stop::Skipped("git is set to use git-lfs, which is missing".into()));
    }
    ensure_eq!(sh(&workspace, "cat have.big; head -c 7 lack.big; echo changed >have.big").await?, "content\nversion");
    let diff = workspace.fetch_diff().await?;
    let look = r#"oid=$(git show "$1:have.big" | sed -n 's/^oid sha256://p'); cat .git/lfs/objects/*/*/"$oid""#;
    ensure_eq!(deliver(&repo, &diff).await?.sh_with(look, &diff.commit).await?, "changed");

    // A stash comes back as a patch, which has only the pointer.
    sh(&workspace, "echo stashed >have.big; git stash -q").await?;
    let clone = deliver(&repo, &workspace.fetch_diff().await?).await?;
    ensure_eq!(clone.sh("cat .git/lfs/objects/*/*/*").await?, "stashed");
    Ok(())
}
