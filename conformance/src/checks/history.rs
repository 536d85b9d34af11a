//! What a diff says of the history that a workspace has made.

use sandfan_core::{Ancestry, AnyWorkspace, Diff, Unfinished, Workspace};

use super::Outcome;
use super::helpers::{deliver, paths, sh};
use crate::context::Cx;

checks![
    commits_and_merges_keep_their_ids: 1,
    fetching_again_works_after_commits_an_amend_and_a_gc: 1,
    a_commit_has_no_parent_that_it_was_not_built_on: 1,
    a_half_done_merge_rebase_or_cherry_pick_is_saved_and_named: 1,
    work_that_is_not_under_head_is_not_lost: 1,
    commits_outlast_the_work_tree: 1,
    harmless_faults_in_history_do_not_block_the_import: 1,
];

/// The ids of the diff's commit and all its ancestors, once it is imported.
async fn history(cx: &Cx, diff: &Diff) -> Outcome<String> {
    let clone = deliver(cx.standard_repo().await?, diff).await?;
    Ok(clone.sh_with(r#"git rev-list "$1""#, &diff.commit).await?)
}

/// Runs `edits`, and checks that the workspace's `HEAD` arrives with its id.
async fn after(cx: &Cx, workspace: &AnyWorkspace, edits: &str) -> Outcome<(Diff, String)> {
    sh(workspace, edits).await?;
    let diff = workspace.fetch_diff().await?;
    let history = history(cx, &diff).await?;
    ensure!(history.contains(&sh(workspace, "git rev-parse HEAD").await?), "HEAD is missing after `{edits}`");
    Ok((diff, history))
}

async fn commits_and_merges_keep_their_ids(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = "base=$(git rev-parse HEAD); echo a >a; git add a; git commit -qm a; side=$(git rev-parse HEAD)
        git checkout -q --detach $base; echo b >b; git add b; git commit -qm b; git merge -q --no-edit $side";
    let (diff, _) = after(&cx, &workspace, edits).await?;
    ensure_eq!(diff.commit.as_str(), sh(&workspace, "git rev-parse HEAD").await?);
    ensure_eq!(paths(&diff), ["a", "b"]);
    ensure_eq!((diff.ancestry, diff.unfinished), (Ancestry::Descends, None));
    Ok(())
}

async fn fetching_again_works_after_commits_an_amend_and_a_gc(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    for step in [
        "echo a >a; git add a; git commit -qm a",
        "echo b >b; git add b; git commit -qm b",
        "git commit -q --amend -m c",
        "git reset -q --soft HEAD~2; git commit -q --amend -m rewritten; git reflog expire --expire=now HEAD; git gc -q --prune=now",
    ] {
        let (diff, _) = after(&cx, &workspace, step).await?;
        ensure!(diff.pack.len() < 2000, "a pack of {} bytes came back after `{step}`", diff.pack.len());
    }
    Ok(())
}

/// With the base as a false parent, merging the commit would undo what the base had changed.
async fn a_commit_has_no_parent_that_it_was_not_built_on(cx: Cx) -> Outcome {
    let (workspace, first) = (cx.fresh().await?, cx.standard_repo().await?.sh("git rev-parse HEAD~2").await?);
    for (edits, ancestry) in [
        ("git switch -qc older HEAD~; echo a >a; git add a; git commit -qm a; echo b >b", Ancestry::Switched),
        ("git switch -q main; git reset -q --hard HEAD~", Ancestry::Rewritten),
        (
            "git switch -q --detach refs/worktree/sandfan/base; git add b; git commit -q --amend -m b",
            Ancestry::Rewritten,
        ),
        ("git checkout -q --detach HEAD~; git commit -q --amend -m oldest", Ancestry::Rewritten),
        ("git checkout -q --orphan orphan; git commit -qm orphan; echo c >c", Ancestry::Rewritten),
    ] {
        let (diff, history) = after(&cx, &workspace, edits).await?;
        ensure!(!history.contains(diff.base.as_str()), "the base is a false parent after `{edits}`");
        ensure!(history.contains(&first) || edits.contains("orphan"), "no history is shared after `{edits}`");
        ensure_eq!((edits, diff.ancestry), (edits, ancestry));
    }
    Ok(())
}

async fn a_half_done_merge_rebase_or_cherry_pick_is_saved_and_named(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let rivals = "git switch -qc side; echo ours >version; git commit -qam ours
        git switch -q main; echo theirs >version; git commit -qam theirs";
    sh(&workspace, rivals).await?;
    for (verb, unfinished) in
        [("merge", Unfinished::Merge), ("rebase", Unfinished::Rebase), ("cherry-pick", Unfinished::CherryPick)]
    {
        let (diff, _) = after(&cx, &workspace, &format!("! git {verb} side >/dev/null 2>&1; echo x >{verb}")).await?;
        ensure_eq!((diff.unfinished, paths(&diff)), (Some(unfinished), vec![verb.into(), "version".into()]));
        sh(&workspace, format!("git {verb} --abort; rm {verb}")).await?;
    }
    ensure_eq!(workspace.fetch_diff().await?.unfinished, None);
    Ok(())
}

async fn work_that_is_not_under_head_is_not_lost(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = r#"echo stashed >version; git stash -q; echo untracked >new; git stash -qu
        git worktree add -q --detach trees/x; echo nested >trees/x/version
        git checkout -qb side; echo branched >version; git commit -qam side; git checkout -q --detach HEAD~
        echo detached >version; git commit -qam detached; git checkout -q --detach HEAD~
        for word in early late; do echo $word >$word; git add $word; git commit -qm $word; done
        ! git rebase -q --exec false HEAD~2 2>/dev/null"#;
    sh(&workspace, edits).await?;
    let (diff, mut kept) = (workspace.fetch_diff().await?, String::new());
    for left in &diff.left_behind {
        kept += &String::from_utf8_lossy(&workspace.files().read(&left.rescue).await?);
    }
    let lines = ["+stashed", "+untracked", "+branched", "+detached", "+nested", "+late"];
    let lost = Vec::from_iter(lines.into_iter().filter(|line| !kept.contains(line)));
    ensure_eq!((paths(&diff), lost), (vec!["early".into()], vec![]));
    Ok(())
}

/// `git clean -ffdx` in the user's checkout does this to a worktree.
async fn commits_outlast_the_work_tree(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = r#"echo a >a; git add a; git commit -qm a; echo b >b; git add b
        tree=$PWD; cd /; rm -rf "$tree" 2>/dev/null || :; ls -d "$tree" 2>/dev/null || :"#;
    // A tree that is a mount point, or whose parent is another user's, can only be emptied.
    if !sh(&workspace, edits).await?.is_empty() {
        let diff = workspace.fetch_diff().await?;
        ensure_eq!(history(&cx, &diff).await?.lines().count(), 5);
        return Ok(());
    }
    let diff = workspace.fetch_diff().await?;
    ensure_eq!((paths(&diff), diff.unfinished), (vec!["a".into(), "b".into()], Some(Unfinished::FilesDeleted)));
    Ok(())
}

async fn harmless_faults_in_history_do_not_block_the_import(cx: Cx) -> Outcome {
    let repo = cx.repo("").await?;
    let workspace = cx.start(repo.head()).await?;
    let odd = r#"git update-ref HEAD "$(git cat-file commit HEAD | sed "s/^parent .*/parent $(git rev-parse HEAD)/; s/^author.*/&0/" |
        git hash-object -t commit -w --literally --stdin)""#;
    sh(&workspace, odd).await?;
    Ok(sandfan_git::Repo::discover(repo.path()).await?.import(&workspace.fetch_diff().await?).await?)
}
