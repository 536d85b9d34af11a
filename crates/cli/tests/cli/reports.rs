//! Reports, summaries, and what later tasks are given.

use sandfan_testkit::Project;
use serde_json::{Value, json};

use crate::Sandfan;

/// An agent that keeps its prompt, and runs the first line of it.
pub(crate) const SCRIPTED: &str = "[agents.mine]\ncommand = ['sh', '-c', 'cp \"$0\" \"$TOP/$SANDFAN_TASK.prompt\"; eval \"$(head -n 1 \"$0\")\"', '{prompt_file}']\n";

fn reports(project: &Project, field: &str) -> Vec<Value> {
    project.run(&["reports", "--json"]).json()["reports"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| one[field].clone())
        .collect()
}

pub(crate) fn check_bad_data(project: &Project) {
    let good =
        [r#"{"S": [1, -0.5e+3, true, null, {}], "é\"\\": "V \u00e9 [\n"}"#, "0", "\"\"", " [\n\t[ ]\r\n] ", "null"];
    let bad = [
        "", "{", "S", "[1,]", "01", "1 2", "{1:2}", "{'a':1}", "\"a\nb\"", r#""\x""#, r#"["a]"#, "tru e", "[1\u{1}]",
        "1\u{2}", "NaN",
    ];
    let call = |(index, data): (usize, &&str)| {
        format!(
            "sandfan-report report --title {index} --body '' --data '{}' 2>>refusals\n",
            data.replace('\'', r"'\''")
        )
    };
    project.run(&["run", "--shell", &(bad.iter().chain(&good).enumerate().map(call).collect::<String>())]).exits(0);
    assert_eq!(reports(project, "data"), good.map(|text| serde_json::from_str::<Value>(text).unwrap()));
    let branch = &project.run(&["status", "--json"]).tasks("branch")[0];
    let refusals = project.sh(&format!("git show {branch}:refusals"));
    assert_eq!(refusals.matches("--data is not valid JSON").count(), bad.len());
}

#[test]
fn bad_data_is_refused_to_the_agent() {
    check_bad_data(&Project::new());
}

#[test]
fn bad_usage_is_refused_and_odd_text_arrives_as_it_is() {
    let project = Project::new();
    let script = r#"for words in '' report 'report --title' 'report --title a --bdoy b' 'report --title a b' 'done --findings a'; do
            sandfan-report $words; [ $? = 2 ] || exit
        done
        sandfan-report report --body=--a=b --title "$(printf '%s\n%s' '$(x) "é"' '\n%s')"
        sandfan-report report --title --body --data "$(yes [ | head -n 126)$(yes ] | head -n 126)""#;
    project.run(&["run", "--shell", script]).exits(0);
    assert_eq!(reports(&project, "title"), ["$(x) \"é\"\n\\n%s", "--body"]);
    assert_eq!(reports(&project, "body"), ["--a=b", ""]);
}

#[test]
fn reports_made_at_once_all_arrive_though_their_reader_is_killed_and_stay_out_of_the_diff() {
    let project = Project::new();
    let script = r#"for n in $(seq 20); do sandfan-report report --title $n --body "$(seq 3000)" & done; wait
        until bell=$(ls "$SANDFAN_PREFIX"/reports/bell.*) && kill -9 "${bell##*.}"; do sleep 0.1; done
        sandfan-report report --title last --body ''"#;
    assert_eq!(project.run(&["run", "--json", "--shell", script]).exits(0).tasks("reports"), json!([21]));
    assert!(reports(&project, "body")[..20].iter().all(|body| body.as_str().unwrap().lines().count() == 3000));
    assert_eq!(project.branches(), [""; 0]);
    project.assert_tidy();
}

#[test]
fn later_tasks_are_given_the_summaries_and_the_summary_stays_short() {
    let project = Project::new();
    let plan = r#"defaults.agent = 'mine'
        [[task]]
        id = 'done'
        prompt = 'sandfan-report report --title Hole --body Deep; sandfan-report done --findings one "and two" --summary Looked; echo Bye'
        [[task]]
        id = 'wordy'
        prompt = 'seq 3000; exit 1'
        [[task]]
        id = 'last'
        prompt = 'cd "$SANDFAN_INPUTS"; cat done/summary; grep Deep done/reports'
        collect = ['done', 'wordy']
        [[task]]
        id = 'next'
        prompt = 'true'
        after = 'done'
    "#;
    let ran = project.plan(&format!("{plan}{SCRIPTED}"), &[]).exits(1).says(["[done] report: Hole"]);
    assert_eq!(
        (&ran.tasks("summary")[0], &ran.tasks("result")[0]),
        (&json!("Looked"), &json!("reported\nreported\nBye"))
    );
    assert_eq!(ran.tasks("summary")[2], "Looked\n- one\n- and two\n    \"body\": \"Deep\",");
    for (task, said) in
        [("last", "## wordy (failed)\n1\n2"), ("next", "## done (succeeded)\nLooked\n- one"), ("done", "did not check")]
    {
        assert!(project.sh(&format!("cat ../{task}.prompt")).contains(said), "{task} was not told {said:?}");
    }
    let summary = project.run(&["summary"]).exits(0).stdout();
    assert!(summary.len() < 4000 && summary.contains("1 failed, 3 succeeded; cost unknown"), "{summary}");
    assert!(summary.contains("  - and two\n  reports (1): Hole"), "{summary}");
    assert!(project.run(&["reports", "done"]).stdout().starts_with("[done] Hole\n  Deep\n"));
    assert_eq!(project.run(&["reports", "next", "--json"]).json()["reports"], json!([]));
}

pub(crate) fn check_against(project: &Project) {
    project.sh("git branch trunk; for n in 1 2 3; do echo $n >>feature; commit_all $n; done
        git checkout -q trunk; echo moved >on; commit_all on; git checkout -q main");
    let look = r#"grep '^[+-]' "$SANDFAN_PATCH"; git show "$SANDFAN_AGAINST:on"; git fsck --no-dangling; echo done >x; echo "$0""#;
    let plan = format!(
        "[[task]]\nid = 'review'\nagent = 'a'\nprompt = 'p'\n[agents.a]\ncommand = ['sh', '-ec', {look:?}, '{{prompt}}']"
    );
    let ran = project.plan(&plan, &["--against", "trunk"]).exits(0);
    let said = ran.tasks("result")[0].as_str().unwrap().to_owned();
    assert!(
        said.starts_with("--- /dev/null\n+++ b/feature\n+1\n+2\n+3\nmoved\n") && said.contains("/review.patch"),
        "{said}"
    );
    assert_eq!(project.changed("agent/a/review"), ["x"]);
    project.plan(&plan, &["--against", "main"]).exits(2).says(["adds nothing", "--dirty"]);
    project.plan(&plan, &["--against", "nowhere"]).exits(2).says(["nowhere"]);
}

#[test]
fn a_reviewer_gets_the_commit_and_the_patch_since_the_fork() {
    check_against(&Project::new());
}
