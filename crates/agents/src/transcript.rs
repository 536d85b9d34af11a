use std::collections::VecDeque;
use std::fmt;

use sandfan_core::ExitStatus;
use sandfan_core::text::shorten;
use serde_json::Value;

use crate::{Agent, AgentEvent, Lines, Verdict};

/// The longest line that is read as an event.
const MAX_EVENT: usize = 8 * 1024 * 1024;
/// How much of a plain line, and of a plain program's output as its final message, is kept.
const MAX_TEXT: usize = 16 * 1024;

/// Reads one agent's JSON events.
pub(crate) trait Parser: Send + Sync {
    fn parse(&mut self, event: &Value, emit: &mut dyn FnMut(AgentEvent));
}

/// Reads an agent's stdout, in bounded memory. Nothing that it is given makes it fail.
pub struct Transcript {
    lines: Lines,
    parser: Option<Box<dyn Parser>>,
    facts: Facts,
}

#[derive(Default)]
struct Facts {
    session: Option<String>,
    verdict: Option<Verdict>,
    tail: VecDeque<u8>,
}

impl Facts {
    fn note(&mut self, event: &AgentEvent) {
        match event {
            AgentEvent::Session { id } => self.session = Some(id.clone()),
            // Some agents follow a good result with a spurious error.
            AgentEvent::Result(verdict) => _ = self.verdict.get_or_insert_with(|| verdict.clone()),
            AgentEvent::ToolCall { .. } => self.verdict = None,
            _ => {}
        }
    }
}

impl Transcript {
    /// For the output of an agent of this [`kind`](Agent::kind). Any other output is plain text.
    pub fn new(kind: &str) -> Self {
        let parser = Agent::built_in().find(|agent| agent.kind() == kind).and_then(|agent| agent.0.parser());
        Self { lines: Lines::new(if parser.is_some() { MAX_EVENT } else { MAX_TEXT }), parser, facts: Facts::default() }
    }

    /// Takes more output, and calls `each` for the events that it completes.
    pub fn push(&mut self, bytes: &[u8], mut each: impl FnMut(AgentEvent)) {
        let Self { lines, parser, facts } = self;
        if parser.is_none() {
            facts.tail.extend(&bytes[bytes.len().saturating_sub(MAX_TEXT)..]);
            facts.tail.drain(..facts.tail.len().saturating_sub(MAX_TEXT));
        }
        lines.push(bytes, |line, whole| read_line(parser, facts, line, whole, &mut each));
    }

    /// Ends the output, and calls `each` for the events of an unfinished last line.
    pub fn finish(&mut self, mut each: impl FnMut(AgentEvent)) {
        let Self { lines, parser, facts } = self;
        lines.finish(|line, whole| read_line(parser, facts, line, whole, &mut each));
    }

    /// The agent's name for the conversation, once it has given one.
    pub fn session(&self) -> Option<&str> {
        self.facts.session.as_deref()
    }

    /// The agent's own verdict, if it has given one and done nothing since.
    pub fn result(&self) -> Option<&Verdict> {
        self.facts.verdict.as_ref()
    }

    /// How the work ended, judging by both the events and the exit status.
    pub fn verdict(&self, status: ExitStatus) -> Verdict {
        let mut verdict = match (&self.parser, self.result()) {
            (Some(_), Some(verdict)) => verdict.clone(),
            (Some(_), None) => Verdict::failure(format!("the agent ended with no result ({status})")),
            (None, _) => {
                let tail = String::from_utf8_lossy(&Vec::from(self.facts.tail.clone())).trim().to_owned();
                Verdict { message: Some(tail).filter(|tail| !tail.is_empty()), ..Verdict::default() }
            }
        };
        verdict.error = verdict.error.or_else(|| (!status.success()).then(|| status.to_string()));
        verdict
    }
}

fn read_line(
    parser: &mut Option<Box<dyn Parser>>,
    facts: &mut Facts,
    line: &[u8],
    whole: bool,
    each: &mut dyn FnMut(AgentEvent),
) {
    let json = || serde_json::from_slice::<Value>(line).ok().filter(Value::is_object);
    match parser.as_mut().and_then(|parser| Some((parser, json()?))) {
        Some((parser, json)) => parser.parse(&json, &mut |event| {
            facts.note(&event);
            each(event);
        }),
        None => {
            let text = shorten(&String::from_utf8_lossy(line), MAX_TEXT).into_owned();
            each(AgentEvent::Text { text: if whole || text.ends_with('…') { text } else { text + "…" } });
        }
    }
}

impl fmt::Debug for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transcript").field("session", &self.facts.session).finish_non_exhaustive()
    }
}
