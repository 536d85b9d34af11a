use futures::future::try_join_all;
use sandfan_core::{Command, DiffOptions, Workspace};

use super::Outcome;
use super::helpers::{deliver, paths, scratch_word, sh};
use crate::context::Cx;

checks![
    two_dozen_commands_run_at_the_same_time,
    workspaces_created_together_keep_their_own_changes: 8,
    pruning_in_one_workspace_leaves_another_whole: 2,
    fetching_never_blocks_the_agents_commits: 1,
    fetches_at_the_same_time_agree: 1,
];

/// No command can end before all have started, so a provider that queues them never finishes.
async fn two_dozen_commands_run_at_the_same_time(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let gate = scratch_word(&workspace);
    let meet = |number| format!("echo >>{gate}; until [ $(wc -l <{gate}) -ge 24 ]; do sleep 1; done; echo {number}");
    let outputs = try_join_all((0..24).map(|number| sh(&workspace, meet(number)))).await?;
    ensure_eq!(outputs, (0..24).map(|number| number.to_string()).collect::<Vec<_>>());
    Ok(())
}

async fn workspaces_created_together_keep_their_own_changes(cx: Cx) -> Outcome {
    let one = |number: u32| {
        let cx = &cx;
        async move {
            let workspace = cx.fresh().await?;
            sh(&workspace, format!("echo {number} >{number}.txt")).await?;
            ensure_eq!(paths(&workspace.fetch_diff().await?), [format!("{number}.txt")]);
            Ok(workspace.destroy().await?)
        }
    };
    try_join_all((0..8).map(one)).await.map(drop)
}

async fn pruning_in_one_workspace_leaves_another_whole(cx: Cx) -> Outcome {
    let repo = cx.repo("").await?;
    let (first, second) = tokio::try_join!(cx.start(repo.head()), cx.start(repo.head()))?;
    sh(&first, "git worktree prune && git gc -q --prune=now").await?;
    sh(&second, "echo more >>notes.txt && git commit -qam more").await?;
    ensure_eq!(paths(&second.fetch_diff().await?), ["notes.txt"]);
    Ok(())
}

async fn fetching_never_blocks_the_agents_commits(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let commits = "n=0; while [ $((n += 1)) -le 100 ]; do echo $n >count; git add count; git commit -qm $n; done";
    let agent = workspace.stream(&Command::shell(format!("set -e; {commits}"))).await?;
    let fetch_forever = async {
        loop {
            if let Err(error) = workspace.fetch_diff_with(&DiffOptions::default().without_patch()).await {
                break error;
            }
        }
    };
    let output = tokio::select! {
        output = agent.wait_with_output(1000) => output?,
        error = fetch_forever => return Err(error.into()),
    };
    ensure!(output.status.success(), "the agent's git failed: {}", output.stderr_text());
    let diff = workspace.fetch_diff().await?;
    let clone = deliver(cx.standard_repo().await?, &diff).await?;
    ensure_eq!(clone.sh_with(r#"git rev-list --count "HEAD..$1""#, &diff.commit).await?, "100");
    Ok(())
}

async fn fetches_at_the_same_time_agree(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "echo more >>notes.txt").await?;
    let diffs = try_join_all((0..4).map(|_| workspace.fetch_diff())).await?;
    ensure!(diffs.iter().all(|diff| diff.tree == diffs[0].tree && paths(diff) == ["notes.txt"]), "they differ");
    Ok(())
}
