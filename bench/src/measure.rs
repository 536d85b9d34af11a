//! Takes figures, and prints them as rows.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sandfan_testkit::{GNU_IMAGE, Project, Ran, docker};

/// The user's config file, from a project's root.
pub(crate) const CONFIG: &str = "../home/.config/sandfan/config.toml";

/// The `sandfan` that was built with this program.
pub(crate) fn sandfan(project: &Project, args: &[&str]) -> Command {
    let mut command = project.command(std::env::current_exe().unwrap().with_file_name("sandfan"));
    command.args(args);
    command
}

/// Points sandfan and the `docker` command in this project at the engine, and returns the latter.
pub(crate) fn use_docker(project: &Project) -> String {
    let host = docker("docker context inspect --format '{{.Endpoints.docker.Host}}'");
    project.write(CONFIG, format!("[providers.docker]\nhost = '{host}'\nimage = '{GNU_IMAGE}'\n"));
    format!("docker -H {host}")
}

/// Writes `../plan.toml`, with a task for each line.
pub(crate) fn write_plan(project: &Project, head: &str, lines: impl IntoIterator<Item = String>) {
    let task = |(number, line)| format!("[[task]]\nid = 't{number}'\nrun = {line:?}\n");
    project.write("../plan.toml", format!("{head}\n{}", String::from_iter(lines.into_iter().enumerate().map(task))));
}

/// Asserts that there are this many new branches, and deletes them.
pub(crate) fn take_branches(project: &Project, count: usize) {
    assert_eq!(project.sh("git branch --no-merged main | wc -l"), count.to_string());
    project.sh("git for-each-ref --no-merged main --format='delete %(refname)' refs/heads | git update-ref --stdin");
}

pub(crate) fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub(crate) fn time(command: &mut Command) -> f64 {
    seconds(|| drop(Ran::from(command).exits(0)))
}

/// The most that a process has had resident, in MiB.
pub(crate) fn peak_memory(process: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

/// Runs a command while `beside` gets its pid. Returns its seconds and its peak memory.
pub(crate) fn watch(command: &mut Command, code: i32, beside: impl FnOnce(u32) + Send) -> (f64, f64) {
    let (start, mut peak) = (Instant::now(), 0.0);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let pid = child.id();
    std::thread::scope(|scope| {
        scope.spawn(|| beside(pid));
        while child.try_wait().unwrap().is_none() {
            peak = peak_memory(&pid.to_string()).unwrap_or(peak);
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    assert_eq!(child.wait().unwrap().code(), Some(code), "{command:?}");
    (start.elapsed().as_secs_f64(), peak)
}

/// One figure from each round.
#[derive(Clone, Default)]
pub(crate) struct Samples(pub(crate) Vec<f64>);

/// Runs `round`, in which each side has its turn, and sorts its figures by their place.
pub(crate) fn in_turns<const N: usize>(rounds: u8, mut round: impl FnMut() -> [f64; N]) -> [Samples; N] {
    let all = Vec::from_iter((0..rounds).map(|_| round()));
    std::array::from_fn(|place| Samples(all.iter().map(|figures| figures[place]).collect()))
}

impl Samples {
    fn sorted(&self) -> Vec<f64> {
        let mut figures = self.0.clone();
        figures.sort_by(f64::total_cmp);
        figures
    }

    pub(crate) fn median(&self) -> f64 {
        let figures = self.sorted();
        (figures[(figures.len() - 1) / 2] + figures[figures.len() / 2]) / 2.0
    }

    /// The ratio within each round.
    pub(crate) fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect())
    }

    pub(crate) fn show(&self, unit: &str) -> String {
        let median = self.median();
        format!("{median:.*} {unit}", if median < 10.0 { 2 } else { usize::from(median < 100.0) })
    }

    fn spread(&self) -> String {
        let figures = self.sorted();
        format!("{:.2} ({:.2} to {:.2})", self.median(), figures[0], figures[figures.len() - 1])
    }
}

pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

impl Target {
    fn judge(&self, figure: f64, unit: &str) -> String {
        let verdict = |is_met| if is_met { "met" } else { "**missed**" };
        match *self {
            Self::AtLeast(least) => format!("≥ {least}{unit} | {}", verdict(figure >= least)),
            Self::AtMost(most) => format!("≤ {most}{unit} | {}", verdict(figure <= most)),
            Self::None => "|".into(),
        }
    }
}

/// The ratio is the baseline's figure over ours, so more is better.
pub(crate) fn compare(work: &str, unit: &str, ours: &Samples, (name, theirs): (&str, &Samples), target: Target) {
    let ratio = theirs.over(ours);
    let verdict = target.judge(ratio.median(), "");
    println!("| {work} | {} | {name}: {} | {} | {verdict} |", ours.show(unit), theirs.show(unit), ratio.spread());
}

pub(crate) fn state(work: &str, unit: &str, ours: &Samples, target: Target) {
    println!("| {work} | {} | | | {} |", ours.show(unit), target.judge(ours.median(), &format!(" {unit}")));
}
