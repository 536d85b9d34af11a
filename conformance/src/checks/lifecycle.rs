use std::time::{Duration, SystemTime};

use sandfan_core::{
    Cancel, Capability, Command, DiffOptions, ErrorKind, Labels, Provider, Source, Workspace, WorkspaceStatus,
};

use super::Outcome;
use super::helpers::{eventually, is_listed, kind, sh};
use crate::context::Cx;

checks![
    provider_accepts_its_credentials,
    create_keeps_the_callers_id_and_labels: 1,
    creating_one_id_twice_gives_one_workspace: 1,
    a_reused_spec_is_refused: 1,
    two_workspaces_may_have_one_name: 2,
    dropping_the_handle_ends_nothing: 1,
    a_workspace_that_is_to_be_collected_can_be_reopened: 1,
    an_unknown_id_is_not_found_and_needs_no_removing,
    destroy_removes_the_workspace_and_can_be_repeated: 1,
    a_removed_workspace_is_lost_to_its_handles: 1,
    a_failed_create_leaves_nothing,
    a_cancelled_create_leaves_nothing: 1,
    a_dropped_create_can_be_removed_for_good: 1,
    an_unsafe_label_is_refused,
    keep_alive_accepts_a_near_time,
    errors_name_the_provider,
    a_new_workspace_has_nothing_of_the_one_before: 8 or 2 with Isolation,
];

async fn provider_accepts_its_credentials(cx: Cx) -> Outcome {
    Ok(cx.provider().check().await?)
}

async fn create_keeps_the_callers_id_and_labels(cx: Cx) -> Outcome {
    let spec = cx.standard_spec().await?.name("Fix-1.0");
    let workspace = cx.create(&spec).await?;
    ensure_eq!(workspace.id(), spec.get_id());
    eventually("the workspace is listed", || is_listed(&cx, spec.get_id())).await?;
    let listed = cx.provider().list().await?.into_iter().find(|info| info.id == *spec.get_id());
    let labels = Labels::new(Some("conformance".into()), Some("Fix-1.0".into()));
    let expected = (labels, workspace.files().root().to_owned(), WorkspaceStatus::Ready);
    ensure_eq!(listed.map(|info| (info.labels, info.path, info.status)), Some(expected));
    Ok(())
}

async fn creating_one_id_twice_gives_one_workspace(cx: Cx) -> Outcome {
    let spec = cx.standard_spec().await?;
    let (first, second) = tokio::try_join!(cx.create(&spec), cx.create(&spec))?;
    sh(&first, "echo kept >work.txt").await?;
    let third = cx.create(&spec).await?;
    ensure_eq!(sh(&second, "cat work.txt").await?, "kept");
    ensure_eq!(sh(&third, "cat work.txt").await?, "kept");
    Ok(())
}

async fn a_reused_spec_is_refused(cx: Cx) -> Outcome {
    let spec = cx.standard_spec().await?;
    let id = spec.get_id().clone();
    let spec = spec.single_use_id(id);
    let workspace = cx.create(&spec).await?;
    ensure_eq!(kind(cx.create(&spec.name("second")).await), Some(ErrorKind::InvalidInput));
    ensure_eq!(sh(&workspace, "cat version").await?, "third");
    Ok(())
}

async fn two_workspaces_may_have_one_name(cx: Cx) -> Outcome {
    let first = cx.create(&cx.standard_spec().await?.name("same")).await?;
    let second = cx.create(&cx.standard_spec().await?.name("same")).await?;
    sh(&first, "echo first >work.txt").await?;
    sh(&second, "! test -e work.txt && echo second >work.txt").await?;
    first.destroy().await?;
    ensure_eq!(sh(&second, "cat work.txt").await?, "second");
    Ok(())
}

async fn dropping_the_handle_ends_nothing(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let id = workspace.id().clone();
    sh(&workspace, "echo kept >work.txt").await?;
    drop(workspace);
    let again = cx.provider().attach(&id).await?;
    ensure_eq!(sh(&again, "cat work.txt").await?, "kept");
    ensure_eq!(again.fetch_diff().await?.files.len(), 1);
    Ok(())
}

async fn a_workspace_that_is_to_be_collected_can_be_reopened(cx: Cx) -> Outcome {
    let (spec, job) = (cx.standard_spec().await?.collect_within(Duration::from_secs(3600)), "work".parse()?);
    ensure_eq!(kind(cx.provider().reopen(&spec).await), Some(ErrorKind::NotFound));
    cx.create(&spec).await?.jobs().start(&job, &Command::shell("echo kept >work.txt")).await?;
    let again = cx.provider().reopen(&spec).await?;
    again.jobs().attach(&job).wait().await?;
    ensure_eq!(sh(&again, "cat work.txt").await?, "kept");
    again.destroy().await?;
    eventually("the workspace is no longer listed", async || Ok(!is_listed(&cx, spec.get_id()).await?)).await
}

async fn an_unknown_id_is_not_found_and_needs_no_removing(cx: Cx) -> Outcome {
    let spec = cx.spec(Source::Empty);
    ensure_eq!(kind(cx.provider().attach(spec.get_id()).await), Some(ErrorKind::NotFound));
    Ok(cx.provider().remove(spec.get_id()).await?)
}

async fn destroy_removes_the_workspace_and_can_be_repeated(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "mkdir -p locked/in && echo x >locked/in/file && chmod 500 locked/in locked").await?;
    tokio::try_join!(workspace.destroy(), workspace.destroy())?;
    workspace.destroy().await?;
    ensure_eq!(kind(cx.provider().attach(workspace.id()).await), Some(ErrorKind::NotFound));
    eventually("the workspace leaves the list", || async { Ok(!is_listed(&cx, workspace.id()).await?) }).await
}

async fn a_removed_workspace_is_lost_to_its_handles(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    cx.provider().remove(workspace.id()).await?;
    let (lost, command) = (Some(ErrorKind::WorkspaceLost), Command::new("true"));
    ensure_eq!(kind(workspace.exec(&command).await), lost);
    ensure_eq!(kind(workspace.fetch_diff_with(&DiffOptions::default()).await), lost);
    ensure_eq!(kind(workspace.files().read("notes.txt").await), lost);
    ensure_eq!(kind(workspace.jobs().start(&"late".parse()?, &command).await), lost);
    Ok(())
}

async fn a_failed_create_leaves_nothing(cx: Cx) -> Outcome {
    let spec = cx.spec(Source::commit(cx.standard_repo().await?.path(), "--no-such-revision"));
    ensure_eq!(kind(cx.create(&spec).await), Some(ErrorKind::NotFound));
    ensure!(!is_listed(&cx, spec.get_id()).await?, "the workspace is listed");
    Ok(())
}

async fn a_cancelled_create_leaves_nothing(cx: Cx) -> Outcome {
    let cancel = Cancel::new();
    let on_news = cancel.clone();
    // The step that matters most is the last one, when there is the most to undo.
    let spec = cx.standard_spec().await?.cancel_with(cancel).on_progress(move |news| {
        if format!("{news:?}").contains("checking") {
            on_news.cancel();
        }
    });
    match cx.provider().create(&spec).await {
        Ok(workspace) => ensure_eq!(sh(&workspace, "cat version").await?, "third"),
        Err(error) => {
            ensure_eq!(error.kind(), ErrorKind::Cancelled);
            eventually("nothing is listed", || async { Ok(!is_listed(&cx, spec.get_id()).await?) }).await?;
        }
    }
    Ok(())
}

async fn a_dropped_create_can_be_removed_for_good(cx: Cx) -> Outcome {
    let under_way = Cancel::new();
    let on_news = under_way.clone();
    let spec = cx.standard_spec().await?.on_progress(move |news| {
        if ["starting", "checking"].iter().any(|word| format!("{news:?}").contains(word)) {
            on_news.cancel();
        }
    });
    under_way.unless(cx.provider().create(&spec)).await.ok();
    cx.provider().remove(spec.get_id()).await?;
    // What was under way would have finished by now.
    cx.fresh().await?;
    ensure_eq!(kind(cx.provider().attach(spec.get_id()).await), Some(ErrorKind::NotFound));
    eventually("nothing is listed", async || Ok(!is_listed(&cx, spec.get_id()).await?)).await
}

async fn an_unsafe_label_is_refused(cx: Cx) -> Outcome {
    let spec = cx.standard_spec().await?.name("../escape");
    ensure_eq!(kind(cx.create(&spec).await), Some(ErrorKind::InvalidInput));
    Ok(())
}

async fn keep_alive_accepts_a_near_time(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    workspace.keep_alive(SystemTime::now() + Duration::from_secs(600)).await?;
    ensure_eq!(sh(&workspace, "echo alive").await?, "alive");
    Ok(())
}

async fn errors_name_the_provider(cx: Cx) -> Outcome {
    let error = cx.shared().await?.exec(&Command::new("sandfan-no-such-program")).await.err();
    ensure_eq!(error.and_then(|error| error.provider()), Some(cx.provider().kind()));
    Ok(())
}

/// Every file with its type, mode, links and content, then all that git keeps for one work tree.
const PORTRAIT: &str = r#"
    find . -path ./.git -prune -o -print | sort | while read -r path; do
      set -- $(ls -ld "$path"); echo "$path $1"
      [ ! -f "$path" ] || echo "$2 $(git hash-object --stdin <"$path")"
    done
    git ls-files -v -s; git status --porcelain --ignored; git rev-parse --abbrev-ref HEAD
    git for-each-ref --format='%(refname)' refs/worktree refs/bisect; git reflog | wc -l; ls "$(git rev-parse --git-dir)""#;

/// A provider may use a tree again. Each of these survives `git reset --hard` and `git clean`.
async fn a_new_workspace_has_nothing_of_the_one_before(cx: Cx) -> Outcome {
    let messes = [
        "git update-index --skip-worktree notes.txt; echo hidden >>notes.txt; git update-index --assume-unchanged version",
        "cp -p version kept; echo THIRD >version; touch -r kept version; chmod 600 data.bin; ln crlf.txt linked.ignored",
        "mkfifo src/pipe; git init -q src; mkdir -p build/deep; touch build/deep/file; chmod 500 build/deep",
        r#"git update-ref refs/worktree/mine HEAD; git update-ref refs/bisect/bad HEAD; touch "$(git rev-parse --git-dir)/index.lock""#,
        "chmod 700 src",
        "rm -rf src link; ln -s version src; mkdir link",
        "chmod 710 .",
    ];
    let repo = cx.repo("").await?;
    let mut workspace = cx.start(repo.head()).await?;
    let new = sh(&workspace, PORTRAIT).await?;
    // On a cloud each round costs a sandbox, and finds nothing that the first did not.
    let at_once = if cx.provider().capabilities().has(Capability::Isolation) { messes.len() } else { 1 };
    for mess in messes.chunks(at_once) {
        sh(&workspace, mess.join("\n")).await?;
        workspace.destroy().await?;
        workspace = cx.start(repo.head()).await?;
        let found = sh(&workspace, PORTRAIT).await?;
        ensure!(found == new, "after `{}`, a new workspace has:\n{found}\nand not:\n{new}", mess.join("; "));
        ensure!(workspace.fetch_diff().await?.is_empty(), "a new workspace starts with changes");
    }
    Ok(())
}
