//! The same random edits give the same git tree on every backend.
#![allow(clippy::unwrap_used)]

use fastrand::Rng;
use sandfan::{AnyProvider, Command, Config, Provider, Repo, Source, Spec, Workspace};
use sandfan_emulators::Vendor;
use sandfan_testkit::{BUSYBOX_IMAGE, GNU_IMAGE, Project, Sshd, cloud_table, emulate, require_docker};

const CLOUDS: &[(&str, Vendor)] =
    &[("e2b", Vendor::E2b), ("daytona", Vendor::Daytona), ("sprites", Vendor::Sprites), ("modal", Vendor::Modal)];

/// Words for `printf`, which gives them their odd bytes.
const NAMES: &[&str] = &[
    "a",
    "b.txt",
    "README",
    "d",
    "d/a",
    "d/e/f",
    ".env",
    "x.bin",
    "caf\\303\\251",
    "a b",
    "\\055n",
    "new\\nline",
    "q\\042\\047",
    "*",
    ":(x)",
    "tab\\tx",
    "back\\\\slash",
    "latin\\351",
    ".hidden",
    "d/.gitkeep",
];

/// `free PATH` clears the way for a file there. Commits have fixed dates, so that they are the same too.
const PRELUDE: &str = r#"set -e
    export GIT_AUTHOR_DATE='@1000000000 +0000' GIT_COMMITTER_DATE='@1000000000 +0000'
    free() {
      for folder in d d/e; do case $1 in ./$folder/*) [ -d $folder ] && [ ! -L $folder ] || { rm -f $folder; mkdir $folder; } ;; esac; done
      rm -rf "$1"
    }
    plain() { [ -f "$1" ] && [ ! -L "$1" ] && [ ! -L d ]; }
    commit() { git add -A; git commit -q --allow-empty "$@"; }
"#;

fn edit(random: &mut Rng) -> String {
    let mut name = || format!(r#""./$(printf '{}')""#, random.choice(NAMES).unwrap());
    let (path, other) = (name(), name());
    let bytes: String = (0..random.usize(..200)).map(|_| format!("\\{:03o}", random.u8(..))).collect();
    let number = random.u32(..);
    match random.u8(..15) {
        0 | 1 => format!("free {path}; echo {number} >{path}"),
        2 => format!("free {path}; printf '{bytes}' >{path}"),
        3 => format!("free {path}; printf 'one\\r\\n{number}\\n' >{path}"),
        4 => format!("if plain {path}; then echo {number} >>{path}; fi"),
        5 => format!("if plain {path}; then chmod {} {path}; fi", random.choice(["755", "644", "700", "611"]).unwrap()),
        6 => format!("free {path}; ln -s {other} {path}"),
        7 => format!("if plain {path}; then mv {path} moving; free {other}; mv moving {other}; fi"),
        8 => format!("free {path}"),
        9 => "git add -A".into(),
        10 => format!("commit -m {number}"),
        11 => format!("commit --amend -m {number}"),
        12 => format!("echo '{}' >.gitignore", random.choice(["*.bin", "d/", ".env", "!*"]).unwrap()),
        13 => format!("if plain {path}; then git --literal-pathspecs add -f {path}; fi"),
        _ => format!(
            "commit -m fork; fork=$(git rev-parse HEAD); echo x >side{number}; commit -m side; side=$(git rev-parse HEAD)
            git checkout -q --detach $fork; echo y >main{number}; commit -m main; git merge -q -m merge $side"
        ),
    }
}

/// The tree and the files after each script, checked by importing the commits.
async fn outcomes(provider: &AnyProvider, project: &Project, scripts: &[String]) -> sandfan::Result<Vec<String>> {
    let workspace = provider.create(&Spec::new(Source::head(project.root()))).await?;
    let rounds = async {
        let mut outcomes = Vec::new();
        for script in scripts {
            let output = workspace.exec(&Command::shell(format!("{PRELUDE}{script}"))).await?;
            let diff = workspace.fetch_diff().await?;
            Repo::discover(project.root()).await?.import(&diff).await?;
            outcomes.push(format!("{} {} {:?}", output.status, diff.tree, diff.files));
        }
        Ok(outcomes)
    };
    let outcomes = rounds.await;
    workspace.destroy().await.and(outcomes)
}

#[tokio::test(flavor = "multi_thread")]
async fn random_edits_give_the_same_tree_on_every_backend() {
    compare_backends(0..2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/test-long runs it"]
async fn more_random_edits_on_every_backend() {
    compare_backends(2..8).await;
}

async fn compare_backends(seeds: std::ops::Range<usize>) {
    require_docker();
    let sshd = Sshd::start("");
    let images = format!(
        "[providers.gnu]\nkind = 'docker'\nimage = '{GNU_IMAGE}'\n[providers.busybox]\nkind = 'docker'\nimage = '{BUSYBOX_IMAGE}'\n"
    );
    let clouds = Vec::from_iter(CLOUDS.iter().map(|(_, vendor)| emulate(*vendor, |_| {})));
    let tables =
        CLOUDS.iter().zip(&clouds).map(|((name, _), cloud)| format!("[providers.{name}]\n{}", cloud_table(cloud)));
    let images = images + &tables.collect::<String>();
    for seed in seeds {
        let project = Project::new();
        project.sh(&format!("commit_all second; git config core.autocrlf {}", ["false", "true", "input"][seed % 3]));
        let config = Config::builder(project.root())
            .trusted_text("test", &(images.clone() + &sshd.table(sshd.port)))
            .unwrap()
            .build()
            .unwrap();
        let mut random = Rng::with_seed(seed as u64);
        let scripts: Vec<_> = (0..3).map(|_| (0..15).map(|_| edit(&mut random) + "\n").collect::<String>()).collect();

        // The worktree goes last: its objects would hide any that the others failed to send.
        let on = async |name| (name, outcomes(&config.provider(name).unwrap(), &project, &scripts).await.unwrap());
        let remote = ["busybox", "gnu", "lab"].into_iter().chain(CLOUDS.iter().map(|(name, _)| *name));
        let mut seen = futures::future::join_all(remote.map(on)).await;
        seen.insert(0, on("worktree").await);
        for (name, outcomes) in &seen {
            assert!(
                outcomes.iter().all(|outcome| outcome.starts_with("exit code 0")),
                "seed {seed} on {name}: {outcomes:?}"
            );
            assert_eq!(outcomes, &seen[0].1, "seed {seed} on {name}:\n{}", scripts.join("---\n"));
        }
    }
}
