//! Kills a runner at seeded points, and holds what `resume` makes of that to an undisturbed run.

use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Project, Ran};

/// The kills of a whole sweep. Seven backends make 203.
pub const MANY_KILLS: usize = 29;
/// The kills of the sample that every change is tested with.
pub const FEW_KILLS: usize = 6;
const COMMANDS: [&str; 6] = ["agent", "last", "prepare", "prepare", "shell", "verify"];

/// What [`check_kills`] must know about a backend.
pub struct Backend<'a> {
    /// Its provider is the default there.
    pub project: &'a Project,
    /// The binary, with these arguments.
    pub cli: &'a dyn Fn(&[&str]) -> Command,
    /// A shell line that tells the test of the word in `$word` from inside a workspace, and all the words so far.
    pub tally: (&'a str, &'a dyn Fn() -> Vec<String>),
    /// How many workspaces the backend itself still has.
    pub left: &'a dyn Fn() -> usize,
}

impl std::fmt::Debug for Backend<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Backend").finish_non_exhaustive()
    }
}

fn plan(tally: &str) -> String {
    let say = |word: &str| format!("word={word}; {tally}; echo {word} >>{word}.ran; seq 20000; seq 100 >&2");
    let [agent, last, prepare, _, shell, verify] = COMMANDS.map(say);
    format!(
        "defaults.cache = false\n[agents.mine]\ncommand = ['sh', '-c', '{agent}; sandfan-report report --title t --body b; echo Done', '{{prompt}}']
        [[task]]\nid = 'shell'\nprepare = '{prepare}'\nverify = '{verify}'\nartifacts = 'out'
        run = '{shell}; git add shell.ran; git commit -qm mine; sleep 0.2; echo more >more; echo result >out; seq 9'
        [[task]]\nid = 'agent'\nagent = 'mine'\nprompt = 'Go'\nprepare = '{prepare}'
        [[task]]\nid = 'last'\nafter = ['shell', 'agent']\nrun = '{last}'"
    )
}

impl Backend<'_> {
    fn journal(&self) -> Vec<Value> {
        let runs = self.project.root().join(".git/sandfan/runs").read_dir().into_iter().flatten().flatten();
        let text: String =
            runs.filter_map(|run| std::fs::read_to_string(run.path().join("journal.jsonl")).ok()).collect();
        text.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .filter(|line: &Value| !is_resumption(line))
            .collect()
    }

    /// All that must be the same however often the runner was killed. It clears the way for the next run.
    fn result(&self, ran: Ran, words_before: usize) -> Value {
        let (project, ran) = (self.project, ran.exits(0));
        let mut words = (self.tally.1)().split_off(words_before);
        words.sort();
        assert_eq!(words, COMMANDS, "a command did not run exactly once");
        let state = "git for-each-ref refs/sandfan; git worktree list | sed 1d; ls -d .worktrees 2>/dev/null || :
            find .git/sandfan -mindepth 2 -maxdepth 2 -path '*/work*/*' -o -name 'trash-*'";
        assert_eq!((project.sh(state), (self.left)(), project.processes()), (String::new(), 0, vec![]));
        let result = json!({
            "trees": project.sh("git for-each-ref --format='%(refname) %(tree)' refs/heads"),
            "files": project.sh("cd .git/sandfan/runs/*/tasks; find . -type f | sort | xargs cksum"),
            "tasks": (["status", "branch", "result", "reports", "files", "attempt", "workspace"].map(|field| ran.tasks(field))),
        });
        project.sh("git branch -qD agent/shell/shell agent/mine/agent agent/shell/last; rm -r .git/sandfan/runs");
        result
    }

    /// Returns whether the runner was still there to be killed, `pause` after its journal had `lines` lines.
    fn kill_at(&self, lines: usize, pause: Duration) -> bool {
        let args: &[&str] = if self.journal().is_empty() { &["run", "../plan.toml"] } else { &["resume"] };
        let mut runner = (self.cli)(args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while self.journal().len() < lines && runner.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(2));
        }
        std::thread::sleep(pause);
        runner.kill().unwrap();
        runner.wait().unwrap().code().is_none()
    }
}

fn is_resumption(line: &Value) -> bool {
    line["event"].as_str().is_some_and(|event| event.ends_with("_resumed"))
}

/// `SANDFAN_SEED` chooses other points than `seed` does.
pub fn check_kills(backend: &Backend<'_>, seed: u64, wanted: usize) {
    let seed = std::env::var("SANDFAN_SEED").map_or(seed, |text| text.parse().unwrap());
    let (mut random, words) = (fastrand::Rng::with_seed(seed), || (backend.tally.1)().len());
    backend.project.write("../plan.toml", plan(backend.tally.0));
    let undisturbed = Ran::from(&mut (backend.cli)(&["run", "../plan.toml", "--json"]));
    let (length, expected) = (backend.journal().len(), backend.result(undisturbed, 0));

    let mut kills = 0;
    while kills < wanted {
        let (words_before, mut lines) = (words(), Vec::from_iter((0..wanted.min(10)).map(|_| random.usize(1..length))));
        lines.sort();
        for lines in lines.into_iter().take(wanted - kills) {
            // Most effects come within milliseconds of their line, and a create takes longer.
            let pause = Duration::from_micros(random.u64(..400).pow(2));
            kills += usize::from(backend.kill_at(lines, pause));
        }
        let resumed = Ran::from(&mut (backend.cli)(&["resume", "--json"]));
        let journal =
            Vec::from_iter(backend.journal().iter().map(|line| format!("{:.200}", line.to_string()))).join("\n");
        assert_eq!(backend.result(resumed, words_before), expected, "with the seed {seed}:\n{journal}");
    }
}
