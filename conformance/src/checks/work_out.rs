use sandfan_core::{AnyWorkspace, ChangeKind, Diff, DiffOptions, ErrorKind, FileChange, LeftBehindReason, Workspace};

use super::Outcome;
use super::helpers::{deliver, kind, paths, sh};
use crate::context::Cx;

checks![
    no_change_gives_an_empty_diff: 1,
    files_have_a_status_and_counts: 1,
    staged_unstaged_and_untracked_changes_all_arrive: 1,
    binary_files_and_line_endings_are_exact: 1,
    modes_and_symlinks_arrive: 1,
    renames_and_files_that_become_folders_arrive: 1,
    odd_names_arrive: 1,
    ignored_files_stay_out_unless_tracked_or_forced: 1,
    a_same_size_edit_straight_after_add_is_seen: 1,
    index_flags_hide_no_edit: 1,
    nested_repositories_arrive_as_files: 1,
    a_repository_in_the_place_of_a_file_arrives_as_files: 1,
    ignored_files_are_named_when_they_are_all_the_work: 1,
    a_link_in_the_place_of_an_ignored_folder_stays_out: 1,
    fetching_disturbs_neither_index_nor_head_and_needs_no_lock: 1,
    saving_needs_no_identity_hook_or_signing_key: 1,
    deleting_dot_git_loses_no_work: 1,
    a_large_change_arrives: 1,
    the_options_set_the_message_the_patch_and_the_limit: 1,
    new_files_past_the_size_limit_are_left_behind_by_name: 1,
    artifacts_are_named_and_stay_out_of_the_tree: 1,
    by_products_stay_out_until_they_are_changed: 1,
    git_finds_no_repository_above_the_work_tree: 1,
    a_submodule_that_exists_only_here_arrives_as_files: 1,
    an_unreadable_folder_is_not_taken_for_an_empty_one: 1,
    a_by_product_never_displaces_work: 1,
];

/// Makes `edits` in a workspace and `plain` in a clone on the host. The diff must hold the tree that
/// plain git finds there.
async fn compare(cx: &Cx, edits: &'static str, plain: &'static str) -> Outcome<(AnyWorkspace, Diff)> {
    let (repo, workspace) = (cx.standard_repo().await?, cx.fresh().await?);
    sh(&workspace, edits).await?;
    let diff = workspace.fetch_diff().await?;
    let expected = repo.cloned(plain).await?.sh("git add -A && git write-tree").await?;
    ensure!(diff.tree.as_str() == expected, "plain git gives another tree; the diff lists {:?}", paths(&diff));
    deliver(repo, &diff).await?;
    Ok((workspace, diff))
}

async fn same_tree(cx: &Cx, edits: &'static str) -> Outcome {
    compare(cx, edits, edits).await.map(drop)
}

async fn no_change_gives_an_empty_diff(cx: Cx) -> Outcome {
    let (_, diff) = compare(&cx, "touch notes.txt; mkdir empty; echo x >a.ignored; mkfifo pipe", "").await?;
    ensure!(diff.is_empty() && diff.files.is_empty() && diff.patch.is_empty(), "the diff lists {:?}", paths(&diff));
    Ok(())
}

async fn files_have_a_status_and_counts(cx: Cx) -> Outcome {
    let edits = r"printf 'one\n2\nthree\nfour\n' >notes.txt; rm version; echo new >new.txt; printf '\000' >>data.bin
        rm link; echo file >link";
    let (_, diff) = compare(&cx, edits, edits).await?;
    let expected = [
        ("data.bin", ChangeKind::Modified, None),
        ("link", ChangeKind::TypeChanged, Some((1, 1))),
        ("new.txt", ChangeKind::Added, Some((1, 0))),
        ("notes.txt", ChangeKind::Modified, Some((2, 1))),
        ("version", ChangeKind::Deleted, Some((0, 1))),
    ];
    ensure_eq!(diff.files, expected.map(|(path, kind, lines)| FileChange::new(path.into(), kind, lines)));
    Ok(())
}

async fn staged_unstaged_and_untracked_changes_all_arrive(cx: Cx) -> Outcome {
    same_tree(
        &cx,
        "echo staged >>notes.txt; git add notes.txt; echo unstaged >>notes.txt; git rm -q version
        mkdir -p a/b; echo untracked >a/b/c; echo intended >i; git add -N i; : >empty",
    )
    .await
}

async fn binary_files_and_line_endings_are_exact(cx: Cx) -> Outcome {
    same_tree(&cx, r"printf 'x\000\377y' >new.bin; printf 'a\r\nB\r\n' >crlf.txt; printf 'no newline  ' >notes.txt")
        .await
}

async fn modes_and_symlinks_arrive(cx: Cx) -> Outcome {
    same_tree(
        &cx,
        "chmod -x tool.sh; chmod +x notes.txt; echo x >new.sh; chmod 700 new.sh; rm link
        ln -s /etc/passwd link; ln -s nowhere dangling; ln -s src folder-link",
    )
    .await
}

async fn renames_and_files_that_become_folders_arrive(cx: Cx) -> Outcome {
    same_tree(&cx, "git mv notes.txt moved.txt; rm version; mkdir version; echo x >version/in; rm -r src; echo y >src")
        .await
}

async fn odd_names_arrive(cx: Cx) -> Outcome {
    same_tree(
        &cx,
        r#"for name in é 'a b' -rf ':(top)x' '*' 'q"uote' 'back\slash' "$(printf 'new\nline')" "$(printf 'tab\tx')"; do
          echo x >"./$name"
        done
        # Some file systems refuse a name that is not UTF-8.
        (echo x >"$(printf 'latin\351')") 2>/dev/null || :"#,
    )
    .await
}

async fn ignored_files_stay_out_unless_tracked_or_forced(cx: Cx) -> Outcome {
    same_tree(
        &cx,
        "echo x >a.ignored; mkdir build; echo x >build/out; echo more >>tracked.ignored
        echo x >forced.ignored; git add -f forced.ignored",
    )
    .await
}

async fn a_same_size_edit_straight_after_add_is_seen(cx: Cx) -> Outcome {
    same_tree(&cx, "echo aaaa >fast; git add fast; echo bbbb >fast; sleep 1").await
}

async fn index_flags_hide_no_edit(cx: Cx) -> Outcome {
    let edits = "git update-index --assume-unchanged notes.txt; git update-index --skip-worktree version
        echo a >notes.txt; echo b >version";
    compare(&cx, edits, "echo a >notes.txt; echo b >version").await.map(drop)
}

async fn nested_repositories_arrive_as_files(cx: Cx) -> Outcome {
    let edits = "for d in bare done done/deeper added é; do mkdir $d; echo $d >$d/file; git init -q $d; done
        for d in done/deeper added; do git -C $d add file; git -C $d -c user.name=n -c user.email=e@x commit -qm x; done
        git add added 2>/dev/null";
    compare(&cx, edits, "for d in bare done done/deeper added é; do mkdir $d; echo $d >$d/file; done").await.map(drop)
}

async fn a_repository_in_the_place_of_a_file_arrives_as_files(cx: Cx) -> Outcome {
    let folders = "for d in version link; do rm $d; mkdir $d; echo $d >$d/file; done";
    let edits = "for d in version link; do rm $d; mkdir $d; echo $d >$d/file; git init -q $d; done
        git -C link add file; git -C link -c user.name=n -c user.email=e@x commit -qm x";
    compare(&cx, edits, folders).await.map(drop)
}

async fn ignored_files_are_named_when_they_are_all_the_work(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "mkdir build; echo set-up >build/installed").await?;
    workspace.set_aside(&DiffOptions::default(), None).await?;
    sh(&workspace, "echo work >build/plan.md; mkdir build/__pycache__; echo cache >build/__pycache__/x").await?;
    let diff = workspace.fetch_diff_with(&DiffOptions::default().keep_ignored()).await?;
    let left = Vec::from_iter(diff.left_behind.iter().map(|left| (left.path.to_str(), left.reason)));
    ensure_eq!(left, [(Some("build/plan.md"), LeftBehindReason::Ignored)]);
    ensure_eq!(workspace.files().read(&diff.left_behind[0].rescue).await?, "work\n");
    Ok(())
}

/// Once merged, the link would replace the user's own `build`.
async fn a_link_in_the_place_of_an_ignored_folder_stays_out(cx: Cx) -> Outcome {
    compare(&cx, "ln -s /tmp build; ln -s /tmp src/build; ln -s /tmp other", "ln -s /tmp other").await.map(drop)
}

async fn fetching_disturbs_neither_index_nor_head_and_needs_no_lock(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = r#"echo a >a; git add a; echo b >b; echo c >>notes.txt; : >"$(git rev-parse --git-path index.lock)""#;
    sh(&workspace, edits).await?;
    let state = r#"git hash-object --stdin <"$(git rev-parse --git-path index)"; git rev-parse HEAD; git --no-optional-locks status --porcelain"#;
    let before = sh(&workspace, state).await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["a", "b", "notes.txt"]);
    ensure_eq!(sh(&workspace, state).await?, before);
    Ok(())
}

async fn saving_needs_no_identity_hook_or_signing_key(cx: Cx) -> Outcome {
    let workspace = cx.start(cx.repo("").await?.head()).await?;
    let sabotage = r#"mkdir build; printf '#!/bin/sh\necho hook >>notes.txt; exit 1\n' >build/pre-commit; chmod +x build/*
        git config core.hooksPath build; git config user.name ''; git config user.email ''
        git config commit.gpgSign true; git config gpg.program false; echo edit >version"#;
    sh(&workspace, sabotage).await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["version"]);
    Ok(())
}

async fn deleting_dot_git_loses_no_work(cx: Cx) -> Outcome {
    let edits = "echo a >a; git add a; git commit -qm a; echo b >b; rm -rf .git";
    compare(&cx, edits, "echo a >a; echo b >b").await.map(drop)
}

async fn a_large_change_arrives(cx: Cx) -> Outcome {
    let edits = "mkdir many; n=0; while [ $((n += 1)) -le 1500 ]; do echo $n >many/$n; done
        for n in 1 2 3 4 5 6 7 8; do cat many/* many/* many/* many/* many/* many/* many/* many/*; done >big
        cat big big big big big big big big >bigger";
    same_tree(&cx, edits).await
}

async fn the_options_set_the_message_the_patch_and_the_limit(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "head -c 100000 /dev/urandom >noise").await?;
    let message = "-m 'it' $(stays)\n\n# text";
    let diff = workspace.fetch_diff_with(&DiffOptions::default().message(message)).await?;
    let clone = deliver(cx.standard_repo().await?, &diff).await?;
    ensure_eq!(clone.sh_with(r#"git log -1 --format=%B "$1""#, &diff.commit).await?, message);
    ensure_eq!(workspace.fetch_diff_with(&DiffOptions::default().without_patch()).await?.patch.len(), 0);
    let limited = workspace.fetch_diff_with(&DiffOptions::default().max_transfer(50_000)).await;
    ensure_eq!(kind(limited), Some(ErrorKind::TooLarge));
    Ok(())
}

async fn new_files_past_the_size_limit_are_left_behind_by_name(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = "big() { head -c $1 /dev/zero >\"./$2\"; }; big 1001 committed; git add committed; git commit -qm big
        big 1001 staged; git add staged; big 1001 '-new file'; big 1000 fits; big 1001 notes.txt";
    sh(&workspace, edits).await?;
    let diff = workspace.fetch_diff_with(&DiffOptions::default().max_file_size(1000)).await?;
    ensure_eq!(paths(&diff), ["committed", "fits", "notes.txt"]);
    let left: Vec<_> = diff.left_behind.iter().map(|left| (left.path.to_str(), left.reason)).collect();
    ensure_eq!(left, ["-new file", "staged"].map(|path| (Some(path), LeftBehindReason::TooLarge)));
    ensure_eq!(workspace.files().read(&diff.left_behind[0].rescue).await?.len(), 1001);
    Ok(())
}

async fn artifacts_are_named_and_stay_out_of_the_tree(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = "mkdir -p out/deep build; for file in 'out/a b' out/deep/c build/ignored.bin code; do echo $file >\"$file\"; done
        git add 'out/a b'; ln -s ../version out/link";
    sh(&workspace, edits).await?;
    let diff = workspace.fetch_diff_with(&DiffOptions::default().artifacts(["out/**", "**/*.bin"])).await?;
    ensure_eq!(paths(&diff), ["code", "out/link"]);
    for name in ["build/ignored.bin", "out/a b", "out/deep/c"] {
        let left = diff.left_behind.iter().find(|left| left.path.to_str() == Some(name));
        let left = left.ok_or_else(|| super::Stop::failed(format!("{name} is not named")))?;
        ensure_eq!(left.reason, LeftBehindReason::Artifact);
        ensure_eq!(workspace.files().read(&left.rescue).await?, format!("{name}\n"));
    }
    ensure!(diff.left_behind.iter().all(|left| !left.path.ends_with("link")), "a symlink is taken for an artifact");
    Ok(())
}

async fn by_products_stay_out_until_they_are_changed(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "echo x >'lock é'; echo x >generated; echo x >>notes.txt; rm crlf.txt").await?;
    workspace.set_aside(&DiffOptions::default(), None).await?;
    ensure!(workspace.fetch_diff().await?.is_empty(), "by-products are in the diff");
    sh(&workspace, "echo edited >>generated; echo work >work").await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["generated", "work"]);
    ensure_eq!(sh(&workspace, "cat lock*").await?, "x");
    Ok(())
}

async fn git_finds_no_repository_above_the_work_tree(cx: Cx) -> Outcome {
    let workspace = cx.start(cx.repo("").await?.head()).await?;
    ensure_eq!(sh(&workspace, "rm -rf .git; cd src; git rev-parse --git-dir 2>/dev/null || echo none").await?, "none");
    Ok(())
}

async fn a_submodule_that_exists_only_here_arrives_as_files(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let edits = "git init -q n; echo y >n/y; git -C n add y; git -C n -c user.name=n -c user.email=e@x commit -qm y
        git config -f .gitmodules submodule.n.path n; git add -A 2>/dev/null";
    sh(&workspace, edits).await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), [".gitmodules", "n/y"]);
    Ok(())
}

async fn an_unreadable_folder_is_not_taken_for_an_empty_one(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "mkdir locked; echo work >locked/file; chmod 000 locked").await?;
    // Root can read it all the same.
    if let Ok(diff) = workspace.fetch_diff().await {
        ensure!(paths(&diff) == ["locked/file"], "its work was passed over");
    }
    Ok(())
}

async fn a_by_product_never_displaces_work(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "rm -r version src").await?;
    workspace.set_aside(&DiffOptions::default(), None).await?;
    sh(&workspace, "mkdir version; echo x >version/in; echo x >src").await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["src", "src/main.rs", "version", "version/in"]);
    Ok(())
}
