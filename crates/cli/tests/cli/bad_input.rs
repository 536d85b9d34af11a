//! Bad input exits 2 before anything is created, and names the place and the way out.

use sandfan_testkit::{Project, Ran};

use crate::Sandfan;

const TASK: &str = "[[task]]\nid = 'a'\nrun = 'true'\n";

#[test]
fn a_bad_plan_names_its_line_and_a_fix() {
    let project = Project::new();
    let second = |rest: &str| format!("{TASK}[[task]]\n{rest}");
    let cases = [
        (format!("{TASK}timout = '1m'"), "4:1: unknown key `timout`; did you mean `timeout`?"),
        (format!("{TASK}needs = ['b']"), "4:1: unknown key `needs`; did you mean `after`?"),
        (format!("{TASK}timeout = '5 parsecs'"), "4:11: \"5 parsecs\" is not a duration"),
        (format!("{TASK}timeout = 30"), "4:11: \"30\" is not a duration: write a number above zero with a unit"),
        (format!("{TASK}timeout = '-1m'"), "4:11: \"-1m\" is not a duration"),
        (
            format!("{TASK}provider = 'worktre'"),
            "4:12: task `a`: there is no provider `worktre`; did you mean `worktree`?",
        ),
        (format!("{TASK}after = ['a']"), "4:9: task `a`: it waits for itself in a cycle, a -> a"),
        (format!("{TASK}agent = 'claude'"), "4:9: task `a`: `run` needs no agent"),
        (format!("{TASK}prompt = 'x'"), "4:10: task `a`: give it only one of"),
        (format!("{TASK}pass_env = ['NOT_SET']"), "4:12: task `a`: NOT_SET is not set"),
        (format!("{TASK}env = {{ 'a.b' = '' }}"), "4:7: task `a`: \"a.b\" is not a variable name"),
        (format!("{TASK}env = {{ LR = 0.10 }}"), "4:14: expected text; put the number in quotes"),
        (format!("{TASK}gpu = 'A100'"), "4:7: task `a`: on `worktree`, this provider cannot give a GPU"),
        (format!("{TASK}network = 'non'"), "4:11: unknown value `non`; did you mean `none`?"),
        (
            format!(
                "{TASK}after = ['c']\n[[task]]\nid = 'b'\nrun = 'x'\nafter = 'a'\n[[task]]\nid = 'c'\nrun = 'x'\ncollect = 'b'"
            ),
            "a -> c -> b -> a",
        ),
        (second("id = 'a'\nrun = 'x'"), "5:6: task `a`: duplicate id"),
        (second("id = 'A'\nrun = 'x'"), "5:6: task `A`: duplicate id: it differs from `a` only in case"),
        (second("id = 'a/b'\nrun = 'x'"), "5:6: task `a/b`: the id is not safe"),
        (second("id = '..'\nrun = 'x'"), "5:6: task `..`: the id is not safe"),
        (second("run = 'x'"), "4:1: the task has no `id`"),
        (second("id = 'b'"), "4:1: task `b`: it has nothing to do"),
        (second("id = 'b'\nprompt = 'x'"), "4:1: task `b`: a prompt needs an agent"),
        (
            second("id = 'b'\nprompt = 'x'\nagent = 'claud'"),
            "7:9: task `b`: there is no agent `claud`; did you mean `claude`?",
        ),
        (second("id = 'b'\nprompt_file = 'gone.md'\nagent = 'claude'"), "6:15: task `b`: cannot read ../gone.md"),
        (second("id = 'b'\nrun = 'x'\nafter = ['aa', 'a']"), "7:9: task `b`: `after` names `aa`, which is no task"),
        (
            format!("[providers.box]\nlfs = true\nkind = 'worktree'\ndri = 'x'\n{TASK}"),
            "4:1: unknown key `dri`; did you mean `dir`?",
        ),
        (format!("[providers.box]\nlfs = 'yes'\nkind = 'worktree'\n{TASK}"), "2:7: expected a boolean"),
        (
            format!("[providers.worktree]\nmax_paralel = 1\n{TASK}"),
            "2:1: unknown key `max_paralel`; did you mean `max_parallel`?",
        ),
        (format!("[providers.e2b]\n\nlifetime = 'long'\n{TASK}"), "3:12: \"long\" is not a duration"),
        (format!("{TASK}env = {{ DAY = 2024-01-02 }}"), "4:15: put the date or time in quotes"),
        (format!("{TASK}ports = [80,\n 70000]"), "5:2: expected a number up to 65535"),
        (
            format!("[providers.box]\nkind = 'work-tree'\n{TASK}"),
            "2:8: unknown kind of provider `work-tree`; did you mean `worktree`?",
        ),
        (format!("[providers.worktree]\nmax_parallel = 0\n{TASK}"), "2:16: 0 is not a whole number from 1 up"),
        (format!("[agents.mine]\ncommand = []\n{TASK}"), "2:11: an agent's command needs a program"),
        (format!("version = 2\n{TASK}"), "1:11: this sandfan reads version 1, not 2"),
        ("[[tasks]]\nid = 'a'".into(), "1:3: unknown key `tasks`; did you mean `task`?"),
        ("[task]\nid = 'a'".into(), "1:1: expected a list here; a task's header is [[task]]"),
        ("\u{feff}[[task]]\r\nid = a".into(), "plan.toml:2:6: "),
        ("[[task]]\nid = “a”".into(), "curly quotes: retype them"),
        (format!("version = '1'\n{TASK}"), "expected a whole number"),
        (String::new(), "plan.toml: there are no tasks"),
    ];
    for (plan, message) in cases {
        assert_eq!(project.plan(&plan, &[]).says(["../plan.toml:", message]).exits(2).stdout(), "");
    }
    project.sh("test ! -e .git/sandfan && test ! -e .worktrees");
}

#[test]
fn an_error_names_the_file_that_the_value_came_from() {
    let project = Project::new();
    project.write("../home/.config/sandfan/config.toml", "\n\n[defaults]\nagent = 'nobody'\ntimeout = 'soon'");
    project.write("sandfan.toml", "[defaults]\ntimeout = '1m'");
    project
        .plan("[[task]]\nid = 'a'\nprompt = 'x'", &[])
        .exits(2)
        .says(["sandfan/config.toml:4:9: task `a`: there is no agent"]);
    project.write("sandfan.toml", b"# caf\xe9");
    project.plan(TASK, &[]).exits(2).says(["sandfan.toml:1: this is not UTF-8"]);
}

#[test]
fn a_value_of_the_wrong_type_is_not_quoted_since_it_may_be_a_secret() {
    let project = Project::new();
    for line in ["env = 'TOKEN=hunter2'", "retries = 'hunter2'", "[providers.worktree]\ninclude = 'hunter2'"] {
        let said = project.plan(&format!("{TASK}{line}"), &[]).exits(2).says(["expected"]).stderr();
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn text_on_stdin_that_is_past_the_limit_is_refused_and_not_cut() {
    let project = Project::new();
    // Without its carriage returns, the part that is read would fit.
    project.write("../long", ":\r\n".repeat(6 * 1024 * 1024));
    let stdin = std::fs::File::open(project.top().join("long")).unwrap();
    Ran::from(project.cli(&["run", "--agent", "claude", "--dry-run", "-"]).stdin(stdin)).exits(2).says(["16 MiB"]);
}

#[test]
fn bad_flags_say_what_would_work() {
    let project = Project::new();
    project.run(&["run", "fix the bug"]).exits(2).says(["no plan file", "--agent"]);
    project.run(&["run", "--agent", "nobody", "x"]).exits(2).says(["the choices are claude"]);
    project.run(&["run", "--shell", "true", "--provider", "worktee"]).exits(2).says(["did you mean `worktree`"]);
    project.run(&["run", "--shell", "true", "--base", "nowhere"]).exits(2).says(["\"nowhere\" is not a commit"]);
    project.run(&["run", "--shell", " "]).exits(2).says(["is empty"]);
    project.run(&["run", "--shell", "true", "-j", "0"]).exits(2);
    project.run(&["status"]).exits(2).says(["no runs yet"]);
    project.run(&["run", "--shell", "true"]).exits(0);
    project.run(&["logs", "treu"]).exits(2).says(["did you mean `true`"]);
    project.run(&["diff", "../true"]).exits(2).says(["there is no run"]);
}

#[test]
fn run_says_when_it_has_no_repository_no_commit_or_no_git() {
    let project = Project::new();
    let run = ["run", "--shell", "true"];
    Ran::from(project.cli(&run).env("PATH", "/nowhere")).exits(2).says(["git is not on PATH"]);
    project.sh("rm -rf .git");
    project.run(&run).exits(2).says(["not inside a git repository", "git init"]);
    project.sh("git init -q -b master");
    project.run(&run).exits(2).says(["has no commit"]);
    project.sh("test ! -e .git/sandfan; rm README .gitignore; commit_all empty");
    project.run(&run).exits(0);
}

#[test]
fn a_long_chain_is_checked_and_too_many_tasks_are_refused() {
    let project = Project::new();
    let chain = |length| {
        (1..length)
            .map(|n| format!("[[task]]\nid = 't{n}'\nrun = 'x'\nafter = 't{}'\n", (n + 1) % length))
            .collect::<String>()
            + "[[task]]\nid = 't0'\nrun = 'x'"
    };
    project.plan(&chain(10_000), &["--dry-run"]).exits(0);
    project.plan(&chain(10_001), &[]).exits(2).says(["from 1 to 10000"]);
}

#[test]
fn what_is_past_a_limit_is_refused_before_it_takes_memory() {
    let project = Project::new();
    let values = |count: usize| Vec::from_iter((0..count).map(|value| format!("'{value}'"))).join(", ");
    let prompted = |more: &str| format!("[[task]]\nid = 'a'\nagent = 'claude'\nprompt_file = 'prompt'\n{more}");
    project.write("../prompt", vec![b'p'; 16 * 1024 * 1024 + 1]);
    project.plan(&prompted(""), &[]).exits(2).says(["plan.toml:", "the prompt is past the limit of 16 MiB"]);
    project.write("../prompt", vec![b'p'; 1024 * 1024]);
    project.plan(&prompted(&format!("matrix.N = [{}]", values(9000))), &[]).exits(2).says(["plan.toml:1:", "256 MiB"]);
    let sweep = |id| format!("[[task]]\nid = '{id}'\nrun = 'true'\nmatrix.N = [{}]\n", values(5000));
    project.plan(&format!("{}{}collect = 'a'", sweep("a"), sweep("b")), &[]).exits(2).says(["plan.toml:5:", "256 MiB"]);
    assert_eq!(project.sh("ls .git | grep -c sandfan || :"), "0");
}
