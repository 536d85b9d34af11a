//! The real Claude Code against a scripted model, and stand-ins for how agents misbehave.

use std::process::{Command, Stdio};

use sandfan_testkit::{ModelServer, Project, Ran, claude, claude_environment};
use serde_json::json;

use crate::{Sandfan, finish};

/// `sandfan`, with `../bin` first on its `PATH`.
pub(crate) fn with_own_programs(project: &Project, args: &[&str]) -> Command {
    let mut command = project.cli(args);
    command.env("PATH", format!("{}/bin:{}", project.top().display(), std::env::var("PATH").unwrap()));
    command
}

fn real_claude(project: &Project, server: &ModelServer, key: &str, prompts: &[&str]) -> Option<Ran> {
    project.sh(&format!("mkdir ../bin; ln -s {:?} ../bin/claude", claude()?));
    let mut run = with_own_programs(project, &[&["run", "--json", "--agent", "claude"], prompts].concat());
    Some(Ran::from(run.envs(claude_environment(server.port)).env("ANTHROPIC_API_KEY", key).env("CLAUDECODE", "1")))
}

#[test]
fn claude_code_runs_three_tasks_at_once() {
    let (project, server) = (Project::new(), ModelServer::start(3));
    let long = format!("create three.txt\n{}", "and then some more words ".repeat(6000));
    let Some(ran) =
        real_claude(&project, &server, "dummy-key", &["create one.txt", "create two.txt", &long[..100_000]])
    else {
        return;
    };
    let ran = ran.exits(0);
    assert_eq!(ran.tasks("result"), json!(["Created one.txt.", "Created two.txt.", "Created three.txt."]));
    for (branch, file) in ran.tasks("branch").as_array().unwrap().iter().zip(["one.txt", "two.txt", "three.txt"]) {
        assert!(branch.as_str().unwrap().starts_with("agent/claude/create-"));
        assert_eq!(
            project.sh(&format!("git log --format=%s --name-only main..{branch}")),
            format!("Add {file}\n\n{file}")
        );
    }
    assert!(project.run(&["logs", "create-one-txt"]).stdout().contains("> Bash git add -A"));
    assert_eq!(project.sh("grep -l Created .git/sandfan/runs/*/tasks/*/1/conversation.jsonl | wc -l"), "3");
    project.assert_tidy();
}

#[test]
fn a_401_fails_claude_codes_task_with_that_reason() {
    let (project, server) = (Project::new(), ModelServer::start(1));
    let Some(ran) = real_claude(&project, &server, "wrong-key", &["create one.txt"]) else { return };
    let ran = ran.exits(1);
    assert!(ran.tasks("error")[0].as_str().unwrap().contains("401"), "{}", ran.stdout());
    assert_eq!((ran.tasks("status"), ran.tasks("branch")), (json!(["failed"]), json!([null])));
    project.assert_tidy();
}

fn fake_claude(project: &Project, script: &str) -> Ran {
    project.write("../bin/claude", format!("#!/bin/sh\ncat >prompt\n{script}"));
    project.sh("chmod +x ../bin/claude");
    project.write("../prompt.md", "p".repeat(150_000));
    project.write("../plan.toml", "[[task]]\nid = 't'\nagent = 'claude'\nprompt_file = 'prompt.md'");
    // The runner's own stdin stays open, and must not reach the agent.
    let mut run = with_own_programs(project, &["run", "../plan.toml", "--json"]);
    let mut runner = run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _open = runner.stdin.take();
    let ran = finish(runner);
    assert_eq!(project.sh("git show agent/claude/t:prompt | wc -c"), "150000");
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
        [agents.file]
        command = ["cp", "{prompt_file}", "out"]
        [agents.stdin]
        command = ["tee", "out"]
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
