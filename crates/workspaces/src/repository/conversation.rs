//! Keeps an agent's conversation with the run, and carries it into a follow-up's workspace.

use std::path::PathBuf;

use sandfan_core::{AnyWorkspace, Command, Result, Workspace};
use sandfan_runner::TaskContext;

use crate::records::Workspaces;

const MAX_CONVERSATION: usize = 256 * 1024 * 1024;

fn file(task: &TaskContext) -> PathBuf {
    task.run.stored.attempt(&task.state()).join("conversation.jsonl")
}

/// The agent keeps its conversations by folder, and where its variables say.
fn as_the_agent(task: &TaskContext, command: Command) -> Command {
    task.env.add_own(command).cwd(&task.spec().folders.dir)
}

pub(super) async fn keep(task: &TaskContext, workspace: &AnyWorkspace, session: Option<&str>) -> Result<()> {
    let Some(print) = task.agent().zip(session).and_then(|(agent, session)| agent.print_conversation(session)) else {
        return Ok(());
    };
    let output = workspace.exec(&as_the_agent(task, print).output_limit(MAX_CONVERSATION)).await?;
    if output.status.success() && !output.truncated() {
        Workspaces::of(task).store(&file(task), &output.stdout.into(), task.secrets().masker()).await?;
    }
    Ok(())
}

/// The session that a follow-up can continue in its new workspace.
pub(super) async fn restore(task: &TaskContext, workspace: &AnyWorkspace) -> Option<String> {
    let (agent, session) = task.agent().zip(task.state().session)?;
    let is_there = match (agent.restore_conversation(&session), tokio::fs::read(file(task)).await) {
        (Some(restore), Ok(content)) => {
            let restored = workspace.exec(&as_the_agent(task, restore).input(content)).await;
            restored.is_ok_and(|output| output.status.success())
        }
        (Some(_), Err(_)) => false,
        (None, _) => agent.checks_its_sessions() || !task.is_isolated(),
    };
    if !is_there {
        task.notice("the agent's conversation could not be carried over, so it is told what was said");
        return None;
    }
    Some(session)
}
