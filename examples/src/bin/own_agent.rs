//! Drives a run with an agent loop of one's own, and consumes its events. Run it in any git repository.
//!
//! The runner gives the loop a workspace, then saves and verifies its work. This one needs no model: it
//! adds a word to a file until the file has as many as its prompt asks for.
#![allow(clippy::print_stdout)]

use futures::StreamExt;
use sandfan::runner::{Assignment, Event, Plan, Task};
use sandfan::{AnyWorkspace, Command, Config, Error, Repo, Result, Workspace};

async fn count_up(workspace: AnyWorkspace, assignment: Assignment) -> Result<String> {
    let goal: usize = assignment.prompt().parse().map_err(|_| Error::invalid("the prompt is not a number"))?;
    loop {
        // A real agent would ask its model for the next command here.
        let step = Command::shell(r#"echo word >>"$SANDFAN_TASK.txt" && wc -w <"$SANDFAN_TASK.txt""#);
        let seen = workspace.exec(&assignment.equip(step)).await?;
        let words: usize = seen.stdout_text().trim().parse().map_err(|_| Error::other(seen.stderr_text()))?;
        assignment.log(format!("{words} of {goal}")).await;
        if words >= goal {
            return Ok(format!("wrote {words} words"));
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let runner = Config::discover(".").await?.runner(Repo::discover(".").await?).agent_fn("counter", count_up);
    let plan = Plan::from_iter([
        Task::prompt("first", "counter", "2").verify("test -s first.txt"),
        Task::prompt("second", "counter", "1").after("first").verify("test -s first.txt"),
    ]);
    let mut run = runner.start(plan).await?;
    while let Some(event) = run.next().await {
        match event {
            Event::Activity { task, text, .. } => println!("[{task}] {}", sandfan::text::printable(&text)),
            Event::TaskEnded { task, outcome, .. } => println!("[{task}] {}", outcome.status),
            _ => {}
        }
    }
    let state = run.wait().await;
    for task in &state.tasks {
        println!("{}: {}", task.branch.as_deref().unwrap_or("no branch"), task.result.as_deref().unwrap_or_default());
    }
    state.succeeded().then_some(()).ok_or_else(|| Error::other("a task did not succeed"))
}
