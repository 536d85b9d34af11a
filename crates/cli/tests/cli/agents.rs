//! Stand-ins for how agents misbehave, and for those that the tests cannot install.

use std::process::{Command, Stdio};

use sandfan_testkit::{Project, Ran};
use serde_json::json;

use crate::{Sandfan, finish};

/// `sandfan`, with `../bin` first on its `PATH`.
pub(crate) fn with_own_programs(project: &Project, args: &[&str]) -> Command {
    let mut command = project.cli(args);
    command.env("PATH", format!("{}/bin:{}", project.top().display(), std::env::var("PATH").unwrap()));
    command
}

/// Puts a shell script in the place of an agent's program.
pub(crate) fn stand_in(project: &Project, name: &str, script: &str) {
    project.write(&format!("../bin/{name}"), format!("#!/bin/sh\n{script}"));
    project.sh(&format!("chmod +x ../bin/{name}"));
}

fn fake_claude(project: &Project, script: &str) -> Ran {
    stand_in(project, "claude", &format!("head -n 1 >prompt\n{script}"));
    project.write("../prompt.md", "p".repeat(150_000));
    project.write("../plan.toml", "[[task]]\nid = 't'\nagent = 'claude'\nprompt_file = 'prompt.md'");
    // The runner's own stdin stays open, and must not reach the agent.
    let mut run = with_own_programs(project, &["run", "../plan.toml", "--json"]);
    let mut runner = run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _open = runner.stdin.take();
    let ran = finish(runner);
    assert!(project.sh("git show agent/claude/t:prompt").contains(&format!("\"{}\\n", "p".repeat(150_000))));
    project.assert_tidy();
    ran
}

#[test]
fn an_agent_that_fails_and_exits_0_has_failed() {
    let failure = r#"echo '{"type":"result","subtype":"success","is_error":true,"result":"overloaded"}'"#;
    assert_eq!(fake_claude(&Project::new(), failure).exits(1).tasks("error"), json!(["overloaded"]));
    fake_claude(&Project::new(), "echo not json").exits(1).says(["ended with no result"]);
}

#[test]
fn an_agent_that_outstays_its_result_is_stopped_and_has_succeeded() {
    let script =
        r#"echo "$IS_SANDBOX $*" >$TOP/how; echo '{"type":"result","subtype":"success","result":"Done."}'; sleep 600"#;
    let project = Project::new();
    assert_eq!(fake_claude(&project, script).exits(0).tasks("result"), json!(["Done."]));
    let how = project.sh("cat ../how");
    assert!(how.starts_with("-p ") && !how.contains("dangerously"), "a worktree is no sandbox: {how}");
}

#[test]
fn any_program_can_be_an_agent() {
    let project = Project::new();
    let config = r#"
        [agents.argument]
        command = ["sh", "-c", 'printf %s "$0" >out; echo did it', "{prompt}"]
        briefing = false
        [agents.file]
        command = ["cp", "{prompt_file}", "out"]
        briefing = false
        [agents.stdin]
        command = ["tee", "out"]
        briefing = false
        [agents.missing]
        command = ["no-such-agent"]"#;
    project.write("sandfan.toml", config);
    let prompt = "it's $(touch pwned) `x` \"{prompt}\"\n# end";
    for (agent, result) in [("argument", json!("did it")), ("file", json!(null)), ("stdin", json!(prompt))] {
        assert_eq!(project.run(&["run", "--json", "--agent", agent, prompt]).exits(0).tasks("result")[0], result);
        let branch = format!("agent/{agent}/it-s-touch-pwned-x-prompt");
        assert_eq!(
            (project.sh(&format!("git show {branch}:out")), project.changed(&branch)),
            (prompt.into(), vec!["out".into()])
        );
    }
    project
        .run(&["run", "--agent", "missing", "x"])
        .exits(1)
        .says(["no executable program named no-such-agent", "install it"]);
    project
        .plan(&format!("[[task]]\nid = 't'\nagent = 'argument'\nprompt = '{}'", "p".repeat(150_000)), &[])
        .exits(2)
        .says(["{prompt_file}"]);
    project.assert_tidy();
}

fn run_stand_in(project: &Project, name: &str, script: &str) -> Ran {
    stand_in(project, name, script);
    Ran::from(&mut with_own_programs(project, &["run", "--json", "--agent", name, "Edit it", "--model", "m"]))
}

#[test]
fn grok_and_openclaw_are_read_in_the_shapes_of_their_streams() {
    let project = Project::new();
    let grok = r#"[ "$1" = --prompt-file ] && head -n 1 "$2" >asked
        echo '{"type":"text","data":"All "}'; echo '{"type":"text","data":"set."}'
        echo '{"type":"end","stopReason":"EndTurn","sessionId":"s1","usage":{"input_tokens":9,"output_tokens":2}}'"#;
    let openclaw =
        r#"head -n 1 >asked; printf '{\n "ok": true,\n "status": "ok",\n "final": "All set.",\n "costUsd": 0.25\n}\n'"#;
    for (name, script, cost, shown) in
        [("grok", grok, json!(null), "unknown"), ("openclaw", openclaw, json!(0.25), "$0.25")]
    {
        let ran = run_stand_in(&project, name, script).exits(0);
        assert_eq!((ran.tasks("result"), ran.tasks("cost")), (json!(["All set."]), json!([cost])));
        assert_eq!(project.sh(&format!("git show agent/{name}/edit-it:asked")), "Edit it");
        assert!(project.run(&["status"]).stdout().contains(shown));
    }
    run_stand_in(&project, "grok", r#"echo '{"type":"end","stopReason":"Cancelled"}'"#)
        .exits(1)
        .says(["stopped early"]);
    let refused = r#"echo '{"ok":false,"status":"error","error":{"message":"401 bad key"}}'"#;
    assert_eq!(run_stand_in(&project, "openclaw", refused).exits(1).tasks("error_kind"), json!(["auth"]));
}

#[test]
fn odd_output_fails_no_task_and_cannot_act_on_a_terminal() {
    let project = Project::new();
    let script = r#"echo not json; echo '{"type":"from_the_future"}'; head -c 100000000 /dev/zero | tr '\0' a; echo
        sandfan-report report --title "$(printf 'a\033[2J')" --body "$(printf '\033]0;b\007')$ANTHROPIC_API_KEY"
        printf '\033[1A%s\n' "$ANTHROPIC_API_KEY"
        printf '{"type":"result","subtype":"success","result":"\\u001b[2J%s"}\n' "$ANTHROPIC_API_KEY"
        runner=$(cat "$TOP/pid"); sleep 1; [ ! -d /proc ] || grep VmHWM /proc/$runner/status >"$TOP/memory""#;
    stand_in(&project, "claude", script);
    let mut run = with_own_programs(&project, &["run", "--agent", "claude", "t"]);
    let runner =
        run.env("ANTHROPIC_API_KEY", "dummy-key").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    project.write("../pid", runner.id().to_string());
    let ran = finish(runner).exits(0);
    let shown = ["logs t", "reports", "summary", "wait --any --reports", "status --json", "logs t --json"]
        .map(|line| project.run(&Vec::from_iter(line.split(' '))).exits(0).stdout());
    for text in shown.into_iter().chain([ran.stderr()]) {
        assert!(!text.contains('\x1b') && !text.contains("dummy-key") && text.contains("*********"), "{text:.2000}");
    }
    assert_eq!(project.sh("grep -rl dummy-key .git/sandfan || :"), "");
    let kilobytes: u32 = project.sh("cat ../memory 2>/dev/null | tr -dc 0-9").parse().unwrap_or(0);
    assert!(kilobytes < 90_000, "the runner grew to {kilobytes} kB");
}

#[test]
fn what_an_agent_may_do_outside_a_sandbox_is_said_on_first_use() {
    let (project, script) = (Project::new(), r#"echo '{"type":"result","subtype":"success"}'"#);
    run_stand_in(&project, "claude", script).exits(0).says(["`worktree` is not a sandbox", "runs any shell command"]);
    assert!(!run_stand_in(&project, "claude", script).exits(0).stderr().contains("sandbox"));
}

#[test]
fn a_secret_that_comes_in_pieces_is_masked_once_they_are_joined() {
    let project = Project::new();
    let script = r#"printf '{"type":"text","data":"%s"}\n' dummy -key; echo '{"type":"end","stopReason":"EndTurn"}'"#;
    stand_in(&project, "grok", script);
    let ran = Ran::from(
        with_own_programs(&project, &["run", "--json", "--agent", "grok", "p"]).env("XAI_API_KEY", "dummy-key"),
    );
    assert_eq!(ran.exits(0).says(["[p] *********"]).tasks("result"), json!(["*********"]));
}
