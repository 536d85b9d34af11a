//! Worktrees pass the whole suite.

use sandfan_conformance::Suite;
use sandfan_testkit::{Row, conform};
use sandfan_worktree::{WorktreeConfig, WorktreeProvider};

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite() {
    let project = sandfan_testkit::Project::new();
    let mut config = WorktreeConfig::default();
    config.dir = project.top().join("trees");
    let suite = Suite::new(WorktreeProvider::new(project.root(), config).unwrap()).parallel(8);
    conform(suite, "", &[], Some(Row { provider: "[worktree](docs/worktree.md)", against: "real git" })).await;
}
