//! What an agent needs before it starts: its program, and the credentials of the right model service.

use std::process::Command;

use sandfan::agents::Agent;
use sandfan_testkit::{BUSYBOX_IMAGE, GNU_IMAGE, Project, Ran, agent_program, docker, require_docker};
use serde_json::json;

use crate::Sandfan;
use crate::agents::stand_in;
use crate::docker::project_on;

fn installer_argv(name: &str) -> Vec<std::ffi::OsString> {
    let agent = Agent::built_in().find(|agent| agent.kind() == name).unwrap();
    agent.installer().unwrap().get_argv().to_vec()
}

/// Runs an agent's installer here, where the stand-ins hide the real programs of the same names.
fn install(project: &Project, name: &str) -> Ran {
    let (argv, top) = (installer_argv(name), project.top().display());
    let mut command = project.command(argv[0].to_str().unwrap());
    command.args(&argv[1..]).env("SANDFAN_PREFIX", format!("{top}/tools"));
    Ran::from(command.env("PATH", format!("{top}/tools/bin:{top}/bin:/usr/bin:/bin")))
}

#[test]
fn openclaw_is_pinned_and_refused_under_a_node_that_cannot_start_it() {
    let project = Project::new();
    stand_in(&project, "npm", r#"echo "$*" >"$TOP/npm""#);
    for version in ["v22.20.0", "v24.15.9", "v25.2.0", "v26.0.1"] {
        stand_in(&project, "node", &format!("echo {version}"));
        install(&project, "openclaw").exits(1).says(["node:24", version]);
    }
    assert!(!project.top().join("npm").exists());
    for version in ["v24.16.0", "v24.20.1", "v26.1.0", "v27.0.0"] {
        stand_in(&project, "node", &format!("echo {version}"));
        install(&project, "openclaw").exits(0);
    }
    assert_eq!(project.sh("cat ../npm"), "install --global openclaw@2026.10.10");
}

#[test]
fn grok_is_installed_with_no_node_and_nothing_in_the_home_folder() {
    let project = Project::new();
    let script = r#"mkdir -p ~/.grok; echo "echo $1" >~/.grok/real; chmod +x ~/.grok/real; ln -s ~/.grok/real "$GROK_BIN_DIR/grok""#;
    project.write("../install.sh", script);
    stand_in(
        &project,
        "curl",
        r#"case $* in *https://x.ai/cli/install.sh) cat "$TOP/install.sh" ;; *) exit 22 ;; esac"#,
    );
    stand_in(&project, "npm", "exit 127");
    install(&project, "grok").exits(0);
    assert_eq!(project.sh("[ ! -e ~/.grok ]; ../tools/bin/grok"), "1.0.6");
}

/// Makes a package index of two wheels: a real pip, and a stand-in for Hermes.
const MAKE_INDEX: &str = r#"
mkdir -p ../index/pip ../index/hermes-agent ../stand-in/hermes_agent-0.19.0.dist-info
cd ../stand-in
echo 'def main(): print("at work")' >hermes.py
cd hermes_agent-0.19.0.dist-info
printf 'Metadata-Version: 2.1\nName: hermes-agent\nVersion: 0.19.0\nProvides-Extra: acp\n' >METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
printf '[console_scripts]\nhermes = hermes:main\n' >entry_points.txt
: >RECORD
cd "$TOP/index"
python3 -m zipfile -c hermes-agent/hermes_agent-0.19.0-py3-none-any.whl ../stand-in/*
python3 -m zipfile -c pip/pip-26.3.1-py3-none-any.whl "$VENV"/lib/python3*/site-packages/pip
for wheel in */*.whl; do
  echo "<a href=\"${wheel#*/}#sha256=$(sha256sum <"$wheel" | cut -d' ' -f1)\">it</a>" >"${wheel%/*}/index.html"
done
chmod -R a+rX ."#;

#[test]
fn hermes_is_installed_in_a_container_where_python_has_no_pip_for_a_virtual_environment() {
    require_docker();
    let hermes = agent_program("hermes");
    let project = Project::new();
    project.sh(&format!("VENV={:?}{MAKE_INDEX}", hermes.parent().unwrap().join("..")));
    let inside = r#"! python3 -m venv /tmp/probe >/dev/null || exit 9
        python3 -um http.server -b 127.0.0.1 -d /index 8099 >/tmp/log 2>&1 &
        until [ -s /tmp/log ]; do sleep 0.1; done
        export PIP_INDEX_URL=http://127.0.0.1:8099 SANDFAN_PREFIX=/tmp/tools PATH=/tmp/tools/bin:$PATH
        "$@" >&2 && hermes"#;
    let container = docker(&format!("docker create --rm --network none {GNU_IMAGE} sleep 300"));
    docker(&format!("docker cp {:?} {container}:/index; docker start {container}", project.top().join("index")));
    let mut exec = Command::new("docker");
    let ran = Ran::from(exec.args(["exec", &container, "sh", "-c", inside, "sh"]).args(installer_argv("hermes")));
    docker(&format!("docker rm -f {container}"));
    assert_eq!(ran.exits(0).stdout(), "at work\n");
}

#[test]
fn a_missing_agent_is_reported_before_prepare_runs() {
    let project = Project::new();
    let plan = |prepare: &str| {
        format!(
            "agents.mine.command = ['my-agent']\n[[task]]\nid = 't'\nagent = 'mine'\nprompt = 'p'\nprepare = '{prepare}'"
        )
    };
    project.plan(&plan("touch $TOP/prepared"), &[]).exits(1).says([
        "no executable program named my-agent",
        "install it",
        "`prepare` was not run",
    ]);
    assert!(!project.top().join("prepared").exists());
    // A `prepare` that names the program may be what installs it.
    project.plan(&plan("cd $SANDFAN_PREFIX/bin; echo true >my-agent; chmod +x my-agent"), &[]).exits(0);
    project.assert_tidy();
}

#[test]
fn grok_cannot_be_held_to_a_list_of_tools() {
    let project = Project::new();
    for tools in ["['raed_file']", "['Bash(git diff:*)']", "[]"] {
        let plan = format!("[[task]]\nid = 't'\nagent = 'grok'\nprompt = 'p'\ntools = {tools}");
        project.plan(&plan, &["--dry-run"]).exits(2).says(["cannot be held to `tools`"]);
    }
}

#[test]
fn claude_code_in_a_container_uses_the_model_service_that_the_user_chose() {
    let project = project_on(BUSYBOX_IMAGE);
    let prints_names = r#"names=$(env | grep -oE "^(ANTHROPIC|AWS|CLOUD_ML|CLAUDE_CODE_USE)[A-Z_]*" | sort | xargs)
        echo "{\"type\":\"result\",\"subtype\":\"success\",\"result\":\"$names\"}""#;
    project.write("claude.sh", prints_names);
    project.sh("commit_all stand-in");
    let run = |keys: &str, variables: &[(&str, &str)]| {
        let install = r##"install = 'printf "#!/bin/sh\nexec sh claude.sh\n" >bin/claude; chmod +x bin/claude'"##;
        let task = "[[task]]\nid = 't'\nagent = 'claude'\nprompt = 'p'\ncache = false";
        project.write("../plan.toml", format!("[agents.claude]\n{install}\n{task}\n{keys}"));
        let mut command = project.cli(&["run", "../plan.toml", "--json"]);
        command.env("ANTHROPIC_API_KEY", "dummy-anthropic").env("AWS_SECRET_ACCESS_KEY", "dummy-account");
        Ran::from(command.env("AWS_REGION", "eu-west-1").envs(variables.iter().copied()))
    };
    let got = |ran: Ran| ran.exits(0).tasks("result")[0].clone();
    let (bedrock, token) = (("CLAUDE_CODE_USE_BEDROCK", "1"), ("AWS_BEARER_TOKEN_BEDROCK", "dummy-bedrock"));

    assert_eq!(got(run("", &[bedrock, token])), json!("AWS_BEARER_TOKEN_BEDROCK AWS_REGION CLAUDE_CODE_USE_BEDROCK"));
    let with_keys = run("pass_env = ['AWS_SECRET_ACCESS_KEY']\nenv.CLAUDE_CODE_USE_BEDROCK = '1'", &[]);
    assert_eq!(got(with_keys), json!("AWS_REGION AWS_SECRET_ACCESS_KEY CLAUDE_CODE_USE_BEDROCK"));
    assert_eq!(got(run("", &[("CLAUDE_CODE_USE_BEDROCK", "0")])), json!("ANTHROPIC_API_KEY"));
    run("", &[bedrock]).exits(2).says(["Amazon Bedrock", "pass_env"]);
    run("", &[("CLAUDE_CODE_USE_VERTEX", "true")]).exits(2).says(["GOOGLE_APPLICATION_CREDENTIALS"]);
    project.write("../home/.claude/settings.json", r#"{"env": {"CLAUDE_CODE_USE_FOUNDRY": "1"}}"#);
    run("", &[]).exits(2).says(["settings.json sets CLAUDE_CODE_USE_FOUNDRY"]);
    project.write(".claude/settings.local.json", r#"{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}"#);
    run("", &[token]).exits(2).says(["settings.local.json sets CLAUDE_CODE_USE_BEDROCK"]);
}
