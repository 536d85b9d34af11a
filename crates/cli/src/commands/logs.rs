use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::time::Duration;

use sandfan::agents::{AgentEvent, Transcript};
use sandfan::runner::{LogStream, Phase, Runs, TaskState};
use sandfan::text::printable;
use sandfan::{Context, Error, Result};
use serde::Serialize;

use crate::exit::{self, Exit, Failure};
use crate::output::{json_line, write_data};
use crate::{args, project};

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Raw,
    Readable,
    Json,
}

#[derive(Serialize)]
struct Line {
    phase: Phase,
    stream: &'static str,
    #[serde(flatten)]
    event: AgentEvent,
}

/// One stored stream, which may not exist yet and may still grow.
struct Reader {
    phase: Phase,
    stream: LogStream,
    path: PathBuf,
    file: Option<File>,
    transcript: Transcript,
}

pub(super) async fn logs(args: args::Logs, json: bool) -> Exit {
    let (run, mut task) = Runs::new(&project::repo().await?).find_task(&args.task).map_err(Failure::usage)?;
    let format = if args.raw {
        Format::Raw
    } else if json {
        Format::Json
    } else {
        Format::Readable
    };
    let open = |task: &TaskState| {
        let mut readers = Vec::new();
        for phase in [Phase::Prepare, Phase::Install, Phase::Run, Phase::Verify] {
            for stream in [LogStream::Stdout, LogStream::Stderr] {
                let is_main = (phase, stream) == (Phase::Run, LogStream::Stdout);
                let transcript = Transcript::new(task.agent_kind.as_deref().filter(|_| is_main).unwrap_or_default());
                let reader = Reader { phase, stream, path: run.log(task, phase, stream), file: None, transcript };
                readers.extend((is_main || !args.raw).then_some(reader));
            }
        }
        readers
    };
    if let Some(number) = args.attempt {
        let none = || Error::invalid(format!("`{}` has had {} attempts, not {number}", task.id, task.attempt));
        task.attempt = Some(number.get()).filter(|&number| number <= task.attempt).ok_or_else(none)?;
    }
    let mut readers = open(&task);
    loop {
        let (is_live, state) = (args.follow && run.is_live(), run.state()?);
        let latest = state.task(&task.id).unwrap_or(&task).clone();
        let is_last = !is_live || latest.status.has_ended() || latest.attempt != task.attempt;
        for reader in &mut readers {
            if !reader.catch_up(format, is_last)? {
                return Ok(exit::SUCCESS);
            }
        }
        if args.follow && latest.attempt != task.attempt {
            (readers, task) = (open(&latest), latest);
        } else if is_last {
            return Ok(exit::SUCCESS);
        }
        tokio::time::sleep(POLL).await;
    }
}

impl Reader {
    /// Prints what is new. Returns false if nobody reads it any more.
    fn catch_up(&mut self, format: Format, is_last: bool) -> Result<bool> {
        let Self { phase, stream, path, file, transcript } = self;
        let cannot_read = || format!("cannot read {}", path.display());
        let file = match file {
            Some(file) => file,
            None => match File::open(&*path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
                opened => file.insert(opened.context(cannot_read)?),
            },
        };
        let mut buffer = vec![0; 256 * 1024];
        loop {
            let length = file.read(&mut buffer).context(cannot_read)?;
            let mut text = String::new();
            let render = |event| text += &render(format, *phase, *stream, event);
            match length {
                _ if format == Format::Raw => {}
                0 if is_last => transcript.finish(render),
                _ => transcript.push(&buffer[..length], render),
            }
            let bytes = if format == Format::Raw { &buffer[..length] } else { text.as_bytes() };
            let is_read = write_data(&mut std::io::stdout(), bytes)?;
            if length == 0 || !is_read {
                return Ok(is_read);
            }
        }
    }
}

fn render(format: Format, phase: Phase, stream: LogStream, event: AgentEvent) -> String {
    match (format, phase) {
        (Format::Json, _) => {
            json_line(&Line { phase, stream: if stream == LogStream::Stdout { "stdout" } else { "stderr" }, event })
        }
        (_, Phase::Run) => format!("{}\n", printable(&event.to_string())),
        _ => format!("[{phase}] {}\n", printable(&event.to_string())),
    }
}
