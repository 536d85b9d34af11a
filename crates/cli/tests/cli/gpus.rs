//! GPUs on our own machines, sweeps, and what comes with them.

use sandfan_testkit::{BUSYBOX_IMAGE, GNU_IMAGE, Project, Ran, Sshd, check_ssh_login, require_docker};
use serde_json::json;

use crate::{Sandfan, finish};

/// Each task claims its GPU with a folder, which fails if another task has it.
fn six_tasks(project: &Project, provider: &str) -> String {
    let claims = project.top().display();
    format!(
        "[[task]]\nid = 't'\nprovider = '{provider}'\ngpu = 1\nmatrix.N = [1, 2, 3, 4, 5, 6]\n\
         run = 'claim={claims}/gpu$CUDA_VISIBLE_DEVICES; mkdir $claim && echo $CUDA_VISIBLE_DEVICES && sleep 1 && rmdir $claim'\n\
         [[task]]\nid = 'none'\nprovider = '{provider}'\nrun = '[ \"${{CUDA_VISIBLE_DEVICES-unset}}\" = \"\" ]'\n"
    )
}

fn gpus_used(project: &Project) -> Vec<String> {
    let seen = (1..=6).map(|number| project.run(&["logs", &format!("t-{number}"), "--raw"]).stdout());
    std::collections::BTreeSet::from_iter(seen).into_iter().collect()
}

#[test]
fn six_tasks_on_two_gpus_never_share_one_nor_do_two_runs() {
    let project = Project::new();
    project.write("../plan.toml", format!("providers.worktree.gpus = [1, 3]\n{}", six_tasks(&project, "worktree")));
    project.run(&["run", "../plan.toml", "-j", "7"]).exits(0).says(["waiting for a GPU"]);
    assert_eq!(gpus_used(&project), ["1\n", "3\n"]);
    for runner in [(); 2].map(|()| project.spawn(&["run", "../plan.toml", "-j", "7"])) {
        finish(runner).exits(0);
    }
    project.assert_tidy();
}

#[test]
fn an_ssh_host_lends_its_gpus_too() {
    let (project, sshd) = (Project::new(), Sshd::start(""));
    std::fs::create_dir_all(project.home().join(".config/sandfan")).unwrap();
    std::fs::write(project.home().join(".config/sandfan/config.toml"), sshd.table(sshd.port) + "\ngpus = [0, 1]")
        .unwrap();
    project.plan(&six_tasks(&project, "lab"), &["-j", "7"]).exits(0);
    assert_eq!(gpus_used(&project), ["0\n", "1\n"]);
}

#[test]
fn a_gpu_that_could_never_be_had_is_refused() {
    let project = Project::new();
    let task = "[[task]]\nid = 't'\nrun = 'true'\ngpu = 3";
    project.plan(&format!("providers.worktree.gpus = [0, 1]\n{task}"), &[]).exits(2).says(["3 GPUs", "has 2"]);
    project.plan(task, &[]).exits(2).says(["cannot give a GPU"]);
}

#[test]
fn a_matrix_fills_prompts_and_its_id_stands_for_all_its_tasks() {
    let project = Project::new();
    let plan = r#"
        agents.echo.command = ["sh", "-c", 'mkdir out; echo "$0" | head -n 1 >out/said.txt; echo $LR >lr-$LR', "{prompt}"]
        [[task]]
        id = "sweep"
        agent = "echo"
        prompt = "Try {LR} on {other}"
        matrix = { LR = ["0.1", "0.01"] }
        artifacts = ["out/**"]
        [[task]]
        id = "compare"
        collect = ["sweep"]
        run = 'cat "$SANDFAN_INPUTS"/sweep-*/artifacts/out/said.txt'
    "#;
    let ran = project.plan(plan, &[]).exits(0);
    assert_eq!(ran.tasks("id"), json!(["sweep-0.1", "sweep-0.01", "compare"]));
    assert_eq!(project.run(&["logs", "compare", "--raw"]).stdout(), "Try 0.01 on {other}\nTry 0.1 on {other}\n");
    assert_eq!(project.changed("agent/echo/sweep-0.1"), ["lr-0.1"]);
}

#[test]
fn a_bad_matrix_or_glob_is_refused() {
    let project = Project::new();
    let refused = |keys: &str, word| {
        project.plan(&format!("[[task]]\nid = 't'\nrun = 'true'\n{keys}"), &[]).exits(2).says(["plan.toml:4", word])
    };
    refused("matrix.A = []", "no values");
    refused("matrix.'A B' = [1]", "A B");
    refused(
        &format!("matrix = {{ {} }}", Vec::from_iter((0..70).map(|name| format!("V{name} = [1, 2]"))).join(", ")),
        "matrix",
    );
    refused("artifacts = ['../secret']", "../secret");
    refused("artifacts = ['*.{pt,json}']", "braces");
    refused("agent_on = 'host'", "agent_on");
}

#[test]
fn openssh_logs_in_to_a_container() {
    require_docker();
    let project = Project::new();
    let with_workspace = |image: &str, check: &dyn Fn(Ran)| {
        project.write("sandfan.toml", format!("providers.docker.image = '{image}'"));
        project.run(&["ws", "create", "--provider", "docker", "--name", "try"]).exits(0);
        let access = project.run(&["ws", "ssh-config", "try", "--json"]);
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(access)));
        project.run(&["ws", "destroy", "--discard", "try"]).exits(0);
        checked.unwrap();
    };
    with_workspace(GNU_IMAGE, &|ran| check_ssh_login(&project, &ran.exits(0).json(), "dev", &[]));
    with_workspace(BUSYBOX_IMAGE, &|ran| drop(ran.exits(2).says(["no `sshd`", "openssh-server"])));
    assert_eq!(project.sh("find .git -name host_key -o -name id"), "");
}
