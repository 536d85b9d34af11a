//! Worktrees pass the whole suite.

use sandfan_conformance::{CheckStatus, Suite};
use sandfan_worktree::{WorktreeConfig, WorktreeProvider};

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite() {
    let project = tempfile::tempdir().unwrap();
    assert!(std::process::Command::new("git").args(["init", "-q"]).arg(project.path()).status().unwrap().success());
    let suite = Suite::new(WorktreeProvider::new(project.path(), WorktreeConfig::default())).parallel(8);
    let report =
        suite.filter(std::env::var("SANDFAN_CHECKS").unwrap_or_default()).run(|check| println!("{check}")).await;
    assert!(report.passed() && report.count(CheckStatus::Skipped) == 0, "{report}");
}
