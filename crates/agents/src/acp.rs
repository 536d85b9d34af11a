//! The Agent Client Protocol: JSON-RPC, one message a line. We are its client, for one prompt.

use sandfan_core::Command;
use serde_json::{Value, json};

use crate::adapter::{Adapter, Facts};
use crate::parser::{Out, Parser, text};
use crate::{AgentEvent, Input, Invocation, Request, Verdict};

pub(crate) const FACTS: Facts = Facts {
    kind: "acp",
    permissions: "is granted every permission that it asks for",
    limits: &["model", "max_turns"],
    needs_counting: true,
    checks_its_sessions: true,
    ..Facts::UNKNOWN
};

// Each request has a fixed id, so that the agent's side can be read alone.
const INITIALIZE: u64 = 1;
const NEW: u64 = 2;
const PROMPT: u64 = 3;
const LOAD: u64 = 4;
const SET_MODEL: u64 = 5;

/// The answer to the prompt, or an error. No object opens before either, as one does in a notification.
pub(crate) const LAST_LINE: &str = r#"^[{][^{]*("result": ?[{].*"stopReason"|"id": ?3, ?"error")"#;

pub(crate) struct Acp<'a>(pub(crate) &'a [String]);

impl Adapter for Acp<'_> {
    fn facts(&self) -> Facts {
        FACTS
    }

    fn invocation(&self, _: &Request<'_>) -> Invocation {
        let program = Command::new(self.0.first().cloned().unwrap_or_default());
        program.args(self.0.iter().skip(1)).piped_stdin_until(LAST_LINE).into()
    }

    fn parser(&self, request: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        Some(Box::new(Client::new(request, |_| false)))
    }
}

/// What the agent is asked to do.
struct Task {
    prompt: String,
    recap: String,
    cwd: String,
    model: Option<String>,
}

pub(crate) struct Client {
    /// `None` if we only read what was stored.
    task: Option<Task>,
    session: Value,
    /// The id of the session's option that chooses the model, if the agent has one.
    model_option: Option<Value>,
    /// Until a session is open, updates only replay its past.
    is_open: bool,
    has_replayed: bool,
    is_error: fn(&str) -> bool,
}

impl Client {
    /// `is_error` judges an answer that came with no usage.
    pub(crate) fn new(request: Option<&Request<'_>>, is_error: fn(&str) -> bool) -> Self {
        let task = request.map(|request| Task {
            prompt: request.prompt.into(),
            recap: request.recap.into(),
            cwd: request.root.to_string_lossy().into(),
            model: request.limits.model.clone(),
        });
        let session = json!(request.and_then(|request| request.session));
        Self { task, session, model_option: None, is_open: true, has_replayed: false, is_error }
    }

    /// Sends the request that has this id.
    fn ask(&self, id: u64, out: &mut Out) {
        let Some(Task { prompt, recap, cwd, model }) = &self.task else { return };
        let session = &self.session;
        let (method, params) = match id {
            INITIALIZE => ("initialize", json!({ "protocolVersion": 1, "clientCapabilities": {} })),
            NEW => ("session/new", json!({ "cwd": cwd, "mcpServers": [] })),
            LOAD => ("session/load", json!({ "sessionId": session, "cwd": cwd, "mcpServers": [] })),
            SET_MODEL if model.is_none() => return self.ask(PROMPT, out),
            SET_MODEL => match &self.model_option {
                Some(option) => {
                    ("session/set_config_option", json!({ "sessionId": session, "configId": option, "value": model }))
                }
                // The protocol has dropped this method, but it is all that some agents have.
                None => ("session/set_model", json!({ "sessionId": session, "modelId": model })),
            },
            _ => {
                let text = format!("{recap}{prompt}");
                ("session/prompt", json!({ "sessionId": session, "prompt": [{ "type": "text", "text": text }] }))
            }
        };
        out.send(&json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }));
    }

    fn end(&mut self, verdict: Verdict, out: &mut Out) {
        if self.task.take().is_some() {
            out.input.push(Input::End);
        }
        out.result(verdict);
    }

    /// Takes the agent's answer to a request, and sends the next one.
    fn answered(&mut self, id: u64, result: &Value, error: &Value, out: &mut Out) {
        let reason = || format!("{} {}", text(error), text(&error["data"])).trim().to_owned();
        let is_empty = result.as_object().is_none_or(|fields| fields.is_empty());
        match id {
            // An agent may say that it has no such session with an empty result. One that has it replays it first.
            LOAD if !error.is_null() || (is_empty && !self.has_replayed) => self.ask(NEW, out),
            SET_MODEL if !error.is_null() => {
                self.end(Verdict::failed(format!("it did not take the task's `model`: {}", reason())), out)
            }
            _ if !error.is_null() => self.end(Verdict::failed(reason()), out),
            INITIALIZE => {
                self.is_open = false;
                self.has_replayed = false;
                let can_load = self.session.is_string() && result["agentCapabilities"]["loadSession"] == true;
                self.ask(if can_load { LOAD } else { NEW }, out);
            }
            NEW | LOAD => {
                if id == NEW {
                    self.session = result["sessionId"].clone();
                } else if let Some(task) = &mut self.task {
                    task.recap.clear();
                }
                let mut options = result["configOptions"].as_array().into_iter().flatten();
                self.model_option =
                    options.find(|option| option["category"] == "model").map(|option| option["id"].clone());
                self.is_open = true;
                out.session(&self.session);
                self.ask(SET_MODEL, out);
            }
            SET_MODEL => self.ask(PROMPT, out),
            PROMPT => {
                let usage = result.get("usage").unwrap_or(&result["_meta"]["usage"]);
                let message = out.last_message();
                out.usage(&usage["inputTokens"], &usage["outputTokens"]);
                let verdict = match text(&result["stopReason"]).as_str() {
                    "end_turn" if usage.is_null() && (self.is_error)(message.as_deref().unwrap_or_default()) => {
                        Verdict::failed(message.unwrap_or("it ended with no answer".into()))
                    }
                    "end_turn" => Verdict::success(message),
                    reason => Verdict::failed(format!("it stopped early: {reason}")),
                };
                self.end(verdict, out);
            }
            _ => {}
        }
    }

    fn update(&self, update: &Value, out: &mut Out) {
        let is_over = update["status"] == "completed" || update["status"] == "failed";
        match update["sessionUpdate"].as_str().unwrap_or_default() {
            "agent_message_chunk" => return out.piece(update["content"]["text"].as_str().unwrap_or_default()),
            "tool_call" => out.tool_call(text(&update["title"]), &update["rawInput"]),
            "tool_call_update" => {}
            _ => return,
        }
        if is_over {
            out.tool_result(update.get("content").unwrap_or(&update["rawOutput"]), update["status"] == "failed");
        }
    }

    /// Answers a request from the agent. Permissions are granted once where possible, so that none outlasts the task.
    fn serve(&self, request: &Value, out: &mut Out) {
        let options = || request["params"]["options"].as_array().into_iter().flatten();
        let chosen =
            ["allow_once", "allow_always"].into_iter().find_map(|kind| options().find(|option| option["kind"] == kind));
        let (field, answer) = match chosen {
            _ if request["method"] != "session/request_permission" => {
                ("error", json!({ "code": -32601, "message": "Method not found" }))
            }
            Some(option) => ("result", json!({ "outcome": { "outcome": "selected", "optionId": option["optionId"] } })),
            None => {
                out.emit(AgentEvent::Notice { text: "the agent asked for a permission that cannot be granted".into() });
                ("result", json!({ "outcome": { "outcome": "cancelled" } }))
            }
        };
        if self.task.is_some() {
            out.send(&json!({ "jsonrpc": "2.0", "id": request["id"], field: answer }));
        }
    }
}

impl Parser for Client {
    fn begin(&mut self, out: &mut Out) {
        self.ask(INITIALIZE, out);
    }

    fn parse(&mut self, event: &Value, out: &mut Out) {
        match (event["method"].as_str(), event.get("id")) {
            (Some(_), Some(_)) => self.serve(event, out),
            (Some("session/update"), None) if self.is_open => self.update(&event["params"]["update"], out),
            (Some("session/update"), None) => self.has_replayed = true,
            (None, Some(id)) => self.answered(id.as_u64().unwrap_or(0), &event["result"], &event["error"], out),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Agent;

    /// The methods that we call, and the prompt, when the agent says `lines`.
    fn talk(lines: &[&str]) -> (Vec<String>, String, Vec<String>) {
        let request = Request::new("go on", "/code".as_ref(), "/s".as_ref()).resume(Some("old"), "Earlier: x. ");
        let (mut transcript, mut shown) = (Agent::acp(["a"]).unwrap().transcript(&request), Vec::new());
        transcript.push((lines.join("\n") + "\n").as_bytes(), |event| shown.push(event.to_string()));
        let sent: Vec<Value> = transcript
            .take_input()
            .into_iter()
            .map(|input| match input {
                Input::Bytes(bytes) => serde_json::from_slice(&bytes).unwrap(),
                Input::End => json!({ "method": "end" }),
            })
            .collect();
        let name = |sent: &Value| {
            text(sent.get("method").or(sent.get("error")).unwrap_or(&sent["result"]["outcome"]["optionId"]))
        };
        (sent.iter().map(name).collect(), sent.iter().map(|sent| text(&sent["params"]["prompt"])).collect(), shown)
    }

    const HELLO: &str = r#"{"id":1,"result":{"agentCapabilities":{"loadSession":true}}}"#;
    const SAYS: &str = r#"{"method":"session/update","params":{"update":{"sessionUpdate":"agent_message_chunk","content":{"text":"Hi"}}}}"#;

    #[test]
    fn a_loaded_session_is_not_shown_again_and_requests_are_answered() {
        let asks = r#"{"id":3,"method":"session/request_permission","params":{"options":[{"kind":"allow_always","optionId":"ever"},{"kind":"allow_once","optionId":"once"}]}}"#;
        let (reads, done) =
            (r#"{"id":"x","method":"fs/read_text_file"}"#, r#"{"id":3,"result":{"stopReason":"end_turn"}}"#);
        let (sent, prompt, shown) = talk(&[HELLO, SAYS, r#"{"id":4,"result":null}"#, asks, reads, SAYS, SAYS, done]);
        assert_eq!(sent, ["initialize", "session/load", "session/prompt", "once", "Method not found", "end"]);
        assert_eq!((prompt.as_str(), shown), ("go on", ["session old", "HiHi", "finished"].map(String::from).into()));
    }

    #[test]
    fn a_model_is_chosen_in_the_way_that_the_agent_offers() {
        let sent_after = |opened: &str| {
            let limits = crate::Limits { model: Some("big".into()), ..Default::default() };
            let request = Request::new("p", "/code".as_ref(), "/s".as_ref()).limits(limits);
            let mut transcript = Agent::acp(["a"]).unwrap().transcript(&request);
            transcript.push(format!("{HELLO}\n{opened}\n").as_bytes(), drop);
            let Some(Input::Bytes(last)) = transcript.take_input().pop() else { panic!("it has ended") };
            let last: Value = serde_json::from_slice(&last).unwrap();
            json!([last["method"], last["params"]])
        };
        let options = r#"[{"id":"how","category":"mode"},{"id":"llm","category":"model"}]"#;
        assert_eq!(
            sent_after(&format!(r#"{{"id":2,"result":{{"sessionId":"s","configOptions":{options}}}}}"#)),
            json!(["session/set_config_option", { "sessionId": "s", "configId": "llm", "value": "big" }])
        );
        assert_eq!(
            sent_after(r#"{"id":2,"result":{"sessionId":"s"}}"#),
            json!(["session/set_model", { "sessionId": "s", "modelId": "big" }])
        );
    }

    #[test]
    fn a_session_that_has_gone_gives_way_to_a_new_one_with_a_recap() {
        for gone in [r#"{"id":4,"error":{"message":"no"}}"#, r#"{"id":4,"result":{}}"#] {
            let (sent, prompt, _) = talk(&[HELLO, gone, r#"{"id":2,"result":{"sessionId":"new"}}"#]);
            assert_eq!(
                (&sent[2..], prompt.as_str()),
                (&["session/new", "session/prompt"].map(String::from)[..], "Earlier: x. go on")
            );
        }
    }
}
