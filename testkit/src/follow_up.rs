//! One story with the real Claude Code, for any backend that isolates.

use serde_json::json;

use crate::{Project, Ran, claude_environment};

/// A task `t` whose agent reports, and then does not end before its workspace has a file `go`.
/// The scripted model must answer on this port in the workspace.
pub fn reporting_task(port: u16) -> String {
    let env: String =
        claude_environment(port).iter().map(|(name, value)| format!("env.{name} = '{value}'\n")).collect();
    let line = "sandfan-report report --title Early --body $(id -un); until [ -e go ]; do sleep 0.1; done";
    format!(
        "[[task]]\nid = 't'\nagent = 'claude'\nprompt = 'perform <<{line}>>'\ntimeout = '10m'\n{env}env.ANTHROPIC_API_KEY = 'dummy-key'\n"
    )
}

/// Runs `../plan.toml`, which holds [`reporting_task`], and follows it up twice.
pub fn check_report_and_follow_up(project: &Project, user: &str, sandfan: impl Fn(&[&str]) -> Ran) {
    sandfan(&["run", "../plan.toml", "--detach"]).exits(0);
    let early = sandfan(&["wait", "--reports", "--json"]).exits(0);
    assert_eq!((&early.json()["reports"][0]["body"], early.tasks("status")), (&json!(user), json!(["running"])));
    sandfan(&["ws", "exec", "t", "--", "touch", "go"]).exits(0);
    assert_eq!(sandfan(&["wait", "--json"]).exits(0).tasks("summary"), json!(["Performed."]));
    assert!(sandfan(&["logs", "t"]).stdout().contains("[install] installing claude"));

    sandfan(&["send", "t", "create one.txt"]).exits(0);
    let ran = sandfan(&["send", "t", "create two.txt", "--json"]).exits(0);
    assert_eq!(ran.tasks("result"), json!(["Created two.txt. I remember one.txt."]));
    assert_eq!((project.branches(), ran.tasks("files")), (vec!["agent/claude/t".into()], json!([3])));
    assert_eq!(project.sh("git log --format= --name-only main..agent/claude/t"), "two.txt\none.txt\ngo");
    assert_eq!(project.sh("grep -rl dummy-key .git/sandfan || :"), "");
}
