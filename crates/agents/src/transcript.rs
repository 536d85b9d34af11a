use std::collections::VecDeque;

use sandfan_core::text::shorten;
use sandfan_core::{Bytes, ExitStatus};
use serde_json::Value;

use crate::event::Redact;
use crate::parser::{Out, Parser};
use crate::{AgentEvent, Lines, Verdict, adapter};

/// The longest line that is read as an event.
const MAX_EVENT: usize = 8 * 1024 * 1024;
/// How much of a plain line, and of a plain program's output as its final message, is kept.
const MAX_TEXT: usize = 16 * 1024;
/// How many characters of an agent's final message, or of its error, are kept.
const MAX_RESULT: usize = 64 * 1024;
/// The most dollars that an agent is believed to have spent. Sums must stay finite, or JSON cannot hold them.
const MAX_COST: f64 = 1e9;

/// What an agent needs on its stdin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    /// These bytes.
    Bytes(Bytes),
    /// End of input.
    End,
}

/// Reads an agent's stdout, in bounded memory. Nothing that it is given makes it fail.
#[derive(derive_more::Debug)]
#[debug("Transcript({:?})", reader.session)]
pub struct Transcript {
    lines: Lines,
    reader: Reader,
    /// The end of a plain program's output, which is its final message.
    tail: VecDeque<u8>,
}

#[derive(Default)]
struct Reader {
    parser: Option<Box<dyn Parser>>,
    out: Out,
    redact: Option<Box<Redact>>,
    /// The lines so far of an event that spans several.
    partial: Vec<u8>,
    session: Option<String>,
    verdict: Option<Verdict>,
    cost: Option<f64>,
    tool_calls: u32,
}

impl Transcript {
    /// For the stored output of an agent of this [`kind`](crate::Agent::kind). Any other output is plain text.
    pub fn new(kind: &str) -> Self {
        Self::with(adapter::of(kind, &[]).parser(None))
    }

    pub(crate) fn with(mut parser: Option<Box<dyn Parser>>) -> Self {
        let lines = Lines::new(if parser.is_some() { MAX_EVENT } else { MAX_TEXT });
        let mut out = Out::default();
        if let Some(parser) = &mut parser {
            parser.begin(&mut out);
        }
        Self { lines, reader: Reader { parser, out, ..Reader::default() }, tail: VecDeque::new() }
    }

    /// Takes more output, and calls `each` for the events that it completes.
    pub fn push(&mut self, bytes: &[u8], mut each: impl FnMut(AgentEvent)) {
        let Self { lines, reader, tail } = self;
        if reader.parser.is_none() {
            tail.extend(&bytes[bytes.len().saturating_sub(MAX_TEXT)..]);
            tail.drain(..tail.len().saturating_sub(MAX_TEXT));
        }
        lines.push(bytes, |line, whole| reader.read(line, whole, &mut each));
    }

    /// Ends the output, and calls `each` for the events of an unfinished last line.
    pub fn finish(&mut self, mut each: impl FnMut(AgentEvent)) {
        let Self { lines, reader, .. } = self;
        lines.finish(|line, whole| reader.read(line, whole, &mut each));
        reader.show_partial();
        reader.out.end_message();
        reader.deliver(&mut each);
    }

    /// What must be written to the agent's stdin by now, in order.
    pub fn take_input(&mut self) -> Vec<Input> {
        std::mem::take(&mut self.reader.out.input)
    }

    /// Adds a message to the [input](Self::take_input) of an agent at work. Returns false if it does not listen.
    pub fn steer(&mut self, message: &str) -> bool {
        let Reader { parser, out, .. } = &mut self.reader;
        parser.as_mut().is_some_and(|parser| parser.steer(message, out))
    }

    /// How many of the latest messages that it was [steered](Self::steer) with it has not taken in.
    pub fn unread(&self) -> usize {
        self.reader.parser.as_ref().map_or(0, |parser| parser.unread())
    }

    /// Adds a request to stop to its input, after which it still says what it has cost. Returns
    /// false if it does not listen.
    pub fn interrupt(&mut self) -> bool {
        let Reader { parser, out, .. } = &mut self.reader;
        parser.as_mut().is_some_and(|parser| parser.interrupt(out))
    }

    /// Passes each text in an event through `redact`, once it is whole. Returns false, and does
    /// nothing, if the output is plain text, which can be redacted before it is pushed.
    pub fn redact_with(&mut self, redact: impl Fn(&str) -> String + Send + Sync + 'static) -> bool {
        self.reader.redact = self.reader.parser.is_some().then(|| Box::new(redact) as _);
        self.reader.redact.is_some()
    }

    /// The agent's name for the conversation, once it has given one.
    pub fn session(&self) -> Option<&str> {
        self.reader.session.as_deref()
    }

    /// How many tools it has called.
    pub fn tool_calls(&self) -> u32 {
        self.reader.tool_calls
    }

    /// The agent's own verdict, if it has given one and done nothing since.
    pub fn result(&self) -> Option<&Verdict> {
        self.reader.verdict.as_ref()
    }

    /// How the work ended, judging by both the events and the exit status.
    pub fn verdict(&self, status: ExitStatus) -> Verdict {
        let mut verdict = match (&self.reader.parser, self.result()) {
            (Some(_), Some(verdict)) => verdict.clone(),
            (Some(_), None) => {
                Verdict { error: Some(format!("the agent ended with no result ({status})")), ..Verdict::default() }
            }
            (None, _) => {
                let tail = String::from_utf8_lossy(&Vec::from(self.tail.clone())).trim().to_owned();
                Verdict::success(Some(tail).filter(|tail| !tail.is_empty()))
            }
        };
        if verdict.error.is_none() && !status.success() {
            verdict.error = Some(status.to_string());
        }
        Verdict { cost: self.reader.cost, ..verdict }
    }
}

fn as_text(line: &[u8], whole: bool) -> String {
    let text = shorten(&String::from_utf8_lossy(line), MAX_TEXT).into_owned();
    if whole || text.ends_with('…') { text } else { text + "…" }
}

fn object(bytes: &[u8]) -> Option<Value> {
    serde_json::from_slice(bytes).ok().filter(Value::is_object)
}

impl Reader {
    fn read(&mut self, line: &[u8], whole: bool, each: &mut dyn FnMut(AgentEvent)) {
        if let Some(event) = self.complete_event(line, whole)
            && let Some(parser) = &mut self.parser
        {
            parser.parse(&event, &mut self.out);
        }
        self.deliver(each);
    }

    /// Returns the JSON event that `line` is, or ends. A line that is no part of one is shown as text.
    fn complete_event(&mut self, line: &[u8], whole: bool) -> Option<Value> {
        let spans_lines = self.parser.as_ref().is_some_and(|parser| parser.spans_lines());
        if line.starts_with(b"{") || self.partial.len() + line.len() > MAX_EVENT {
            self.show_partial();
        }
        if self.parser.is_some()
            && self.partial.is_empty()
            && let Some(event) = object(line)
        {
            return Some(event);
        }
        if spans_lines && (line.starts_with(b"{") || !self.partial.is_empty()) {
            self.partial.extend([line, b"\n"].concat());
            if line.starts_with(b"}")
                && let Some(event) = object(&self.partial)
            {
                self.partial.clear();
                return Some(event);
            }
        } else {
            self.out.note(as_text(line, whole));
        }
        None
    }

    /// Shows as text the lines that looked like the start of an event.
    fn show_partial(&mut self) {
        if !self.partial.is_empty() {
            self.out.note(as_text(std::mem::take(&mut self.partial).trim_ascii_end(), true));
        }
    }

    fn deliver(&mut self, each: &mut dyn FnMut(AgentEvent)) {
        for mut event in self.out.events.drain(..) {
            if let Some(redact) = &self.redact {
                event.redact(redact);
            }
            match &event {
                AgentEvent::Session { id } => {
                    self.session = Some(shorten(id, 200).into());
                    self.verdict = None;
                }
                AgentEvent::ToolCall { .. } => {
                    self.tool_calls = self.tool_calls.saturating_add(1);
                    self.verdict = None;
                }
                // Some agents follow a good result with a spurious error.
                AgentEvent::Result(verdict) => {
                    self.cost = verdict.cost.filter(|cost| (0.0..=MAX_COST).contains(cost)).or(self.cost);
                    let cut = |text: &Option<String>| text.as_ref().map(|text| shorten(text, MAX_RESULT).into());
                    self.verdict.get_or_insert_with(|| Verdict {
                        message: cut(&verdict.message),
                        error: cut(&verdict.error),
                        ..*verdict
                    });
                }
                _ => {}
            }
            each(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Agent;

    #[test]
    fn an_absurd_cost_is_unknown() {
        for (each, total) in [("1.7e308", None), ("-1", None), ("0.25", Some(0.5))] {
            let models = format!(r#"{{"a":{{"costUSD":{each}}},"b":{{"costUSD":{each}}}}}"#);
            let mut transcript = Transcript::new("claude");
            let line = format!(r#"{{"type":"result","subtype":"success","model_usage_since_last_result":{models}}}"#);
            transcript.push(line.as_bytes(), drop);
            transcript.finish(drop);
            assert_eq!(transcript.verdict(ExitStatus::new(0, sandfan_core::ExitCause::Exited)).cost, total);
        }
    }

    #[test]
    fn no_line_upsets_any_agents_parser() {
        let odd = [
            r#"{"type":"result","usage":[],"errors":{"a":1}}"#,
            r#"{"type":"item.completed","item":7}"#,
            r#"{"id":{},"method":5,"params":null}"#,
            r#"{"id":3,"result":[]}"#,
            r#"{"type":"end","usage":{"input_tokens":-1}}"#,
            "[1]",
            "{",
        ];
        for kind in Agent::built_in().map(|agent| agent.kind()).chain(["acp", "command"]) {
            let (mut transcript, mut longest) = (Transcript::new(kind), 0);
            let mut measure = |event: AgentEvent| longest = longest.max(event.to_string().len());
            transcript.push(odd.join("\n").as_bytes(), &mut measure);
            (0..10).for_each(|_| transcript.push(&[b'a'; 1 << 20], &mut measure));
            transcript.finish(measure);
            assert!((MAX_TEXT..MAX_TEXT + 9).contains(&longest), "{kind} showed {longest} bytes");
        }
    }
}
