use std::fmt;

use sandfan_core::text::one_line;
use serde::Serialize;

/// One thing that an agent did. `{}` prints it for people; the text is the agent's, so untrusted.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum AgentEvent {
    /// The conversation has begun.
    #[non_exhaustive]
    Session {
        /// The agent's own name for it.
        id: String,
    },
    /// The agent said something, or printed a line that is no event.
    #[non_exhaustive]
    Text {
        /// What it said.
        text: String,
    },
    /// The agent called a tool.
    #[non_exhaustive]
    ToolCall {
        /// The tool.
        name: String,
        /// Its arguments.
        input: serde_json::Value,
    },
    /// A tool answered.
    #[non_exhaustive]
    ToolResult {
        /// The answer.
        output: String,
        /// Whether the tool failed.
        is_error: bool,
    },
    /// Something that the user should know, such as a tool that was denied.
    #[non_exhaustive]
    Notice {
        /// The notice.
        text: String,
    },
    /// The agent has finished.
    Result(Verdict),
}

/// How an agent's work ended, in its own words.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The final message.
    pub message: Option<String>,
    /// Why it failed, if it did.
    pub error: Option<String>,
    /// What the conversation has cost in US dollars, if the agent says.
    pub cost: Option<f64>,
}

impl Verdict {
    pub(crate) fn failure(error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..Self::default() }
    }
}

impl fmt::Display for AgentEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Session { id } => write!(f, "session {id}"),
            Self::Text { text } | Self::Notice { text } => f.write_str(text),
            Self::ToolCall { name, input } => {
                let subject = ["command", "file_path", "pattern", "url", "description"]
                    .iter()
                    .find_map(|key| input[key].as_str());
                write!(f, "> {name} {}", one_line(subject.map_or_else(|| input.to_string(), Into::into), 200))
            }
            Self::ToolResult { output, is_error } => {
                write!(f, "  {}{}", if *is_error { "error: " } else { "" }, one_line(output, 200))
            }
            Self::Result(Verdict { error: Some(error), .. }) => write!(f, "failed: {error}"),
            Self::Result(Verdict { cost: Some(cost), .. }) => write!(f, "finished, for about ${cost:.2}"),
            Self::Result(_) => f.write_str("finished"),
        }
    }
}
