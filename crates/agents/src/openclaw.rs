//! OpenClaw, through `agent exec`, which prints one object at its end.

use sandfan_core::Command;
use serde_json::Value;

use crate::adapter::{ANY_SERVICE, Adapter, Facts, Flags};
use crate::install::Package;
use crate::parser::{Out, Parser, text};
use crate::{Invocation, Request, Verdict};

/// OpenClaw refuses a longer prompt.
const MAX_PROMPT: usize = 4 * 1024 * 1024;

const PACKAGE: Package = Package::Node {
    package: "openclaw@2026.10.10",
    versions: r"^v(24\.(1[6-9]|[2-9][0-9])|26\.[1-9]|2[7-9]|[3-9][0-9])",
    needs: "Node 24.16 or a later 24, as in the image `node:24`, or 26.1 or later",
};

pub(crate) struct OpenClaw;

impl Adapter for OpenClaw {
    fn facts(&self) -> Facts {
        Facts {
            kind: "openclaw",
            credentials: ANY_SERVICE,
            package: Some(PACKAGE),
            limits: &["model"],
            is_silent: true,
            ..Facts::UNKNOWN
        }
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        // Its own timeout would be ten minutes.
        let command = Command::new("openclaw")
            .args(["agent", "exec", "--message-file", "-", "--json", "--timeout", "0", "--cwd"])
            .arg(request.root)
            .flag("model", request.limits.model.as_ref());
        request.with_message_on_stdin(command, MAX_PROMPT)
    }

    fn parser(&self, _: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        Some(Box::new(OpenClaw))
    }

    fn can_resume(&self) -> bool {
        false
    }
}

impl Parser for OpenClaw {
    fn parse(&mut self, event: &Value, out: &mut Out) {
        let Some(is_ok) = event["ok"].as_bool() else { return };
        out.session(&event["sessionId"]);
        if let Some(message) = event["final"].as_str() {
            out.message(message.into());
        }
        out.usage(&event["usage"]["input"], &event["usage"]["output"]);
        let status = text(&event["status"]);
        let verdict = if is_ok && status != "error" && status != "timeout" {
            Verdict::success(out.last_message())
        } else if event["error"].is_null() {
            Verdict::failed(format!("it ended with the status {status}"))
        } else {
            Verdict::failed(text(&event["error"]))
        };
        out.result(Verdict { cost: event["costUsd"].as_f64(), ..verdict });
    }

    fn spans_lines(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use crate::Failure;
    use crate::parser::testing::read;

    #[test]
    fn a_prompt_past_its_limit_goes_as_a_file() {
        let agent = crate::Agent::built_in().find(|agent| agent.kind() == "openclaw").unwrap();
        for (length, files) in [(super::MAX_PROMPT, 0), (super::MAX_PROMPT + 1, 1)] {
            let prompt = "p".repeat(length);
            let request = crate::Request::new(&prompt, "/code".as_ref(), "/scratch".as_ref());
            assert_eq!(agent.invocation(&request).unwrap().files.len(), files);
        }
    }

    #[test]
    fn its_object_is_found_among_other_lines_and_on_one_line_or_many() {
        let many = [
            "{ starting",
            "{",
            r#"  "ok": true, "status": "ok", "final": "All set.","#,
            r#"  "usage": {"#,
            r#""input": 5, "output": 1"#,
            r#"  }, "costUsd": 0.25"#,
            "}",
        ];
        let (shown, verdict) = read("openclaw", &many);
        assert_eq!(shown, ["{ starting", "All set.", "5 tokens in, 1 out", "finished, for about $0.25"]);
        assert_eq!((verdict.message.unwrap().as_str(), verdict.error), ("All set.", None));
        let refused = r#"{"ok":false,"status":"error","error":{"message":"401 bad key","kind":"auth"}}"#;
        assert_eq!(read("openclaw", &[refused]).1.failure, Some(Failure::Auth));
        assert!(read("openclaw", &[r#"{"ok":false,"status":"timeout"}"#]).1.error.unwrap().contains("timeout"));
    }
}
