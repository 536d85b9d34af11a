//! What the parsers of agents' events share.

use sandfan_core::Bytes;
use serde_json::Value;

use crate::{AgentEvent, Input, Verdict};

/// How much of a message that comes in pieces is kept.
const MAX_MESSAGE: usize = 64 * 1024;

/// Reads one agent's JSON events.
pub(crate) trait Parser: Send + Sync {
    /// Says what the agent must be told first.
    fn begin(&mut self, _out: &mut Out) {}

    fn parse(&mut self, event: &Value, out: &mut Out);

    /// Passes a message on to an agent at work, if it listens.
    fn steer(&mut self, _message: &str, _out: &mut Out) -> bool {
        false
    }

    /// How many of the latest such messages it has not taken in.
    fn unread(&self) -> usize {
        0
    }

    /// Asks an agent at work to end, if it listens.
    fn interrupt(&mut self, _out: &mut Out) -> bool {
        false
    }

    /// Whether one event may span lines.
    fn spans_lines(&self) -> bool {
        false
    }
}

/// What a parser has found, and what it has to say.
#[derive(Default)]
pub(crate) struct Out {
    pub(crate) events: Vec<AgentEvent>,
    pub(crate) input: Vec<Input>,
    /// The pieces of a message so far.
    pieces: String,
    /// The latest whole message.
    last_message: Option<String>,
}

impl Out {
    pub(crate) fn emit(&mut self, event: AgentEvent) {
        self.end_message();
        self.events.push(event);
    }

    /// Adds a whole message from the agent.
    pub(crate) fn message(&mut self, text: String) {
        self.emit(AgentEvent::Text { text: text.clone() });
        self.last_message = Some(text);
    }

    /// Adds a piece of a message, which ends at the next event.
    pub(crate) fn piece(&mut self, text: &str) {
        if self.pieces.len() + text.len() > MAX_MESSAGE {
            self.end_message();
        }
        self.pieces.push_str(text);
    }

    pub(crate) fn end_message(&mut self) {
        let text = std::mem::take(&mut self.pieces).trim().to_owned();
        if !text.is_empty() {
            self.message(text);
        }
    }

    pub(crate) fn last_message(&mut self) -> Option<String> {
        self.end_message();
        self.last_message.take()
    }

    /// Shows text that is not a message from the agent, and so cannot be its final one.
    pub(crate) fn note(&mut self, text: String) {
        self.emit(AgentEvent::Text { text });
    }

    pub(crate) fn session(&mut self, id: &Value) {
        if let Some(id) = id.as_str() {
            self.emit(AgentEvent::Session { id: id.into() });
        }
    }

    pub(crate) fn tool_call(&mut self, name: impl Into<String>, input: &Value) {
        self.emit(AgentEvent::ToolCall { name: name.into(), input: input.clone() });
    }

    pub(crate) fn tool_result(&mut self, output: &Value, is_error: bool) {
        self.emit(AgentEvent::ToolResult { output: text(output), is_error });
    }

    pub(crate) fn usage(&mut self, input: &Value, output: &Value) {
        if let (Some(input_tokens), Some(output_tokens)) = (input.as_u64(), output.as_u64()) {
            self.emit(AgentEvent::Usage { input_tokens, output_tokens });
        }
    }

    pub(crate) fn result(&mut self, verdict: Verdict) {
        self.emit(AgentEvent::Result(verdict));
    }

    pub(crate) fn send(&mut self, message: &Value) {
        self.input.push(Input::Bytes(Bytes::from(format!("{message}\n"))));
    }
}

/// The words in a value, however it wraps them.
pub(crate) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text).collect::<Vec<_>>().join("\n"),
        Value::Object(part) => {
            ["text", "content", "message"].iter().find_map(|key| part.get(*key)).map_or_else(|| value.to_string(), text)
        }
        Value::Null => String::new(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
pub(crate) mod testing {
    use sandfan_core::{ExitCause, ExitStatus};

    use crate::{Transcript, Verdict};

    /// How `lines` read, in small pieces, and their verdict after exit code 0.
    pub(crate) fn read(kind: &str, lines: &[&str]) -> (Vec<String>, Verdict) {
        let (mut transcript, mut shown) = (Transcript::new(kind), Vec::new());
        lines
            .join("\n")
            .as_bytes()
            .chunks(7)
            .for_each(|piece| transcript.push(piece, |event| shown.push(event.to_string())));
        transcript.finish(|event| shown.push(event.to_string()));
        (shown, transcript.verdict(ExitStatus::new(0, ExitCause::Exited)))
    }
}
