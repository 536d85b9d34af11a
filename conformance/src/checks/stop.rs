use std::time::Duration;

use sandfan_core::{AnyWorkspace, Capability, Command, Process, Provider, Signal, Workspace};

use super::Outcome;
use super::helpers::{DETACH, FOREVER, eventually, living, read_until, sh};
use crate::context::Cx;

checks![
    a_timeout_ends_the_whole_tree_and_keeps_the_output,
    a_timeout_first_asks_politely,
    a_command_that_ends_in_time_is_left_alone,
    kill_ends_the_whole_tree,
    kill_outruns_a_process_that_keeps_forking,
    kill_spares_other_commands,
    kill_after_the_end_takes_background_children,
    signals_can_be_caught,
    a_command_that_signals_its_group_hits_only_itself,
    dropping_a_process_kills_it,
    destroy_ends_every_process: 1,
    a_command_that_stops_its_group_still_times_out,
    kill_all_ends_every_process_and_leaves_the_workspace: 1,
];

/// Prints the pids of a tree that resists: it ignores `TERM`, and has a plain child, one in a new
/// session, one with no environment, and orphans of both sorts.
pub(super) fn stubborn_tree() -> Command {
    Command::shell(format!(
        "{DETACH}
        trap '' TERM
        echo $$
        sleep {FOREVER} & echo $!
        detach sleep {FOREVER} & echo $!
        env -i sleep {FOREVER} & echo $!
        (detach sleep {FOREVER} & echo $!)
        (env -i sleep {FOREVER} & echo $!)
        echo ready
        wait"
    ))
}

async fn start_tree(workspace: &AnyWorkspace) -> Outcome<(Process, String)> {
    let mut process = workspace.stream(&stubborn_tree()).await?;
    let pids = read_until(&mut process, "ready").await?;
    ensure_eq!(living(workspace, &pids).await?.lines().count(), 6);
    Ok((process, pids))
}

async fn a_timeout_ends_the_whole_tree_and_keeps_the_output(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let output = workspace.exec(&stubborn_tree().timeout(Duration::from_secs(3))).await?;
    ensure!(output.status.timed_out() && !output.status.success(), "the status is {}", output.status);
    ensure!(output.stdout_text().ends_with("ready\n"), "the output so far was lost");
    ensure_eq!(living(&workspace, &output.stdout_text()).await?, "");
    Ok(())
}

async fn a_timeout_first_asks_politely(cx: Cx) -> Outcome {
    let polite = Command::shell(format!("trap 'echo cleaned; exit 0' TERM; sleep {FOREVER} & wait"));
    let output = cx.shared().await?.exec(&polite.timeout(Duration::from_secs(2))).await?;
    ensure_eq!(output.stdout_text(), "cleaned\n");
    ensure!(output.status.timed_out() && !output.status.success(), "the status is {}", output.status);
    Ok(())
}

async fn a_command_that_ends_in_time_is_left_alone(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let quick = Command::shell(format!("sleep {FOREVER} >/dev/null 2>&1 & echo $!")).timeout(Duration::from_secs(3));
    let output = workspace.exec(&quick).await?;
    ensure!(output.status.success(), "the status is {}", output.status);
    tokio::time::sleep(Duration::from_secs(4)).await;
    ensure_eq!(living(&workspace, &output.stdout_text()).await?, output.stdout_text().trim());
    Ok(())
}

async fn kill_ends_the_whole_tree(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let (process, pids) = start_tree(&workspace).await?;
    process.handle().kill().await?;
    ensure_eq!(living(&workspace, &pids).await?, "");
    let status = process.wait().await?;
    ensure_eq!((status.code(), status.timed_out()), (137, false));
    Ok(())
}

async fn kill_outruns_a_process_that_keeps_forking(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let forker = format!("n=0; while [ $((n += 1)) -lt 200 ]; do sleep {FOREVER} & echo $!; done; wait");
    let mut process = workspace.stream(&Command::shell(forker)).await?;
    let first = read_until(&mut process, "\n").await?;
    process.handle().kill().await?;
    let rest = process.wait_with_output(100_000).await?;
    ensure_eq!(living(&workspace, &(first + &rest.stdout_text())).await?, "");
    Ok(())
}

async fn kill_spares_other_commands(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let ((victim, _), (_bystander, pids)) = tokio::try_join!(start_tree(&workspace), start_tree(&workspace))?;
    victim.handle().kill().await?;
    ensure_eq!(living(&workspace, &pids).await?.lines().count(), 6);
    Ok(())
}

async fn kill_after_the_end_takes_background_children(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let process = workspace.stream(&Command::shell(format!("sleep {FOREVER} & echo $!"))).await?;
    let handle = process.handle();
    let output = process.wait_with_output(100).await?;
    handle.kill().await?;
    handle.signal(Signal::Terminate).await?;
    ensure_eq!(living(&workspace, &output.stdout_text()).await?, "");
    ensure_eq!(handle.wait().await?, output.status);
    Ok(())
}

async fn signals_can_be_caught(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for (signal, name) in [(Signal::Interrupt, "INT"), (Signal::Terminate, "TERM"), (Signal::Hangup, "HUP")] {
        let script = format!("trap 'echo got {name}; exit 3' {name}; echo ready; while :; do sleep 1; done");
        let mut process = workspace.stream(&Command::shell(script)).await?;
        read_until(&mut process, "ready").await?;
        process.handle().signal(signal).await?;
        read_until(&mut process, &format!("got {name}")).await?;
        ensure_eq!(process.wait().await?.code(), 3);
    }
    Ok(())
}

async fn a_command_that_signals_its_group_hits_only_itself(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let (_bystander, pids) = start_tree(&workspace).await?;
    let output = workspace.exec(&Command::shell(format!("echo before; kill -TERM 0; sleep {FOREVER}"))).await?;
    ensure_eq!((output.stdout_text().as_ref(), output.status.code()), ("before\n", 143));
    ensure_eq!(living(&workspace, &pids).await?.lines().count(), 6);
    Ok(())
}

async fn dropping_a_process_kills_it(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let (process, pids) = start_tree(&workspace).await?;
    drop(process);
    eventually("the tree is dead", || async { Ok(living(&workspace, &pids).await?.is_empty()) }).await
}

async fn destroy_ends_every_process(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let (process, mut pids) = start_tree(&workspace).await?;
    pids += &sh(&workspace, format!("{DETACH}; detach sleep {FOREVER} & echo $!; env -i sleep {FOREVER} & echo $!"))
        .await?;
    let job = Command::shell(format!("echo $$ >pid.new; mv pid.new pid; exec sleep {FOREVER}"));
    workspace.jobs().start(&"sleeper".parse()?, &job).await?;
    pids = format!("{pids} {}", sh(&workspace, "until cat pid; do sleep 1; done").await?);
    workspace.destroy().await?;
    ensure!(!process.wait().await.is_ok_and(|status| status.success()), "a killed command succeeded");
    // Without isolation, another workspace sees the same processes.
    if !cx.provider().capabilities().has(Capability::Isolation) {
        ensure_eq!(living(&cx.shared().await?, &pids).await?, "");
    }
    Ok(())
}

async fn a_command_that_stops_its_group_still_times_out(cx: Cx) -> Outcome {
    let frozen = Command::shell(format!("kill -STOP 0; sleep {FOREVER}")).timeout(Duration::from_secs(2));
    ensure!(cx.shared().await?.exec(&frozen).await?.status.timed_out(), "it did not time out");
    Ok(())
}

async fn kill_all_ends_every_process_and_leaves_the_workspace(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    let (_process, pids) = start_tree(&workspace).await?;
    let pids = pids + &sh(&workspace, format!("env -i sleep {FOREVER} & echo $!")).await?;
    workspace.jobs().kill_all().await?;
    ensure_eq!(living(&workspace, &pids).await?, "");
    Ok(())
}
