//! Agents that `.claude/agents/` defines.

use sandfan_testkit::{Project, Ran};
use serde_json::json;

use crate::agents::{stand_in, with_own_programs};
use crate::real_agents::{Lab, tasks};

fn definition(name: &str, fields: &str) -> String {
    format!("---\nname: {name}\ndescription: For tests\n{fields}\n---\nBe strict, {name}.\n")
}

#[test]
fn the_real_claude_code_is_held_to_a_definition() {
    let lab = Lab::new();
    let define = |path: &str, name, fields| lab.project.write(path, definition(name, fields));
    define("../home/.claude/agents/reader.md", "reader", "model: from-the-user");
    define(".claude/agents/team/any-name.md", "reader", "tools: Read, Grep\nmodel: claude-sonnet-4-6");
    define("../home/.claude/agents/looper.md", "looper", "maxTurns: 2");
    define(".claude/agents/narrow.md", "narrow", "tools: Read, Bash(git log:*)\npermissionMode: acceptEdits");
    let narrow = |id, line| format!("[[task]]\nid = '{id}'\nagent = 'narrow'\nprompt = 'perform <<{line}>>'\n");
    let plan = tasks(&["reader", "looper"], "loop forever")
        + &narrow("writes", "touch x")
        + &narrow("reports", "sandfan-report done --summary Fine");
    let ran = lab.plan(&plan, &[]).exits(1).says(["denied the use of Bash"]);
    let read_only = "Nothing to do with Grep, Read as claude-sonnet-4-6.";
    assert_eq!(ran.tasks("summary"), json!([read_only, null, "Performed.", "Fine"]));
    assert_eq!(lab.project.branches(), ["agent/looper/looper"]);
    assert_eq!(lab.project.sh("git show agent/looper/looper:loop.txt"), "0\n1");
}

#[test]
fn the_real_claude_code_runs_the_hooks_of_a_definition() {
    let lab = Lab::new();
    let hooks = "hooks:\n  PreToolUse:\n    - matcher: Bash\n      hooks:\n        - type: command\n          \
                 command: touch asked; exit 2\n          timeout: 60";
    lab.project.write(".claude/agents/guarded.md", definition("guarded", hooks));
    lab.plan(&tasks(&["guarded"], "perform <<touch forbidden>>"), &[]).exits(0);
    assert_eq!(lab.project.changed("agent/guarded/guarded"), ["asked"]);
}

#[test]
fn the_real_claude_code_gets_no_more_tools_than_it_would_give_the_file_itself() {
    let lab = Lab::new();
    let files = [
        ("foreign", "tools: ['Read', 'editor/openFile', 'tracker/*', 'library:lookup', default]"),
        ("denied", "tools: Grep, Bash\ndisallowedTools: Bash(git push *)"),
        ("blank", "tools:"),
    ];
    for (name, fields) in files {
        lab.project.write(&format!(".claude/agents/{name}.md"), definition(name, fields));
    }
    let ran =
        lab.plan(&tasks(&files.map(|(name, _)| name), "loop forever"), &["--model", "claude-sonnet-4-6"]).exits(0);
    let offered = ["Read", "Grep", ""].map(|tools| format!("Nothing to do with {tools} as claude-sonnet-4-6."));
    assert_eq!(ran.says(["editor/openFile in tools"]).tasks("summary"), json!(offered));
}

#[test]
fn a_definition_gives_its_prompt_and_is_refused_only_where_it_is_used() {
    let project = Project::new();
    project.write(".claude/agents/lens.md", definition("lens", "tools: Read\nskills: [one]"));
    project.write(".claude/agents/hooked.md", definition("hooked", "hooks:\n  PreToolUse: ./check"));
    project.write(".claude/agents/README.md", "These are our agents.");
    let script = r#"for word; do case $word in --system-prompt-file=*) cp "${word#*=}" system ;; esac; done
        head -n 1 >asked; echo '{"type":"result","subtype":"success"}'"#;
    stand_in(&project, "claude", script);
    let run = |args: &[&str]| Ran::from(&mut with_own_programs(&project, &[&["run", "t", "--agent"], args].concat()));
    run(&["lens"]).exits(0).says(["not applied: skills"]);
    assert_eq!(project.sh("git show agent/lens/t:system"), "Be strict, lens.");
    assert!(project.sh("git show agent/lens/t:asked").contains("Your final message is your report"));
    run(&["hooked"]).exits(2).says(["hooked.md: line 4", "`hooks`"]);
    run(&["lens", "--tools", "Bash"]).exits(2).says(["does not allow `Bash`"]);
    run(&["lense"]).exits(2).says(["did you mean `lens`?"]);
}

#[test]
fn a_name_may_be_any_text_and_the_nearest_folders_definition_wins() {
    let project = Project::new();
    project.write(".claude/agents/one.md", definition("Log Reader", "tools: Read, library:lookup"));
    project.write(".claude/agents/two.md", definition("../審査", ""));
    project.write("web/.claude/agents/one.md", definition("Log Reader", "tools: Read, Bash"));
    project.write("sandfan.toml", "[agents.'Log Reader']\nbriefing = false");
    project.sh("commit_all agents");
    stand_in(&project, "claude", r#"head -n 1 >asked; echo '{"type":"result","subtype":"success"}'"#);
    let run = |folder: &str, args: &[&str]| {
        let mut command = with_own_programs(&project, &[&["run", "t", "--agent"], args].concat());
        Ran::from(command.current_dir(project.root().join(folder)))
    };
    run("", &["Log Reader"]).exits(0);
    run("", &["../審査"]).exits(0);
    assert_eq!(project.branches(), ["agent/Log-Reader/t", "agent/agent/t"]);
    assert!(!project.sh("git show agent/Log-Reader/t:asked").contains("report"));
    run("", &["Log Reader", "--tools", "Bash"]).exits(2).says(["does not allow `Bash`"]);
    run("web", &["Log Reader", "--tools", "Bash", "--dry-run"]).exits(0);
}
