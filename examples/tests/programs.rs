//! The example programs do what they say.

use sandfan_testkit::{Project, Ran};

#[test]
fn five_verbs_runs_on_the_provider_that_the_config_chooses() {
    let project = Project::new();
    let run = || Ran::from(&mut project.command(env!("CARGO_BIN_EXE_five_verbs")));
    project.write(
        "sandfan.toml",
        "[defaults]\nprovider = 'mine'\n[providers.mine]\nkind = 'worktree'\ndir = 'README/in-the-way'",
    );
    run().exits(1).says(["README/in-the-way"]);
    project.sh("rm sandfan.toml");
    assert_eq!(run().exits(0).stdout(), "exec: hello\nstream: ?? greeting.txt\ndiff: Added greeting.txt\n");
    assert_eq!(project.sh("git status --porcelain --ignored; git worktree list | wc -l"), "1");
}

#[tokio::test]
async fn every_example_plan_is_valid() {
    let project = Project::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/plans")).unwrap() {
        let config = sandfan::Config::builder(project.root()).file(entry.unwrap().path()).unwrap().build().unwrap();
        let runner = config.runner(sandfan::Repo::discover(project.root()).await.unwrap());
        assert!(!runner.preview(&config.plan(&runner).unwrap()).is_empty());
    }
}

#[test]
fn stream_directory_needs_no_repository_and_leaves_the_folder_alone() {
    let project = Project::new();
    project.write("../plain/in.txt", "hello\n");
    let mut example = project.command(env!("CARGO_BIN_EXE_stream_directory"));
    example.current_dir(project.top()).args(["plain", "tee out.txt <in.txt; echo oops >&2; exit 3"]);
    assert_eq!(Ran::from(&mut example).exits(0).says(["oops"]).stdout(), "hello\nexit code 3\nAdded \"out.txt\"\n");
    assert_eq!(project.sh("ls -A ../plain; find ../home -type f"), "in.txt");
}

#[test]
fn own_agent_gets_a_branch_for_each_task() {
    let project = Project::new();
    let said = Ran::from(&mut project.command(env!("CARGO_BIN_EXE_own_agent"))).exits(0).stdout();
    let events = "[first] 1 of 2\n[first] 2 of 2\n[first] succeeded\n[second] 1 of 1\n[second] succeeded\n";
    assert_eq!(said, format!("{events}agent/counter/first: wrote 2 words\nagent/counter/second: wrote 1 words\n"));
    assert_eq!(project.changed("agent/counter/second"), ["first.txt", "second.txt"]);
}

/// A project whose default provider is the example's, on this machine.
fn project_with_own_provider() -> Project {
    let project = Project::new();
    let (root, path) = (project.top().join("far"), format!("PATH={}", std::env::var("PATH").unwrap_or_default()));
    let table =
        format!("kind = 'through'\ncommand = ['env', '-i', {path:?}, 'HOME={}']\nroot = {root:?}", root.display());
    project.write("../home/.config/sandfan/config.toml", format!("[providers.pod]\n{table}"));
    project.write("sandfan.toml", "defaults.provider = 'pod'");
    project
}

#[test]
fn own_provider_from_before_the_kit_still_passes_the_suite() {
    let project = project_with_own_provider();
    for checks in ["lifecycle/", "by_product"] {
        let said = Ran::from(project.command(env!("CARGO_BIN_EXE_own_provider_2a737db")).arg(checks)).exits(0).stdout();
        assert!(
            said.contains(" 0 failed") && !said.contains(" 0 passed") && said.contains("nothing remains"),
            "{said}"
        );
    }
}

#[test]
fn own_provider_is_chosen_by_config_and_passes_the_suite() {
    let project = project_with_own_provider();
    let said = Ran::from(&mut project.command(env!("CARGO_BIN_EXE_own_provider"))).exits(0).stdout();
    assert!(said.contains("through: 1") && said.contains(" 0 failed") && said.contains("nothing remains"), "{said}");
}
