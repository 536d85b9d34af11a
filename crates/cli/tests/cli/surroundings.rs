//! A task runs where the user meant, on its own code and its own ports.

use std::collections::BTreeSet;

use sandfan_testkit::Project;
use serde_json::json;

use crate::{Sandfan, on_worktrees_and_docker, script, task};

#[test]
fn a_typed_task_runs_in_the_folder_where_it_was_typed_and_the_roots_lines_at_the_root_also_on_docker() {
    for project in on_worktrees_and_docker() {
        project.sh(r#"mkdir -p 'pkg/a b'; touch 'pkg/a b/here'
            { echo '[defaults]'; echo "verify = 'test -e README'"; sed 1d sandfan.toml 2>/dev/null || :; } >new
            mv new sandfan.toml; commit_all folder"#);
        script(&project, "cd pkg/*; echo 'touch made' | sandfan run --shell -");
        assert_eq!(project.changed("agent/shell/touch-made"), ["pkg/a b/made"]);
        project.plan(&(task("t", "test -e here") + "dir = 'pkg/a b'\nverify = 'test -e here'"), &[]).exits(0);
        project.plan(&(task("t", "true") + "dir = '../out'"), &[]).exits(2).says(["not a folder inside"]);
        let missing = project.plan(&(task("t", "true") + "dir = 'nowhere'"), &[]);
        assert!(!missing.0.status.success() && (missing.stdout() + &missing.stderr()).contains("nowhere"));
    }
}

#[test]
fn no_inherited_variable_leads_into_the_users_checkout() {
    let project = Project::new();
    project.sh(r"mkdir bin; printf '#!/bin/sh\necho users\n' >bin/tool; chmod +x bin/tool; commit_all tool; ln -s repo ../link");
    let work = r#"printf '#!/bin/sh\necho own\n' >bin/tool; tool >seen; cat "${LIBRARIES#*:}/tool" "$SETTINGS" | grep -c own >>seen"#;
    project.write("../plan.toml", task("t", work));
    script(
        &project,
        "PATH=$PWD/bin:$PATH LIBRARIES=/usr/lib:$PWD/bin SETTINGS=$TOP/link/bin/tool sandfan run ../plan.toml",
    );
    assert_eq!(project.sh("git show agent/shell/t:seen"), "own\n2");
}

#[test]
fn tasks_get_ports_of_their_own_and_take_turns_at_those_that_they_declare() {
    let project = Project::new();
    let together =
        "touch $TOP/at$N; until [ $(ls $TOP/at? | wc -l) = 3 ]; do sleep 0.1; done; echo $PORT $SANDFAN_PORTS";
    let ran = project.plan(&(task("t", together) + "matrix.N = ['1', '2', '3']"), &[]).exits(0);
    let mut firsts = BTreeSet::new();
    for said in ran
        .tasks("id")
        .as_array()
        .unwrap()
        .iter()
        .map(|id| project.run(&["logs", id.as_str().unwrap(), "--raw"]).stdout())
    {
        let first: u16 = said.split(' ').next().unwrap().parse().unwrap();
        assert_eq!(said, format!("{first} {first}-{}\n", first + 9));
        firsts.insert(first / 10);
    }
    assert_eq!(firsts.len(), 3);

    let alone =
        task("t", "mkdir $TOP/held && sleep 0.5 && rmdir $TOP/held") + "ports = [3000]\nmatrix.N = ['1', '2', '3']";
    project.plan(&alone, &[]).exits(0);
    project.assert_tidy();
}

#[test]
fn matrix_values_fill_names_and_lines_and_never_become_code() {
    let project = Project::new();
    let sweep =
        task("t", "echo {SIZE} $LABEL ${SIZE} >out-{SIZE}") + "env.LABEL = 'size-{SIZE}'\nartifacts = 'out-{SIZE}'\n";
    let ran = project.plan(&(sweep.clone() + "matrix.SIZE = ['7b']"), &[]).exits(0);
    assert_eq!(std::fs::read_to_string(ran.tasks("artifacts")[0][0].as_str().unwrap()).unwrap(), "7b size-7b 7b\n");
    project.plan(&(sweep + "matrix.SIZE = ['a; b']"), &[]).exits(2).says([r#"write "$SIZE" in place of {SIZE}"#]);

    let places = task("t", "true") + "provider = '{ON}'\nmatrix.ON = ['worktree', 'reference']";
    assert_eq!(project.plan(&places, &["--dry-run"]).exits(0).tasks("provider"), json!(["worktree", "reference"]));
}
