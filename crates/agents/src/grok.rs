//! xAI's Grok Build.

use sandfan_core::Command;
use serde_json::Value;

use crate::adapter::{Adapter, Facts, Flags};
use crate::install::Package;
use crate::parser::{Out, Parser, text};
use crate::{Invocation, Request, Verdict};

pub(crate) struct Grok;

impl Adapter for Grok {
    fn facts(&self) -> Facts {
        Facts {
            kind: "grok",
            credentials: &["XAI_API_KEY"],
            settings: &["GROK_MODELS_BASE_URL"],
            package: Some(Package::Script(include_str!("sh/grok.sh"), "1.0.6")),
            // Its own `--tools` is no limit: a list with a name that it does not know leaves it every tool.
            limits: &["model", "max_turns"],
            ..Facts::UNKNOWN
        }
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        let (path, message) = request.message_file();
        let command = Command::new("grok")
            .arg("--prompt-file")
            .arg(&path)
            .args(["--output-format", "streaming-json", "--always-approve"])
            .flag("model", request.limits.model.as_ref())
            .flag("max-turns", request.limits.max_turns)
            .flag("resume", request.session);
        Invocation { files: vec![(path, message)], command }
    }

    fn parser(&self, _: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        Some(Box::new(Events::default()))
    }
}

#[derive(Default)]
struct Events {
    is_out_of_turns: bool,
}

impl Parser for Events {
    fn parse(&mut self, event: &Value, out: &mut Out) {
        match event["type"].as_str().unwrap_or_default() {
            "text" => out.piece(&text(&event["data"])),
            "tool_call" => out.tool_call(text(&event["toolName"]), &event["rawInput"]),
            "tool_call_update" if event["status"] == "completed" || event["status"] == "failed" => {
                // `rawOutput` is its own record of the call, with a command's output as a list of numbers.
                let shown = event.get("content").filter(|content| content.get(0).is_some());
                let exit_code = event["rawOutput"]["exit_code"].as_i64().unwrap_or(0);
                out.tool_result(shown.unwrap_or(&event["rawOutput"]), event["status"] == "failed" || exit_code != 0);
            }
            "max_turns_reached" => self.is_out_of_turns = true,
            "error" => out.result(Verdict::failed(text(&event["message"]))),
            "end" => {
                let message = out.last_message();
                out.session(&event["sessionId"]);
                out.usage(&event["usage"]["input_tokens"], &event["usage"]["output_tokens"]);
                let verdict = match text(&event["stopReason"]).as_str() {
                    _ if std::mem::take(&mut self.is_out_of_turns) => Verdict::failed("it reached `max_turns`"),
                    "EndTurn" | "end_turn" => Verdict::success(message),
                    // As when a write was not approved. It then exits with 0.
                    reason => Verdict::failed(format!("it stopped early: {reason}")),
                };
                out.result(Verdict { cost: event["total_cost_usd"].as_f64().filter(|&cost| cost > 0.0), ..verdict });
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Failure;
    use crate::parser::testing::read;

    #[test]
    fn both_generations_of_its_stream_are_read() {
        for reason in ["EndTurn", "end_turn"] {
            let end = format!(
                r#"{{"type":"end","stopReason":"{reason}","sessionId":"s1","usage":{{"input_tokens":9,"output_tokens":2}}}}"#
            );
            let (shown, verdict) = read(
                "grok",
                &[
                    r#"{"type":"thought","data":"hmm"}"#,
                    r#"{"type":"tool_call","toolCallId":"c","toolName":"write","rawInput":{"file_path":"a"}}"#,
                    r#"{"type":"tool_call_update","toolCallId":"c","status":"completed","rawOutput":"ok"}"#,
                    r#"{"type":"text","data":"All "}"#,
                    r#"{"type":"text","data":"set."}"#,
                    &end,
                ],
            );
            assert_eq!(shown, ["> write a", "  ok", "All set.", "session s1", "9 tokens in, 2 out", "finished"]);
            assert_eq!((verdict.message.unwrap().as_str(), verdict.error, verdict.cost), ("All set.", None, None));
        }
    }

    #[test]
    fn what_the_real_program_printed_is_read() {
        let (shown, verdict) = read("grok", &[include_str!("../tests/grok-1.0.6/success.jsonl")]);
        assert!(shown[0].starts_with("> run_terminal_command echo hello"), "{shown:?}");
        assert!(shown[1].contains("hello") && !shown[1].contains("104"), "{shown:?}");
        assert_eq!((verdict.message.as_deref(), verdict.error), (Some("Performed."), None));
        let verdict = read("grok", &[include_str!("../tests/grok-1.0.6/max-turns.jsonl")]).1;
        assert_eq!(verdict.error.unwrap(), "it reached `max_turns`");
        let verdict = read("grok", &[include_str!("../tests/grok-1.0.6/wrong-key.jsonl")]).1;
        assert_eq!(verdict.failure, Some(Failure::Auth));
    }

    #[test]
    fn each_way_to_fail_is_told_apart() {
        let cancelled = r#"{"type":"end","stopReason":"Cancelled","sessionId":"s"}"#;
        assert_eq!(read("grok", &[cancelled]).1.error.unwrap(), "it stopped early: Cancelled");
        assert!(read("grok", &[r#"{"type":"max_turns_reached"}"#, cancelled]).1.error.unwrap().contains("max_turns"));
        let refused = r#"{"type":"error","message":"Internal error: \"Unauthorized (401) from the server\""}"#;
        assert_eq!(read("grok", &[refused]).1.failure, Some(Failure::Auth));
    }
}
