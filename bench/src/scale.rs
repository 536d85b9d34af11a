//! Many tasks at once, and how time grows with the work.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use sandfan_emulators::{Options, Vendor};
use sandfan_testkit::{Project, cloud_table, emulate};

use crate::measure::{
    CONFIG, Samples, Target, compare, in_turns, sandfan, state, take_branches, time, watch, write_plan,
};

const CROWD: usize = 500;
const QUIET: Duration = Duration::from_secs(10);

/// The seconds of CPU that the living processes with this project's environment have used, their children's included.
fn cpu_seconds(project: &Project) -> f64 {
    let mark = format!("TOP={}\0", project.top().display());
    let ticks = |process: std::fs::DirEntry| {
        let read = |name| Some(String::from_utf8_lossy(&std::fs::read(process.path().join(name)).ok()?).into_owned());
        let stat = read("environ").filter(|environ| environ.contains(&mark)).and_then(|_| read("stat"))?;
        let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(4);
        times.map(|field| field.parse::<u64>().ok()).sum::<Option<u64>>()
    };
    let total: u64 = std::fs::read_dir("/proc").unwrap().flatten().filter_map(ticks).sum();
    total as f64 / rustix::param::clock_ticks_per_second() as f64
}

/// The tasks wait until they are all interrupted, which saves their work.
pub(crate) fn crowd() {
    let cloud = emulate(Vendor::E2b, Options::lift_limits);
    for (provider, name) in [("worktree", "worktrees"), ("e2b", "emulated E2B")] {
        let (project, mut load, mut interrupted) = (Project::new(), 0.0, Instant::now());
        project.write(CONFIG, format!("[providers.e2b]\n{}", cloud_table(&cloud)));
        let lines = vec!["touch work; echo up; exec sleep 3600".into(); CROWD];
        write_plan(&project, &format!("defaults.provider = '{provider}'"), lines);
        let mut limited = project.command("sh");
        limited.args(["-c", r#"ulimit -Sn 1024; exec "$0" run ../plan.toml -j 500"#]);
        let (_, memory) = watch(limited.arg(sandfan(&project, &[]).get_program()), 130, |pid| {
            let count = "cat .git/sandfan/runs/*/tasks/*/*/run.stdout 2>/dev/null | wc -l";
            let start = Instant::now();
            while project.sh(count) != CROWD.to_string() && start.elapsed() < Duration::from_secs(600) {
                std::thread::sleep(Duration::from_secs(1));
            }
            std::thread::sleep(QUIET);
            let before = cpu_seconds(&project);
            std::thread::sleep(QUIET);
            load = 100.0 * (cpu_seconds(&project) - before) / QUIET.as_secs_f64();
            kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::INT).unwrap();
            interrupted = Instant::now();
        });
        let stopping = interrupted.elapsed().as_secs_f64();
        take_branches(&project, CROWD);
        state(&format!("500 tasks at once on {name}"), "MiB", &Samples(vec![memory]), Target::AtMost(100.0));
        state("while they wait", "% of a core", &Samples(vec![load]), Target::AtMost(5.0));
        state("stopping and saving them", "s", &Samples(vec![stopping]), Target::None);
    }
}

pub(crate) fn growth(rounds: u8) {
    let with_tasks = |count: usize| ("git status".into(), count, "touch $SANDFAN_TASK".into());
    let with_files = |count| {
        let fill = format!(
            "for d in $(seq {}); do mkdir $d; (cd $d; seq -f $d-%g 100 | split -l 1); done; commit_all files",
            count / 100
        );
        (fill, 4, "touch new".into())
    };
    let with_lines = |count| ("git status".into(), 1, format!("seq -f 'this is line %.0f' {count}; touch new"));
    let grow = |what, small: usize, work: &dyn Fn(usize) -> (String, usize, String)| {
        let sides = [small, small * 10].map(|count| {
            let (project, (fill, tasks, line)) = (Project::new(), work(count));
            project.sh(&format!("git config gc.auto 0; {fill}"));
            write_plan(&project, "", vec![line; tasks]);
            (project, tasks)
        });
        let run = |(project, tasks): &(Project, usize)| {
            let spent = time(&mut sandfan(project, &["run", "../plan.toml", "-j", "4"]));
            take_branches(project, *tasks);
            spent
        };
        let [few, many] = in_turns(rounds, || sides.each_ref().map(run));
        compare(&format!("{small} {what}"), "s", &few, ("10 times as many", &many), Target::AtMost(12.0));
    };
    grow("tasks", 30, &with_tasks);
    grow("files", 1000, &with_files);
    grow("log lines", 500_000, &with_lines);
}
