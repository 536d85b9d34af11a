//! `kill -9` at any point, on the backends that need no emulator.

use sandfan_testkit::{BUSYBOX_IMAGE, Backend, FEW_KILLS, MANY_KILLS, Project, Sshd, check_kills, docker};

use crate::Sandfan;
use crate::docker::project_on;

fn on_this_machine(project: &Project, left: &dyn Fn() -> usize, seed: u64, kills: usize) {
    let file = project.top().join("tally");
    let words = || std::fs::read_to_string(&file).unwrap_or_default().lines().map(Into::into).collect();
    let tally = format!("echo $word >>{file:?}");
    check_kills(&Backend { project, cli: &|args| project.cli(args), tally: (&tally, &words), left }, seed, kills);
}

#[test]
fn worktrees_survive_kills() {
    on_worktrees(FEW_KILLS);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn worktrees_survive_many_kills() {
    on_worktrees(MANY_KILLS);
}

fn on_worktrees(kills: usize) {
    on_this_machine(&Project::new(), &|| 0, 1, kills);
}

#[test]
fn ssh_survives_kills() {
    on_ssh(FEW_KILLS);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn ssh_survives_many_kills() {
    on_ssh(MANY_KILLS);
}

fn on_ssh(kills: usize) {
    let (sshd, project) = (Sshd::start(""), Project::new());
    project
        .write("../home/.config/sandfan/config.toml", format!("defaults.provider = 'lab'\n{}", sshd.table(sshd.port)));
    on_this_machine(&project, &|| sshd.workspaces(), 2, kills);
}

/// A container that notes what is sent to its port, until this is dropped.
struct Listener(String);

impl Drop for Listener {
    fn drop(&mut self) {
        docker(&format!("docker rm -f {}", self.0));
    }
}

#[test]
fn docker_survives_kills() {
    on_docker(FEW_KILLS);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn docker_survives_many_kills() {
    on_docker(MANY_KILLS);
}

fn on_docker(kills: usize) {
    let project = project_on(BUSYBOX_IMAGE);
    let listener = Listener(docker(&format!("docker run -d {BUSYBOX_IMAGE} busybox httpd -f -vv -p 8080")));
    let address = docker(&format!(
        "docker inspect -f '{{{{range .NetworkSettings.Networks}}}}{{{{.IPAddress}}}}{{{{end}}}}' {}",
        listener.0
    ));
    let tally = format!("busybox wget -q -O - http://{address}:8080/$word >/dev/null 2>&1 || :");
    let words = || {
        docker(&format!("docker logs {} 2>&1 | sed -n 's|.*url:/||p'", listener.0)).lines().map(Into::into).collect()
    };
    // Other tests use the engine too. The first two parts of an id name its repository.
    let left = || {
        let owner = project.sh("grep -oh 'ws-[0-9a-f]*-' .git/sandfan/runs/*/journal.jsonl | sort -u");
        docker("docker ps -a --format '{{.Labels}}'; docker volume ls --format '{{.Labels}}'").matches(&owner).count()
    };
    check_kills(
        &Backend { project: &project, cli: &|args| project.cli(args), tally: (&tally, &words), left: &left },
        3,
        kills,
    );
}
