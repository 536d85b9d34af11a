//! The five verbs, on whichever provider the config chooses. Run it in any git repository.
#![allow(clippy::print_stdout)]

use futures::TryStreamExt;
use sandfan::{AnyWorkspace, Chunk, Command, Config, Result, Source, Spec, Workspace};

#[tokio::main]
async fn main() -> Result<()> {
    let provider = Config::discover(".").await?.default_provider()?;
    let workspace = AnyWorkspace::create(&provider, &Spec::new(Source::head("."))).await?;
    let worked = work(&workspace).await;
    workspace.destroy().await.and(worked)
}

async fn work(workspace: &AnyWorkspace) -> Result<()> {
    let output = workspace.exec(&Command::shell("echo hello | tee greeting.txt")).await?;
    print!("exec: {}", output.stdout_text());
    let mut status = workspace.stream(&Command::new("git").args(["status", "--short"])).await?;
    while let Some(Chunk::Stdout(bytes) | Chunk::Stderr(bytes)) = status.try_next().await? {
        print!("stream: {}", String::from_utf8_lossy(&bytes));
    }
    for file in workspace.fetch_diff().await?.files {
        println!("diff: {:?} {}", file.kind, file.path.display());
    }
    Ok(())
}
