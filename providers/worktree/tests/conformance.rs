//! Worktrees pass the whole suite.

use sandfan_conformance::{CheckStatus, Suite};
use sandfan_worktree::{WorktreeConfig, WorktreeProvider};

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite() {
    let project = sandfan_testkit::Project::new();
    let mut config = WorktreeConfig::default();
    config.dir = project.top().join("trees");
    let suite = Suite::new(WorktreeProvider::new(project.root(), config)).parallel(8);
    let report =
        suite.filter(std::env::var("SANDFAN_CHECKS").unwrap_or_default()).run(|check| println!("{check}")).await;
    assert!(report.passed() && report.count(CheckStatus::Skipped) == 0, "{report}");
}
