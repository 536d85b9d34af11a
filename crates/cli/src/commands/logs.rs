//! `logs`.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::time::Duration;

use sandfan::agents::{AgentEvent, Transcript};
use sandfan::runner::{LogStream, Phase, StoredRun, TaskState};
use sandfan::text::printable;
use sandfan::{Context, Error, Project, Result};
use serde::Serialize;

use crate::exit::{self, Exit, Failure};
use crate::output::{json_line, write_data};
use crate::{args, display};

const POLL: Duration = Duration::from_millis(100);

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
    stream: &'static str,
    path: PathBuf,
    file: Option<File>,
    /// With `--raw` there is none.
    transcript: Option<Transcript>,
}

pub(super) async fn logs(project: &Project, args: args::Logs, json: bool) -> Exit {
    let (run, mut task) = project.runs()?.find_task(&args.task).map_err(Failure::usage)?;
    if let Some(number) = args.attempt {
        if number.get() > task.attempt {
            return Err(Error::invalid(format!("`{}` has had {} attempts, not {number}", task.id, task.attempt)).into());
        }
        task.attempt = number.get();
    }
    let mut readers = readers_for(&run, &task, args.raw);
    loop {
        let may_grow = args.follow && run.is_live();
        let latest = run.state()?.task(&task.id).unwrap_or(&task).clone();
        let has_restarted = latest.attempt != task.attempt;
        let is_last = !may_grow || latest.status.has_ended() || has_restarted;
        for reader in &mut readers {
            if !reader.catch_up(json, is_last)? {
                return Ok(exit::SUCCESS);
            }
        }
        if args.follow && has_restarted {
            task = latest;
            readers = readers_for(&run, &task, args.raw);
        } else if is_last {
            return Ok(exit::SUCCESS);
        }
        tokio::time::sleep(POLL).await;
    }
}

fn readers_for(run: &StoredRun, task: &TaskState, is_raw: bool) -> Vec<Reader> {
    let mut readers = Vec::new();
    for phase in [Phase::Prepare, Phase::Install, Phase::Run, Phase::Verify] {
        for (stream, name) in [(LogStream::Stdout, "stdout"), (LogStream::Stderr, "stderr")] {
            if !is_raw || (phase == Phase::Run && stream == LogStream::Stdout) {
                let transcript = if is_raw { None } else { Some(display::transcript(task, phase, stream)) };
                let path = run.log(task, phase, stream);
                readers.push(Reader { phase, stream: name, path, file: None, transcript });
            }
        }
    }
    readers
}

impl Reader {
    /// Prints what is new. Returns false if nobody reads it any more.
    fn catch_up(&mut self, json: bool, is_last: bool) -> Result<bool> {
        let cannot_read = || format!("cannot read {}", self.path.display());
        let file = match &mut self.file {
            Some(file) => file,
            None => match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
                opened => self.file.insert(opened.context(cannot_read)?),
            },
        };
        let mut buffer = vec![0; 256 * 1024];
        loop {
            let length = file.read(&mut buffer).context(cannot_read)?;
            let mut text = Vec::new();
            let add = |event| text.extend(render(Line { phase: self.phase, stream: self.stream, event }, json).bytes());
            match &mut self.transcript {
                Some(transcript) if length == 0 && is_last => transcript.finish(add),
                Some(transcript) => transcript.push(&buffer[..length], add),
                None => text.extend(&buffer[..length]),
            }
            let is_read = write_data(&mut std::io::stdout(), &text)?;
            if length == 0 || !is_read {
                return Ok(is_read);
            }
        }
    }
}

fn render(line: Line, json: bool) -> String {
    if json {
        return json_line(&line);
    }
    let label = if line.phase == Phase::Run { String::new() } else { format!("[{}] ", line.phase) };
    format!("{label}{}\n", printable(&line.event.to_string()))
}
