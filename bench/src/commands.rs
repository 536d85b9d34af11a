//! Commands in one workspace, through the library. The library's side runs in a process of its own.

use std::time::Instant;

use futures::TryStreamExt;
use sandfan::{Chunk, Command, Config, JobEvent, Offsets, Provider, Source, Spec, Workspace};
use sandfan_testkit::{GNU_IMAGE, Project, Ran, Sshd};

use crate::measure::{CONFIG, Target, compare, in_turns, peak_memory, state, time, use_docker};

/// The variable that makes this program the library's side. It holds `PROVIDER WORK`.
pub(crate) const CLIENT: &str = "SANDFAN_BENCH_CLIENT";
const GIB: usize = 1 << 30;
const COMMANDS: usize = 200;

/// Prints the seconds that the work took, without the create, and the peak memory.
#[tokio::main]
pub(crate) async fn client(job: &str) {
    let (provider, work) = job.split_once(' ').unwrap();
    let tables = std::fs::read_to_string(CONFIG).unwrap();
    let config = Config::builder(".").trusted_text("bench", &tables).unwrap().build().unwrap();
    let workspace = config.provider(provider).unwrap().create(&Spec::new(Source::head("."))).await.unwrap();
    let (flood, start) = (Command::new("head").args(["-c", &GIB.to_string(), "/dev/zero"]), Instant::now());
    let count = async |sum, chunk| Ok(sum + if let Chunk::Stdout(bytes) = chunk { bytes.len() } else { 0 });
    match work {
        "small" => {
            for _ in 0..COMMANDS {
                assert_eq!(workspace.exec(&Command::new("echo").arg("hello")).await.unwrap().stdout_text(), "hello\n");
            }
        }
        "stream" => assert_eq!(workspace.stream(&flood).await.unwrap().try_fold(0, count).await.unwrap(), GIB),
        _ => {
            let job = workspace.jobs().start(&"flood".parse().unwrap(), &flood).await.unwrap();
            let chunk = async |event| Ok(if let JobEvent::Output(chunk) = event { Some(chunk) } else { None });
            assert_eq!(job.follow(Offsets::default()).try_filter_map(chunk).try_fold(0, count).await.unwrap(), GIB);
        }
    }
    println!("{} {}", start.elapsed().as_secs_f64(), peak_memory("self").unwrap());
    workspace.destroy().await.unwrap();
}

/// A container and an SSH connection for the baselines, until this is dropped.
struct Hosts {
    project: Project,
    _sshd: Sshd,
    docker: String,
    container: String,
    ssh: String,
}

impl Hosts {
    fn new() -> Self {
        let (project, sshd) = (Project::new(), Sshd::start(""));
        let docker = use_docker(&project);
        let tables = project.sh(&format!("cat {CONFIG}"));
        project.write(CONFIG, format!("{tables}\n{}", sshd.table(sshd.port)));
        std::fs::remove_file(sshd.file("home/.bashrc")).unwrap();
        let (key, known, port) = (sshd.file("key"), sshd.file("known_hosts"), sshd.port);
        let ssh = format!("ssh -F /dev/null -i {key:?} -o UserKnownHostsFile={known:?} -p {port} -S $TOP/socket");
        project.sh(&format!("{ssh} -MNf 127.0.0.1 >/dev/null 2>&1"));
        let container = project.sh(&format!("{docker} run -d --init {GNU_IMAGE} sleep 3600"));
        Self { project, _sshd: sshd, docker, container, ssh }
    }

    /// Each provider, what it is held against, and that as the start of a command line.
    fn baselines(&self) -> [(&str, &str, String); 3] {
        [
            ("worktree", "a pipe", String::new()),
            ("docker", "`docker exec`", format!("{} exec {}", self.docker, self.container)),
            ("lab", "`ssh`", format!("{} 127.0.0.1", self.ssh)),
        ]
    }

    fn ours(&self, provider: &str, work: &str) -> [f64; 2] {
        let mut client = self.project.command(std::env::current_exe().unwrap());
        let said = Ran::from(client.env(CLIENT, format!("{provider} {work}"))).exits(0).stdout();
        Vec::from_iter(said.split_whitespace().map(|figure| figure.parse().unwrap())).try_into().unwrap()
    }

    fn theirs(&self, script: &str) -> f64 {
        time(self.project.command("sh").args(["-ec", script]))
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.theirs(&format!("{} rm -f {}; {} -O exit 127.0.0.1", self.docker, self.container, self.ssh));
    }
}

fn title(provider: &str) -> &str {
    match provider {
        "worktree" => "a worktree",
        "docker" => "Docker",
        _ => "SSH",
    }
}

pub(crate) fn small(rounds: u8) {
    let hosts = Hosts::new();
    for ((provider, name, start), least) in hosts.baselines().into_iter().skip(1).zip([2.0, 1.0]) {
        let script = format!("for _ in $(seq {COMMANDS}); do {start} echo hello; done");
        let [own, other] = in_turns(rounds, || [hosts.ours(provider, "small")[0], hosts.theirs(&script)]);
        compare(&format!("200 commands on {}", title(provider)), "s", &own, (name, &other), Target::AtLeast(least));
    }
}

pub(crate) fn stream(rounds: u8) {
    let hosts = Hosts::new();
    for (provider, name, start) in hosts.baselines() {
        let script = format!("test $({start} head -c {GIB} /dev/zero | wc -c) = {GIB}");
        let [own, memory, other, job] = in_turns(rounds, || {
            let [own, memory] = hosts.ours(provider, "stream");
            [own, memory, hosts.theirs(&script), 1024.0 / hosts.ours(provider, "job")[0]]
        });
        let work = format!("1 GiB through `stream` on {}", title(provider));
        compare(&work, "s", &own, (name, &other), Target::AtLeast(0.8));
        state("its memory", "MiB", &memory, Target::AtMost(64.0));
        state("the same as a job", "MiB/s", &job, Target::None);
    }
}
