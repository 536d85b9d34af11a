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
