//! Streams a command in a workspace that is made from a plain directory. It needs no repository.
//!
//! `stream_directory FOLDER 'make test'` leaves the folder as it is, and lists what the command changed.
#![allow(clippy::print_stdout, clippy::print_stderr)]

use futures::TryStreamExt;
use sandfan::{AnyWorkspace, Chunk, Command, Config, Error, Result, Source, Spec, Workspace, text};

#[tokio::main]
async fn main() -> Result<()> {
    let [_, folder, line] = &Vec::from_iter(std::env::args())[..] else {
        return Err(Error::invalid("usage: stream_directory FOLDER COMMAND"));
    };
    let provider = Config::discover(folder).await?.default_provider()?;
    let workspace = AnyWorkspace::create(&provider, &Spec::new(Source::Directory(folder.into()))).await?;
    // Dropping a workspace ends nothing, so it is destroyed whatever comes of the work.
    let worked = stream(&workspace, line).await;
    workspace.destroy().await.and(worked)
}

async fn stream(workspace: &AnyWorkspace, line: &str) -> Result<()> {
    let mut process = workspace.stream(&Command::shell(line)).await?;
    while let Some(chunk) = process.try_next().await? {
        match chunk {
            Chunk::Stdout(bytes) => print!("{}", text::printable(&String::from_utf8_lossy(&bytes))),
            Chunk::Stderr(bytes) => eprint!("{}", text::printable(&String::from_utf8_lossy(&bytes))),
        }
    }
    println!("{}", process.wait().await?);
    for file in workspace.fetch_diff().await?.files {
        println!("{:?} {:?}", file.kind, file.path);
    }
    Ok(())
}
