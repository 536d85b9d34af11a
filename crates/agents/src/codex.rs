//! OpenAI's Codex.

use sandfan_core::Command;
use serde_json::{Value, json};

use crate::adapter::{Adapter, Facts, Flags};
use crate::install::Package;
use crate::parser::{Out, Parser, text};
use crate::{Invocation, Place, Request, Verdict};

/// Codex refuses a prompt of more than 2^20 characters.
const MAX_PROMPT: usize = 1_000_000;

pub(crate) struct Codex;

impl Adapter for Codex {
    fn facts(&self) -> Facts {
        Facts {
            kind: "codex",
            credentials: &["CODEX_API_KEY"],
            login: "set CODEX_API_KEY to an OpenAI key, since Codex does not read OPENAI_API_KEY",
            permissions: "runs any command without asking, and reads your files and uses the network; only its own inner \
                          sandbox, which is off for `agent_on = \"host\"`, keeps its writes in the workspace",
            package: Some(Package::Wheel("openai-codex-cli-bin", "0.169.0", "codex_cli_bin/bin/codex")),
            limits: &["model", "max_turns"],
            needs_counting: true,
            ..Facts::UNKNOWN
        }
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        // Otherwise it waits for ever for a server that cannot be reached.
        let command =
            Command::new("codex").args(["exec", "--json", "-c", "features.unbounded_connection_retries=false"]);
        let command = match request.place {
            Place::Folder => command
                .args(["--sandbox", "workspace-write", "-c", "sandbox_workspace_write.network_access=true"])
                .flag("add-dir", Some(request.scratch.display())),
            _ => command.arg("--dangerously-bypass-approvals-and-sandbox"),
        };
        let command = command.flag("model", request.limits.model.as_ref());
        let command = command.args(request.session.iter().flat_map(|session| ["resume", session])).arg("-");
        request.with_message_on_stdin(command, MAX_PROMPT)
    }

    fn parser(&self, _: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        Some(Box::new(Events::default()))
    }

    fn conversation_path(&self) -> Option<&'static str> {
        Some(
            r#"all=${CODEX_HOME:-$HOME/.codex}/sessions
            ls "$all"/*/*/*/rollout-*-"$0.jsonl" 2>/dev/null | head -n 1 | grep . ||
              echo "$all/$(date +%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S)-$0.jsonl""#,
        )
    }
}

#[derive(Default)]
struct Events {
    /// The latest items that were seen to start. Some are seen only once complete.
    started: std::collections::VecDeque<Value>,
}

impl Parser for Events {
    fn parse(&mut self, event: &Value, out: &mut Out) {
        let item = &event["item"];
        match (event["type"].as_str().unwrap_or_default(), item["type"].as_str().unwrap_or_default()) {
            ("thread.started", _) => out.session(&event["thread_id"]),
            ("item.completed", "agent_message") => out.message(text(&item["text"])),
            // Both also come in runs that succeed.
            ("item.completed", "error") => out.note(text(&item["message"])),
            ("error", _) => out.note(text(&event["message"])),
            (
                stage @ ("item.started" | "item.completed"),
                tool @ ("command_execution" | "file_change" | "mcp_tool_call" | "web_search" | "collab_tool_call"),
            ) => {
                if let Some(index) = self.started.iter().position(|id| *id == item["id"]) {
                    self.started.remove(index);
                } else {
                    let keys = ["command", "changes", "tool", "arguments", "query"];
                    let input = keys.into_iter().filter_map(|key| Some((key, item.get(key)?.clone())));
                    out.tool_call(tool, &input.collect());
                }
                if stage == "item.started" {
                    self.started.truncate(100);
                    self.started.push_front(json!(item["id"].as_str().filter(|id| id.len() < 100)));
                } else {
                    let outputs = ["aggregated_output", "result", "error", "status"].map(|key| &item[key]);
                    let output = outputs.into_iter().find(|value| !value.is_null()).unwrap_or(&Value::Null);
                    out.tool_result(output, item["status"] == "failed" || item["status"] == "declined");
                }
            }
            ("turn.completed", _) => {
                out.usage(&event["usage"]["input_tokens"], &event["usage"]["output_tokens"]);
                let message = out.last_message();
                out.result(Verdict::success(message));
            }
            ("turn.failed", _) => out.result(Verdict::failed(text(&event["error"]))),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::parser::testing::read;

    #[test]
    fn the_last_message_is_the_result_and_a_warning_is_no_failure() {
        let (shown, verdict) = read(
            "codex",
            &[
                r#"{"type":"item.started","item":{"id":"i1","type":"command_execution","command":"ls"}}"#,
                r#"{"type":"item.completed","item":{"id":"i1","type":"command_execution","aggregated_output":"no","status":"failed"}}"#,
                r#"{"type":"item.completed","item":{"id":"i2","type":"web_search","query":"q","status":"completed"}}"#,
                r#"{"type":"item.completed","item":{"id":"i3","type":"agent_message","text":"All set."}}"#,
                r#"{"type":"error","message":"Reconnecting"}"#,
                r#"{"type":"turn.completed","usage":{"input_tokens":7,"output_tokens":3}}"#,
            ],
        );
        let tools = ["> command_execution ls", "  error: no", r#"> web_search {"query":"q"}"#, "  completed"];
        assert_eq!(shown, [&tools[..], &["All set.", "Reconnecting", "7 tokens in, 3 out", "finished"]].concat());
        assert_eq!((verdict.message.unwrap().as_str(), verdict.error, verdict.cost), ("All set.", None, None));
    }
}
