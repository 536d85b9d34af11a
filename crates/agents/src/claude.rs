//! Claude Code.

mod services;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandfan_core::Command;
use serde_json::{Value, json};

use crate::adapter::{Adapter, Facts, Flags};
use crate::definition::tool_name;
use crate::install::Package;
use crate::parser::{Out, Parser, text};
use crate::{AgentEvent, Failure, Input, Invocation, Place, Request, Verdict};

/// Claude Code retries for minutes. One or two retries may be a token being renewed, or a brief limit.
const MAX_RETRIES: u64 = 3;
/// A longer wait for a rate limit is taken outside the program, where it counts against no timeout.
const BRIEF_MS: u64 = 2000;

/// The line that says it is idle. A result is not enough, since it ends only one turn. The pattern is anchored
/// because messages can quote anything.
const IDLE_LINE: &str = r#"^[{]"type": ?"system", ?"subtype": ?"session_state_changed".*"state": ?"idle""#;

const SETTINGS: &[&str] = &[
    "ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_USE_GATEWAY",
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
];

pub(crate) struct Claude;

impl Adapter for Claude {
    fn facts(&self) -> Facts {
        Facts {
            kind: "claude",
            credentials: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"],
            settings: SETTINGS,
            services: services::SERVICES,
            login: "set ANTHROPIC_API_KEY, or for a subscription run `claude setup-token` and set CLAUDE_CODE_OAUTH_TOKEN",
            permissions: "edits files, runs any shell command and uses the web without asking, unless `tools` limits it",
            package: Some(Package::Wheel("claude-agent-sdk", "0.2.205", "claude_agent_sdk/_bundled/claude")),
            limits: &["model", "tools", "max_turns", "max_cost"],
            ..Facts::UNKNOWN
        }
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        let Request { limits, definition, scratch, .. } = request;
        let command = Command::new("claude")
            .args(["-p", "--input-format", "stream-json", "--output-format", "stream-json"])
            .args(["--verbose", "--replay-user-messages"])
            .env_remove("CLAUDECODE")
            .env("CLAUDE_CODE_SDK_READS_SESSION_STATE", "1")
            // Earlier versions know only this way to ask for the same events.
            .env("CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS", "1")
            .piped_stdin_until(IDLE_LINE)
            .flag("add-dir", Some(scratch.display()))
            .flag("resume", request.session)
            .flag("model", limits.model.as_ref())
            .flag("max-turns", limits.max_turns)
            .flag("max-budget-usd", limits.max_cost);
        let command = with_permissions(command, request);
        let Some(definition) = definition else { return command.into() };

        let prompt_file = scratch.join("system-prompt.txt");
        let mut command = command
            .flag("effort", definition.effort.as_ref())
            .flag("disallowedTools", (!definition.denied.is_empty()).then(|| definition.denied.join(",")))
            .flag("system-prompt-file", (!definition.body.is_empty()).then(|| prompt_file.display()));
        let mut files = vec![(prompt_file, definition.body.clone().into())];
        if let Some(hooks) = &definition.hooks {
            let settings_file = scratch.join("settings.json");
            command = command.flag("settings", Some(settings_file.display()));
            files.push((settings_file, json!({ "hooks": hooks }).to_string().into()));
        }
        Invocation { files, command }
    }

    fn parser(&self, request: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        Some(Box::new(Events { first_message: request.map(first_message), ..Events::default() }))
    }

    fn switch_in_settings(&self, project: &Path) -> Option<(PathBuf, &'static str)> {
        services::switch_in_settings(project)
    }

    fn conversation_path(&self) -> Option<&'static str> {
        Some(
            r#"all=${CLAUDE_CONFIG_DIR:-$HOME/.claude}/projects; here=$all/$(pwd -P | tr -c 'A-Za-z0-9\n' -)/$0.jsonl
            ls -t "$all"/*/"$0.jsonl" 2>/dev/null | head -n 1 | grep . || echo "$here""#,
        )
    }
}

/// A definition's initial prompt goes before the first message of a new conversation.
fn first_message(request: &Request<'_>) -> String {
    match request.definition.and_then(|definition| definition.initial_prompt.as_ref()) {
        Some(initial) if request.session.is_none() => format!("{initial}\n\n{}", request.message()),
        _ => request.message(),
    }
}

/// Adds the flags that say which tools it has, and which calls it may make without asking.
fn with_permissions(command: Command, request: &Request<'_>) -> Command {
    let tools = request.limits.tools.as_ref();
    let mode = request.definition.and_then(|definition| definition.mode.as_deref());
    let names =
        tools.map(|tools| Vec::from_iter(BTreeSet::from_iter(tools.iter().map(|tool| tool_name(tool)))).join(","));
    // `--tools` leaves those of MCP servers in.
    let has_mcp = tools.is_none_or(|tools| tools.iter().any(|tool| tool.starts_with("mcp__")));
    let command = command.flag("tools", names).args((!has_mcp).then_some("--strict-mcp-config"));
    let (mode, mut allowed): (_, Vec<String>) = match (mode, tools) {
        // Other modes approve calls of their own accord, which would void a tool's pattern.
        (Some(mode), Some(tools)) if mode != "plan" && tools.iter().any(|tool| tool_name(tool) != tool) => {
            let is_accepted = |tool: &str| mode == "acceptEdits" && ["Edit", "Write", "NotebookEdit"].contains(&tool);
            ("dontAsk", tools.iter().filter(|tool| tool_name(tool) != *tool || is_accepted(tool)).cloned().collect())
        }
        (Some(mode), _) => (mode, Vec::new()),
        (None, Some(tools)) => ("dontAsk", tools.clone()),
        // Root may skip permissions only by declaring a sandbox, which we do only where it is true.
        (None, None) if request.place == Place::Sandbox => {
            return command.arg("--dangerously-skip-permissions").env("IS_SANDBOX", "1");
        }
        (None, None) => ("acceptEdits", ["Bash", "WebFetch", "WebSearch"].map(Into::into).into()),
    };
    allowed.extend(request.helpers.iter().map(|program| format!("Bash({program}:*)")));
    command.flag("permission-mode", Some(mode)).flag("allowedTools", Some(allowed.join(",")))
}

#[derive(Default)]
struct Events {
    first_message: Option<String>,
    is_input_open: bool,
    /// Whether it has said that it is at work, and not yet that it is idle.
    is_busy: bool,
    /// The latest turn's good result, while subagents in the background may still bring another turn.
    held: Option<Verdict>,
    /// How many messages it has been sent, and is yet to echo.
    unread: usize,
    /// When a subscription's limit ends, if it has been reached.
    limited_until: Option<u64>,
    cost: f64,
}

impl Parser for Events {
    fn begin(&mut self, out: &mut Out) {
        if let Some(first) = self.first_message.take() {
            self.is_input_open = true;
            self.steer(&first, out);
        }
    }

    fn steer(&mut self, message: &str, out: &mut Out) -> bool {
        if self.is_input_open {
            self.unread += 1;
            out.send(&json!({ "type": "user", "message": { "role": "user", "content": message } }));
        }
        self.is_input_open
    }

    fn unread(&self) -> usize {
        self.unread
    }

    fn interrupt(&mut self, out: &mut Out) -> bool {
        let is_open = self.is_input_open;
        if is_open {
            let request = json!({ "subtype": "interrupt" });
            out.send(&json!({ "type": "control_request", "request_id": "stop", "request": request }));
        }
        self.end_input(out);
        is_open
    }

    fn parse(&mut self, event: &Value, out: &mut Out) {
        match (event["type"].as_str(), event["subtype"].as_str()) {
            (Some("system"), Some("init")) => {
                self.held = None;
                out.session(&event["session_id"]);
            }
            (Some("system"), Some("session_state_changed")) => {
                self.is_busy = event["state"] != "idle";
                if !self.is_busy
                    && let Some(verdict) = self.held.take()
                {
                    self.end(verdict, out);
                }
            }
            (Some("system"), Some("api_retry")) => self.retry(event, out),
            (Some("rate_limit_event"), _) => {
                let info = &event["rate_limit_info"];
                self.limited_until = if info["status"] == "rejected" { info["resetsAt"].as_u64() } else { None };
            }
            (Some("user"), _) if event["isReplay"] == true => self.unread = self.unread.saturating_sub(1),
            (Some(role @ ("assistant" | "user")), _) => {
                for block in event["message"]["content"].as_array().into_iter().flatten() {
                    match block["type"].as_str() {
                        Some("text") if role == "assistant" => out.message(text(&block["text"])),
                        Some("tool_use") => out.tool_call(text(&block["name"]), &block["input"]),
                        Some("tool_result") => out.tool_result(&block["content"], block["is_error"] == true),
                        _ => {}
                    }
                }
            }
            (Some("result"), _) => self.finish(event, out),
            _ => {}
        }
    }
}

impl Events {
    /// It still works through the messages that it has been sent.
    fn end_input(&mut self, out: &mut Out) {
        if std::mem::take(&mut self.is_input_open) {
            out.input.push(Input::End);
        }
    }

    fn end(&mut self, verdict: Verdict, out: &mut Out) {
        self.end_input(out);
        out.result(verdict);
    }
    fn retry(&mut self, event: &Value, out: &mut Out) {
        let reason = format!("API Error: {} {}", text(&event["error_status"]), text(&event["error"]));
        let is_stuck = event["attempt"].as_u64() >= Some(MAX_RETRIES);
        let delay = event["retry_delay_ms"].as_u64();
        let failure = match event["error_status"].as_u64() {
            Some(401) if is_stuck => Failure::Auth,
            Some(429) if is_stuck || delay > Some(BRIEF_MS) => Failure::RateLimited {
                seconds: delay.filter(|&ms| ms > BRIEF_MS).map(|ms| ms.div_ceil(1000)),
                until: self.limited_until,
            },
            _ => return out.note(format!("{}; trying again", reason.trim())),
        };
        self.interrupt(out);
        out.result(Verdict { failure: Some(failure), ..Verdict::failed(reason) });
    }

    /// A refused key gives `subtype: success` with `is_error: true`, so both count.
    fn finish(&mut self, event: &Value, out: &mut Out) {
        let denials = event["permission_denials"].as_array().into_iter().flatten();
        let denied: BTreeSet<_> = denials.map(|denial| text(&denial["tool_name"])).collect();
        if !denied.is_empty() {
            let text = format!("claude was denied the use of {}", Vec::from_iter(denied).join(", "));
            out.emit(AgentEvent::Notice { text });
        }
        out.usage(&event["usage"]["input_tokens"], &event["usage"]["output_tokens"]);
        let failed = event["is_error"] == true || event["subtype"].as_str().is_some_and(|subtype| subtype != "success");
        let reasons = ["result", "errors", "terminal_reason", "subtype"].map(|field| text(&event[field]));
        let mut verdict = if failed {
            Verdict::failed(reasons.into_iter().find(|reason| !reason.is_empty()).unwrap_or("unknown".into()))
        } else {
            Verdict::success(event["result"].as_str().map(Into::into))
        };
        verdict.failure = match event["api_error_status"].as_u64() {
            _ if event["subtype"] == "error_max_budget_usd" => Some(Failure::OverBudget),
            _ if event["subtype"] == "error_max_turns" || !failed => None,
            Some(401) => Some(Failure::Auth),
            status if status == Some(429) || self.limited_until.is_some() => {
                Some(Failure::RateLimited { seconds: None, until: self.limited_until })
            }
            _ => verdict.failure,
        };
        // The total also covers what the conversation cost before it was resumed.
        verdict.cost = match event["model_usage_since_last_result"].as_object() {
            Some(models) => {
                Some(self.cost + models.values().filter_map(|model| model["costUSD"].as_f64()).sum::<f64>())
            }
            None => event["total_cost_usd"].as_f64(),
        };
        self.cost = verdict.cost.unwrap_or(self.cost);
        if self.is_busy && !failed {
            self.held = Some(verdict);
        } else {
            self.held = None;
            self.end(verdict, out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parser::testing::read;

    const DONE: &str =
        r#"{"type":"result","subtype":"success","is_error":false,"result":"Done.","total_cost_usd":0.5}"#;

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
        let (shown, verdict) = read("claude", &stream);
        assert_eq!(shown, ["not json", "> Bash ls", "  a", "finished, for about $0.50"]);
        assert_eq!(verdict, Verdict { cost: Some(0.5), ..Verdict::success(Some("Done.".into())) });
    }

    #[test]
    fn exit_code_zero_is_not_enough() {
        let error = |line| read("claude", &[line]).1.error.unwrap();
        assert_eq!(error(r#"{"type":"result","subtype":"success","is_error":true,"result":"401 no"}"#), "401 no");
        assert_eq!(error(r#"{"type":"result","subtype":"error_max_turns","errors":["too many"]}"#), "too many");
        assert!(error("").contains("no result"));
        assert!(error(r#"{"type":"system","subtype":"api_retry","attempt":3,"error_status":401}"#).contains("401"));
    }

    #[test]
    fn a_second_result_with_no_work_before_it_is_ignored() {
        let spurious = r#"{"type":"result","subtype":"error_during_execution","is_error":true}"#;
        assert_eq!(read("claude", &[DONE, spurious]).1.error, None);
    }

    #[test]
    fn a_result_ends_the_work_only_once_it_is_idle() {
        let state = |name| format!(r#"{{"type":"system","subtype":"session_state_changed","state":"{name}"}}"#);
        let (running, idle, turn) = (state("running"), state("idle"), r#"{"type":"system","subtype":"init"}"#);
        let last = DONE.replace("Done.", "All done.");
        assert_eq!(read("claude", &[&running, DONE, turn, &last, &idle]).1.message.unwrap(), "All done.");
        assert!(read("claude", &[&running, DONE]).1.error.unwrap().contains("no result"));
        let over = r#"{"type":"result","subtype":"error_max_budget_usd"}"#;
        assert_eq!(read("claude", &[&running, DONE, over, &idle]).1.failure, Some(Failure::OverBudget));
    }

    #[test]
    fn a_subscriptions_limit_says_when_it_ends() {
        let limit = r#"{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":1800000000}}"#;
        let failure =
            read("claude", &[limit, r#"{"type":"result","subtype":"success","is_error":true,"result":"Limit"}"#])
                .1
                .failure;
        assert_eq!(failure, Some(Failure::RateLimited { seconds: None, until: Some(1_800_000_000) }));
    }

    #[test]
    fn the_cost_is_that_of_this_process_over_all_its_turns() {
        let turn = r#"{"type":"result","total_cost_usd":9,"model_usage_since_last_result":{"a":{"costUSD":0.25}}}"#;
        assert_eq!(
            read("claude", &[turn, r#"{"type":"system","subtype":"init","session_id":"s"}"#, turn]).1.cost,
            Some(0.5)
        );
    }
}
