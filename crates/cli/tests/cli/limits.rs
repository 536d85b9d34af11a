//! Budgets, timeouts and rate limits.

use sandfan_testkit::{Project, Ran, wait_until};
use serde_json::json;

use crate::Sandfan;
use crate::agents::{stand_in, with_own_programs};
use crate::real_agents::{Lab, tasks};

/// One reply of the scripted model costs $0.0006 at this model's prices.
const CLAUDE: &str = "agent = 'claude'\nmodel = 'claude-sonnet-4-6'\n";
const REPLY: f64 = 0.0006;

fn assert_stopped(lab: &Lab, ran: &Ran, reasons: &[&str]) {
    for (task, reason) in ran.json()["tasks"].as_array().unwrap().iter().zip(reasons) {
        assert!(task["error"].as_str().unwrap().contains(reason), "{task}");
        assert_eq!(lab.project.changed(task["branch"].as_str().unwrap()), ["loop.txt"], "{task}");
    }
    lab.project.assert_tidy();
}

#[test]
fn a_looping_agent_is_stopped_at_max_turns_with_its_work_saved() {
    let lab = Lab::new();
    let ran = lab.plan(&tasks(&["claude", "codex", "hermes"], "loop forever"), &["--max-turns", "3"]).exits(1);
    assert_stopped(&lab, &ran, &["turns", "max_turns", "max_turns"]);
}

#[test]
fn a_looping_agent_is_stopped_by_cost_time_and_silence_with_its_work_saved() {
    let lab = Lab::new();
    let plan = format!(
        "[defaults]\n{CLAUDE}prompt = 'loop forever'\n[[task]]\nid = 'cost'\nmax_cost = 0.002\n[[task]]\nid = 'time'\ntimeout = '30s'
        [[task]]\nid = 'silence'\nprompt = 'perform <<echo >loop.txt; sleep 100>>'\nidle_timeout = '25s'"
    );
    let ran = lab.plan(&plan, &[]).exits(1);
    assert_stopped(&lab, &ran, &["its `max_cost` of $0.002", "timed out after 30s", "`idle_timeout`"]);
    assert_eq!(ran.tasks("status"), json!(["failed", "timed_out", "timed_out"]));
    assert!((0.002..0.002 + REPLY).contains(&ran.tasks("cost")[0].as_f64().unwrap()));
    assert!(ran.tasks("cost")[1].as_f64() > Some(REPLY), "an agent that is stopped still says what it cost");
    lab.run(&["send", "cost", "go on"]).exits(1).says(["`max_cost`"]);
}

#[test]
fn a_runs_budget_holds_across_tasks_and_what_one_leaves_goes_to_the_others() {
    let lab = Lab::new();
    let plan = format!(
        "max_cost = 0.012\n[defaults]\n{CLAUDE}prompt = 'loop forever'\n[[task]]\nid = 'a'\n[[task]]\nid = 'b'
        [[task]]\nid = 'cheap'\nprompt = 'hello'\n[[task]]\nid = 'late'\ncollect = ['a', 'b', 'cheap']"
    );
    let ran = lab.plan(&plan, &[]).exits(1);
    assert_stopped(&lab, &ran, &["the run reached its `max_cost`"; 2]);
    assert_eq!(ran.tasks("status"), json!(["failed", "failed", "succeeded", "skipped"]));
    let total = lab.run(&["summary", "--json"]).json()["cost"].as_f64().unwrap();
    assert!((0.0119..=0.0121 + 2.0 * REPLY).contains(&total), "{total}");
}

#[test]
fn a_rate_limited_agent_says_until_when_and_the_wait_counts_against_no_timeout() {
    let lab = Lab::new();
    // The server asks for 20 seconds, and it takes two starts of the agent besides.
    let plan = format!(
        "[[task]]\nid = 't'\n{CLAUDE}prompt = 'be limited, and create one.txt'\ntimeout = '20s'\nidle_timeout = '19s'"
    );
    lab.plan(&plan, &["--detach"]).exits(0);
    wait_until("it waits", || lab.run(&["status"]).stdout().contains("rate limited until "));
    let ran = lab.run(&["wait", "--json"]).exits(0);
    assert_eq!((ran.tasks("result"), ran.tasks("waiting_until")), (json!(["Created one.txt."]), json!([null])));
    assert!(lab.run(&["summary", "--json"]).tasks("seconds")[0].as_f64() > Some(20.0));
}

#[test]
fn a_limit_that_would_not_hold_is_refused() {
    let project = Project::new();
    let cases = [
        ("codex", "max_cost = 1", "cannot be held to `max_cost`"),
        ("codex", "tools = ['Read']", "cannot be held to `tools`"),
        ("openclaw", "max_turns = 3", "cannot be held to `max_turns`"),
        ("openclaw", "idle_timeout = '1m'", "prints nothing"),
        ("claude", "max_cost = -1", "dollars above zero"),
        ("claude", "max_cost = nan", "dollars above zero"),
        ("claude", "max_turns = 0", "from 1 up"),
        ("claude", "tools = 'Read, Grep'", "not one tool"),
    ];
    for (agent, key, reason) in cases {
        project.plan(&(tasks(&[agent], "p") + key), &[]).exits(2).says(["plan.toml:5", reason]);
    }
    project.plan(&tasks(&["hermes"], "p"), &["--max-cost", "5"]).exits(2).says(["the run's `max_cost`"]);
    project.plan("[[task]]\nid = 't'\nrun = 'true'\nmodel = 'm'", &[]).exits(2).says(["are for agents"]);
    project.plan("defaults.model = 'm'\n[[task]]\nid = 't'\nrun = 'true'", &["--max-turns", "1"]).exits(0);
}

#[test]
fn an_unknown_cost_uses_up_its_tasks_budget_and_not_the_runs() {
    let project = Project::new();
    stand_in(
        &project,
        "claude",
        r#"echo "$*" >>$TOP/calls; echo '{"type":"system","subtype":"init","session_id":"s"}'"#,
    );
    let plan = "max_cost = 10\n[defaults]\nagent = 'claude'\nprompt = 'p'\n[[task]]\nid = 'a'\nmax_cost = 4\n[[task]]\nid = 'b'";
    project.write("../plan.toml", plan);
    let run = |args: &[&str]| Ran::from(&mut with_own_programs(&project, args)).exits(1);
    run(&["run", "../plan.toml", "-j", "1"]);
    run(&["send", "a", "again"]).says(["it reached its `max_cost` of $4"]);
    run(&["send", "b", "again"]).says(["the run reached its `max_cost` of $10"]);
    assert_eq!(project.sh("grep -o 'budget-usd=[0-9.]*' ../calls"), "budget-usd=4\nbudget-usd=6");
}
