//! Claude Code.

use sandfan_core::{Command, Labels};
use serde_json::Value;

use crate::agent::Adapter;
use crate::transcript::Parser;
use crate::{AgentEvent, Invocation, Request, Verdict};

/// Claude Code retries a refused key for minutes. One or two retries may be a token being renewed.
const MAX_AUTH_RETRIES: u64 = 3;

pub(crate) struct Claude;

impl Adapter for Claude {
    fn kind(&self) -> &'static str {
        "claude"
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        let command = Command::new("claude").args(["-p", "--output-format", "stream-json", "--verbose"]);
        let command = command.env_remove("CLAUDECODE").input(request.prompt.to_owned());
        // Root may skip permissions only by declaring a sandbox, which we do only where it is true.
        let command = match request.isolated {
            true => command.arg("--dangerously-skip-permissions").env("IS_SANDBOX", "1"),
            false => command.args(["--permission-mode", "acceptEdits", "--allowedTools", "Bash,WebFetch,WebSearch"]),
        };
        Invocation { files: Vec::new(), command }
    }

    fn parser(&self) -> Option<Box<dyn Parser>> {
        Some(Box::new(Claude))
    }

    fn variables(&self) -> &'static [&'static str] {
        &[
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_MODEL",
        ]
    }

    fn conversation(&self, session: &str) -> Option<Command> {
        let print = r#"cat "${CLAUDE_CONFIG_DIR:-$HOME/.claude}"/projects/*/"$0".jsonl"#;
        Labels::is_valid(session).then(|| Command::shell(print).arg(session))
    }
}

impl Parser for Claude {
    fn parse(&mut self, event: &Value, emit: &mut dyn FnMut(AgentEvent)) {
        match (event["type"].as_str(), event["subtype"].as_str()) {
            (Some("system"), Some("init")) => emit(AgentEvent::Session { id: text(&event["session_id"]) }),
            (Some("system"), Some("api_retry")) => emit(retry(event)),
            (Some(role @ ("assistant" | "user")), _) => {
                let blocks = event["message"]["content"].as_array().into_iter().flatten();
                blocks.filter_map(|block| content(role, block)).for_each(emit);
            }
            (Some("result"), _) => {
                let denied = event["permission_denials"].as_array().into_iter().flatten();
                let denied: std::collections::BTreeSet<_> = denied.map(|denial| text(&denial["tool_name"])).collect();
                if !denied.is_empty() {
                    emit(AgentEvent::Notice {
                        text: format!("claude was denied the use of {}", Vec::from_iter(denied).join(", ")),
                    });
                }
                emit(AgentEvent::Result(verdict(event)));
            }
            _ => {}
        }
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            parts.iter().map(|part| text(part.get("text").unwrap_or(part))).collect::<Vec<_>>().join("\n")
        }
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}

fn content(role: &str, block: &Value) -> Option<AgentEvent> {
    Some(match block["type"].as_str()? {
        "text" if role == "assistant" => AgentEvent::Text { text: text(&block["text"]) },
        "tool_use" => AgentEvent::ToolCall { name: text(&block["name"]), input: block["input"].clone() },
        "tool_result" => {
            AgentEvent::ToolResult { output: text(&block["content"]), is_error: block["is_error"] == true }
        }
        _ => return None,
    })
}

fn retry(event: &Value) -> AgentEvent {
    let reason = format!("{} {}", text(&event["error_status"]), text(&event["error"]));
    if event["error_status"] == 401 && event["attempt"].as_u64() >= Some(MAX_AUTH_RETRIES) {
        let fix = "check ANTHROPIC_API_KEY, or log in with `claude`";
        return AgentEvent::Result(Verdict::failure(format!("Failed to authenticate. API Error: {reason}; {fix}")));
    }
    AgentEvent::Text { text: format!("the model's API failed ({}); trying again", reason.trim()) }
}

/// A refused key gives `subtype: success` with `is_error: true`, so both count.
fn verdict(event: &Value) -> Verdict {
    let failed = event["is_error"] == true || event["subtype"].as_str().is_some_and(|subtype| subtype != "success");
    let reasons = [&event["result"], &event["errors"], &event["terminal_reason"], &event["subtype"]];
    Verdict {
        message: event["result"].as_str().filter(|_| !failed).map(Into::into),
        error: failed
            .then(|| reasons.into_iter().map(text).find(|reason| !reason.is_empty()).unwrap_or("unknown".into())),
        cost: event["total_cost_usd"].as_f64(),
    }
}

#[cfg(test)]
mod tests {
    use sandfan_core::{ExitCause, ExitStatus};

    use crate::{Transcript, Verdict};

    const DONE: &str =
        r#"{"type":"result","subtype":"success","is_error":false,"result":"Done.","total_cost_usd":0.5}"#;

    fn read(stream: &str, code: i32) -> (Vec<String>, Verdict) {
        let (mut transcript, mut shown) = (Transcript::new("claude"), Vec::new());
        stream.as_bytes().chunks(7).for_each(|piece| transcript.push(piece, |event| shown.push(event.to_string())));
        transcript.finish(|event| shown.push(event.to_string()));
        (shown, transcript.verdict(ExitStatus::new(code, ExitCause::Exited)))
    }

    #[test]
    fn a_turn_reads_as_events_whatever_else_is_in_the_stream() {
        let stream = [
            "not json",
            r#"{"type":"from_the_future"}"#,
            r#"{"type":"assistant","message":{"content":[{"type":"tool_use","name":"Bash","input":{"command":"ls"}}]}}"#,
            r#"{"type":"user","message":{"content":[{"type":"tool_result","content":[{"type":"text","text":"a"}]}]}}"#,
            r#"{"type":"user","message":{"content":"a plain string"}}"#,
            DONE,
        ];
        let (shown, verdict) = read(&stream.join("\n"), 0);
        assert_eq!(shown, ["not json", "> Bash ls", "  a", "finished, for about $0.50"]);
        assert_eq!(verdict, Verdict { message: Some("Done.".into()), error: None, cost: Some(0.5) });
    }

    #[test]
    fn exit_code_zero_is_not_enough() {
        let error = |stream: &str| read(stream, 0).1.error.unwrap();
        assert_eq!(error(r#"{"type":"result","subtype":"success","is_error":true,"result":"401 no"}"#), "401 no");
        assert_eq!(error(r#"{"type":"result","subtype":"error_max_turns","errors":["too many"]}"#), "too many");
        assert!(error("").contains("no result"));
        assert!(error(r#"{"type":"system","subtype":"api_retry","attempt":3,"error_status":401}"#).contains("401"));
    }

    #[test]
    fn a_second_result_with_no_work_before_it_is_ignored() {
        let spurious = r#"{"type":"result","subtype":"error_during_execution","is_error":true}"#;
        assert_eq!(read(&format!("{DONE}\n{spurious}\n"), 0).1.error, None);
    }
}
