//! The reference provider passes the whole suite.

use sandfan_conformance::reference::ReferenceProvider;
use sandfan_conformance::{CheckStatus, Suite};
use sandfan_core::{Cancel, ErrorKind, Provider, Source, Spec};

/// The suite sees every provider through `AnyProvider`, which has a guard of its own.
#[tokio::test(flavor = "multi_thread")]
async fn the_kit_refuses_a_reused_spec() {
    let root = tempfile::tempdir().unwrap();
    let provider = ReferenceProvider::new(root.path());
    let spec = Spec::new(Source::Empty);
    provider.create(&spec).await.unwrap();
    assert_eq!(provider.create(&spec).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    provider.remove(spec.get_id()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite() {
    let root = tempfile::tempdir().unwrap();
    let suite = Suite::new(ReferenceProvider::new(root.path())).parallel(8);
    let suite = suite.filter(std::env::var("SANDFAN_CHECKS").unwrap_or_default());
    let (planned, report) = (suite.workspaces(), suite.run(|check| println!("{check}")).await);
    // The creates that it cancels and drops are not counted.
    assert!((report.workspaces..=report.workspaces + 2).contains(&planned), "{planned} were planned: {report}");
    assert!(report.passed() && report.count(CheckStatus::Skipped) == 0, "{report}");
    assert_eq!(root.path().read_dir().unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_interrupted_run_removes_what_it_made() {
    let root = tempfile::tempdir().unwrap();
    let (provider, cancel) = (ReferenceProvider::new(root.path()), Cancel::new());
    let suite = Suite::new(provider.clone()).parallel(16).cancel_with(cancel.clone());
    let report = suite.run(|check| _ = check.name.contains("twice").then(|| cancel.cancel())).await;
    assert!(report.count(CheckStatus::Skipped) > 50, "{report}");
    assert_eq!(provider.list().await.unwrap(), []);
    assert_eq!(root.path().read_dir().unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_suite_that_is_dropped_still_cleans_up() {
    let (root, enough) = (tempfile::tempdir().unwrap(), Cancel::new());
    let provider = ReferenceProvider::new(root.path());
    let run = Suite::new(provider.clone())
        .parallel(16)
        .run(|check| _ = check.name.contains("twice").then(|| enough.cancel()));
    assert!(enough.unless(async { Ok(run.await) }).await.is_err());
    let is_clean = async {
        while !provider.list().await.unwrap().is_empty() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(60), is_clean).await.unwrap();
}
