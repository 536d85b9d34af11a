//! The real Claude Code, Codex and Hermes, against a scripted model.

use std::process::Command;

use sandfan_testkit::{ModelServer, Project, Ran, agent_program, claude_environment, wait_until};
use serde_json::json;

use crate::Sandfan;
use crate::agents::with_own_programs;

const AGENTS: [&str; 3] = ["claude", "codex", "hermes"];

/// A project whose user has the three agents, set to use the scripted model.
pub(crate) struct Lab {
    pub(crate) project: Project,
    server: ModelServer,
    key: &'static str,
}

impl Lab {
    pub(crate) fn new() -> Self {
        Self::with(1, "dummy-key")
    }

    fn with(at_once: usize, key: &'static str) -> Self {
        let project = Project::new();
        for name in AGENTS {
            project.sh(&format!("mkdir -p ../bin; ln -s {:?} ../bin/", agent_program(name)));
        }
        let server = ModelServer::start(at_once);
        let url = format!("http://127.0.0.1:{}/v1", server.port);
        let codex = format!(
            "model = 'mock-model'\nmodel_provider = 'mock'\ncheck_for_update_on_startup = false\nanalytics.enabled = false
            feedback.enabled = false\nfeatures = {{ plugins = false, apps = false }}\n[model_providers.mock]\nname = 'mock'
            base_url = '{url}'\nenv_key = 'CODEX_API_KEY'\nwire_api = 'responses'\nstream_max_retries = 0\nrequest_max_retries = 0"
        );
        project.write("../home/.codex/config.toml", codex);
        let hermes = format!(
            "model: {{provider: custom, default: mock-model, base_url: '{url}', api_key: {key}, context_length: 128000}}\n\
             security: {{tirith_enabled: false, allow_lazy_installs: false}}\nmodel_catalog: {{enabled: false}}\n"
        );
        project.write("../home/.hermes/config.yaml", hermes);
        Self { project, server, key }
    }

    fn cli(&self, args: &[&str]) -> Command {
        let mut command = with_own_programs(&self.project, args);
        command.envs(claude_environment(self.server.port)).env("CLAUDECODE", "1");
        command.env("ANTHROPIC_API_KEY", self.key).env("CODEX_API_KEY", self.key);
        command
    }

    pub(crate) fn run(&self, args: &[&str]) -> Ran {
        Ran::from(&mut self.cli(args))
    }

    pub(crate) fn plan(&self, toml: &str, flags: &[&str]) -> Ran {
        self.project.write("../plan.toml", toml);
        self.run(&[&["run", "../plan.toml", "--json"], flags].concat())
    }
}

/// A task for each of `agents`, named after it, which stands for `AGENT` in the prompt.
pub(crate) fn tasks(agents: &[&str], prompt: &str) -> String {
    let task =
        |name| format!("[[task]]\nid = '{name}'\nagent = '{name}'\nprompt = {:?}\n", prompt.replace("AGENT", name));
    agents.iter().copied().map(task).collect()
}

#[test]
fn three_agents_run_side_by_side_and_each_is_followed_up_in_its_own_conversation() {
    let lab = Lab::with(3, "dummy-key");
    let prompt = format!("create AGENT.txt\n{}", "and then some more words ".repeat(6000));
    let ran = lab.plan(&tasks(&AGENTS, &prompt), &[]).exits(0);
    assert_eq!(ran.tasks("result"), json!(AGENTS.map(|name| format!("Created {name}.txt."))));
    assert!(ran.tasks("cost")[0].as_f64() > Some(0.0) && ran.tasks("cost")[1].is_null());
    for (index, name) in AGENTS.into_iter().enumerate() {
        let branch = format!("agent/{name}/{name}");
        assert_eq!(lab.project.changed(&branch), [format!("{name}.txt")]);
        let events = lab.run(&["logs", name, "--json"]).stdout();
        for kind in ["text", "tool_call", "tool_result", "usage", "result"] {
            assert!(
                events.contains(&format!(r#""stream":"stdout","type":"{kind}""#)),
                "{name} has no {kind}: {events}"
            );
        }
        let ran = lab.run(&["send", name, "create more.txt", "--json"]).exits(0);
        assert_eq!(ran.tasks("result")[index], format!("Created more.txt. I remember {name}.txt."));
        assert_eq!(
            lab.project.sh(&format!("git log --format= --name-only main..{branch}")),
            format!("more.txt\n{name}.txt")
        );
    }
    assert!(lab.run(&["logs", "claude"]).stdout().contains("> Bash git add -A"));
    assert_eq!(lab.project.branches().len(), 3);
    lab.project.assert_tidy();
}

#[test]
fn a_401_fails_each_agent_with_that_reason_and_its_other_tasks_do_not_start() {
    let lab = Lab::with(1, "wrong-key");
    let later = "[[task]]\nid = 'later'\nagent = 'claude'\nprompt = 'p'\n[[task]]\nid = 'shell'\nrun = 'true'";
    let ran = lab.plan(&(tasks(&AGENTS, "create one.txt") + later), &["-j", "1"]).exits(1);
    assert_eq!(ran.tasks("status"), json!(["failed", "failed", "failed", "skipped", "succeeded"]));
    assert!((0..3).all(|index| ran.tasks("error")[index].as_str().unwrap().contains("401")), "{}", ran.stdout());
    assert_eq!(ran.tasks("error_kind"), json!(["auth", "auth", "auth", null, null]));
    lab.project.assert_tidy();
}

#[test]
fn each_agent_can_report_and_hears_a_message_sent_while_it_works() {
    let lab = Lab::new();
    // Codex uses the user's login shell. Where that is not bash, the model needs the folder that its prompt names.
    let line = r#"[ -n "$BASH_VERSION" ] || PATH=$PATH:$SANDFAN_PREFIX/bin
        sandfan-report report --title AGENT --body b; until [ -e "$TOP/go" ]; do sleep 0.1; done"#;
    lab.plan(&tasks(&AGENTS, &format!("perform <<{line}>>")), &["--detach", "--timeout", "5m"]).exits(0);
    let reports = || lab.run(&["reports", "--json"]).json()["reports"].as_array().unwrap().len();
    wait_until("all have reported", || reports() == 3);
    for name in AGENTS {
        lab.run(&["send", name, "create heard.txt"]).exits(0);
    }
    lab.project.write("../go", "");
    assert_eq!(lab.run(&["wait", "--json"]).exits(0).tasks("result"), json!(["Created heard.txt."; 3].to_vec()));
    // Claude Code listens, so it needs no second process.
    let starts =
        |name| lab.project.sh(&format!(r#"grep -c '"task":"{name}","phase":"run"' .git/sandfan/runs/*/journal.jsonl"#));
    assert_eq!(AGENTS.map(starts), ["1", "2", "2"]);
    assert_eq!(AGENTS.map(|name| lab.project.changed(&format!("agent/{name}/{name}"))), [["heard.txt"]; 3]);
}

#[test]
fn any_program_that_speaks_acp_is_an_agent() {
    let lab = Lab::new();
    let table = "[agents.mine]\ncommand = ['hermes', 'acp']\nprotocol = 'acp'\n";
    let ran = lab.plan(&(tasks(&["mine"], "create one.txt") + table), &[]).exits(0);
    assert_eq!(
        (ran.tasks("result"), lab.project.changed("agent/mine/mine")),
        (json!(["Created one.txt."]), vec!["one.txt".into()])
    );
}

#[test]
fn a_message_that_claude_code_had_not_read_when_it_was_stopped_is_not_lost_in_silence() {
    let lab = Lab::new();
    // A masked value that is also a word of the agent's protocol must not keep us from reading it.
    lab.plan(
        &(tasks(&["claude"], "perform <<touch $TOP/begun; sleep 100>>") + "env.SORT_KEY = 'result'"),
        &["--detach"],
    )
    .exits(0);
    wait_until("it is at work", || lab.project.top().join("begun").exists());
    lab.run(&["send", "claude", "perform <<sleep 100>>"]).exits(0);
    let ran = lab.run(&["cancel", "--json"]).exits(0);
    let is_read = lab.run(&["logs", "claude"]).stdout().contains("> Bash sleep 100");
    assert!(is_read || ran.tasks("notices")[0].to_string().contains("send that again"), "{}", ran.stdout());
    assert!(is_read || ran.tasks("cost")[0].as_f64() > Some(0.0), "{}", ran.stdout());
}

#[test]
fn agents_that_read_stdin_end_without_their_runner_and_are_collected() {
    let lab = Lab::new();
    let prompt = format!("perform <<echo ran | tee -a ran; touch {}/AGENT; sleep 3>>", lab.project.top().display());
    lab.project.write("../plan.toml", format!("max_cost = 1\n{}", tasks(&["claude"], &prompt)));
    crate::kill_after(&lab.project, lab.cli(&["run", "../plan.toml"]), &["claude"]);
    lab.project.write("../plan.toml", tasks(&["hermes"], &prompt));
    crate::kill_after(&lab.project, lab.cli(&["run", "../plan.toml"]), &["hermes"]);
    let is_running = || lab.project.sh("cat .git/sandfan/worktrees/*/run/jobs/run/status").contains("running");
    wait_until("both have ended", || !is_running());

    for (run, name) in lab.project.sh("ls .git/sandfan/runs").lines().zip(["claude", "hermes"]) {
        let ran = lab.run(&["resume", run, "--json"]).exits(0);
        assert_eq!((ran.tasks("result"), ran.tasks("cost")[0].is_number()), (json!(["Performed."]), name == "claude"));
        assert_eq!(lab.project.sh(&format!("git show agent/{name}/{name}:ran")), "ran");
    }
    lab.project.assert_tidy();
}

#[test]
fn claude_code_is_waited_for_until_its_background_subagent_has_finished() {
    let lab = Lab::new();
    // It takes longer than an agent may outlive its result.
    let line = "touch $TOP/begun; sleep 15; echo late >late.txt";
    let tasks = tasks(&["claude"], &format!("delegate <<{line}>>"));
    // A server that it leaves in the background holds nothing up.
    let serve = "[[task]]\nid = 'server'\nagent = 'claude'\nprompt = 'serve <<sleep 600>>'";
    let ran = lab.plan(&format!("{tasks}{serve}"), &[]).exits(0);
    assert_eq!(ran.tasks("result"), json!(["The subagent has finished.", "Performed."]));
    assert_eq!(lab.project.changed("agent/claude/claude"), ["late.txt"]);

    // The same holds with no runner.
    lab.project.sh("rm ../begun");
    lab.project.write("../plan.toml", tasks.replace("id = 'claude'", "id = 'alone'"));
    crate::kill_after(&lab.project, lab.cli(&["run", "../plan.toml"]), &["begun"]);
    let is_running = || lab.project.sh("cat .git/sandfan/worktrees/*/run/jobs/run/status").contains("running");
    wait_until("it has ended", || !is_running());
    assert_eq!(lab.run(&["resume", "--json"]).exits(0).tasks("result"), json!(["The subagent has finished."]));
    assert_eq!(lab.project.changed("agent/claude/alone"), ["late.txt"]);
    lab.project.assert_tidy();
}
