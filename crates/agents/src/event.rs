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
    /// The tokens that it has used: for one message, or with Codex for the whole conversation.
    #[non_exhaustive]
    Usage {
        /// Tokens that the model read.
        input_tokens: u64,
        /// Tokens that it wrote.
        output_tokens: u64,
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
    /// The kind of that failure, if it is one that calls for something.
    pub failure: Option<Failure>,
    /// What this run of the program has cost in US dollars, if the agent says.
    pub cost: Option<f64>,
}

/// A failure that is not the work's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Failure {
    /// Its credentials were refused.
    Auth,
    /// Its model's service wants it to wait.
    #[non_exhaustive]
    RateLimited {
        /// For how many seconds, if that is what the service said.
        seconds: Option<u64>,
        /// Until when, in seconds since 1970, if that is what it said.
        until: Option<u64>,
    },
    /// It has reached its [`max_cost`](crate::Limits::max_cost).
    OverBudget,
}

impl Verdict {
    pub(crate) fn success(message: Option<String>) -> Self {
        Self { message, ..Self::default() }
    }

    /// Most agents give the kind of a failure only in words.
    pub(crate) fn failed(error: impl Into<String>) -> Self {
        let error = error.into();
        let lower = error.to_lowercase();
        let has_word = |wanted| {
            lower.split([' ', '(', ')', ',', '"', '\n']).any(|word| word.trim_end_matches([':', '.']) == wanted)
        };
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
        let failure = if has_word("401") || says(&["not logged in", "authentication required", "invalid api key"]) {
            Some(Failure::Auth)
        } else if (has_word("429") || says(&["rate limit", "usage limit"])) && !says(&["quota", "credit", "billing"]) {
            Some(Failure::RateLimited { seconds: None, until: None })
        } else {
            None
        };
        Self { error: Some(error), failure, ..Self::default() }
    }
}

pub(crate) type Redact = dyn Fn(&str) -> String + Send + Sync;

impl AgentEvent {
    pub(crate) fn redact(&mut self, redact: &Redact) {
        let texts = match self {
            Self::Session { id: text }
            | Self::Text { text }
            | Self::Notice { text }
            | Self::ToolResult { output: text, .. } => vec![text],
            Self::Result(Verdict { message, error, .. }) => message.iter_mut().chain(error).collect(),
            Self::ToolCall { name, input } => {
                let redacted = redact(&input.to_string());
                *input = serde_json::from_str(&redacted).unwrap_or(redacted.into());
                vec![name]
            }
            Self::Usage { .. } => Vec::new(),
        };
        for text in texts {
            *text = redact(text);
        }
    }
}

impl fmt::Display for AgentEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Session { id } => write!(f, "session {id}"),
            Self::Text { text } | Self::Notice { text } => f.write_str(text),
            Self::ToolCall { name, input } => {
                let keys = ["command", "file_path", "pattern", "url", "description"];
                let subject = match keys.iter().find_map(|key| input[key].as_str()) {
                    Some(subject) => subject.to_owned(),
                    None if input.is_null() => String::new(),
                    None => input.to_string(),
                };
                write!(f, "> {}", one_line(format!("{name} {subject}"), 200))
            }
            Self::ToolResult { output, is_error } => {
                write!(f, "  {}{}", if *is_error { "error: " } else { "" }, one_line(output, 200))
            }
            Self::Usage { input_tokens, output_tokens } => write!(f, "{input_tokens} tokens in, {output_tokens} out"),
            Self::Result(Verdict { error: Some(error), .. }) => write!(f, "failed: {error}"),
            Self::Result(Verdict { cost: Some(cost), .. }) => write!(f, "finished, for about ${cost:.2}"),
            Self::Result(_) => f.write_str("finished"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_known_by_its_words_and_not_by_a_port_or_an_empty_account() {
        let kind = |error| Verdict::failed(error).failure;
        assert_eq!(kind("Unauthorized (401) from x"), Some(Failure::Auth));
        assert!(matches!(kind("HTTP 429: slow down"), Some(Failure::RateLimited { .. })));
        assert_eq!([kind("500 from http://127.0.0.1:401/v1"), kind("429 insufficient_quota")], [None, None]);
    }
}
