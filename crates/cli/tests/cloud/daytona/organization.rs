//! Limited keys, plans and wallets, regions, and what Daytona may not offer.

use std::sync::{Arc, Mutex};

use sandfan::{ErrorKind, Progress, Provider, Spec, Workspace};
use sandfan_emulators::Vendor::Daytona;
use sandfan_testkit::Ran;

use super::{MINUTE, count};
use crate::{fails, is_online, quirk, rig, sh};

const TASK: &str = "[[task]]\nid = 't'\nrun = 'touch made'";

/// Collects the warnings of a create, and its reasons to wait.
fn listening(spec: Spec) -> (Spec, impl Fn() -> String) {
    let heard = Arc::new(Mutex::new(String::new()));
    let notes = heard.clone();
    let spec = spec.on_progress(move |news| {
        if let Progress::Warning(text) | Progress::Queued(text) = news {
            notes.lock().unwrap().push_str(&text);
        }
    });
    (spec, move || heard.lock().unwrap().clone())
}

#[track_caller]
fn is_limited<T>(result: sandfan::Result<T>, words: &[&str]) {
    assert!(result.as_ref().is_err_and(|error| !error.is_retryable()));
    fails(result, ErrorKind::Quota, words);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_that_may_not_pause_is_made_all_the_same_and_says_when_it_ends() {
    for refusal in ["no-pausing", "no-persistent-room"] {
        let rig = rig!(Daytona, quirk(refusal));
        let (provider, (spec, heard)) = (rig.provider(""), listening(rig.spec().collect_within(60 * MINUTE)));
        assert_eq!(provider.expiry(&spec), None);
        let created = tokio::time::timeout(MINUTE, provider.create(&spec)).await.expect("the create waits");
        assert_eq!(sh(&created.unwrap(), "cat README").await, "hello");
        assert!(heard().contains("persistent") && heard().contains("deleted"), "{}", heard());
        assert_eq!(provider.expiry(&spec), Some(60 * MINUTE));

        let later = rig.provider("");
        later.create(&spec.clone().id(spec.get_id().clone())).await.unwrap();
        assert_eq!((later.expiry(&spec), rig.cloud.traffic().created), (Some(60 * MINUTE), 1));
    }
    let rig = rig!(Daytona, quirk("no-pausing"));
    is_limited(rig.provider("on_expiry = 'pause'").create(&rig.spec()).await, &["cannot be persistent", "`on_expiry`"]);
    Ran::from(&mut rig.plan("", TASK, &[])).exits(0).says(["run `sandfan resume` by"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_cannot_delete_creates_nothing() {
    let rig = rig!(Daytona, quirk("key-cannot-delete"));
    fails(rig.provider("").create(&rig.spec()).await, ErrorKind::Auth, &["`delete:sandboxes`"]);
    Ran::from(&mut rig.plan("", TASK, &[])).exits(2).says(["`delete:sandboxes`"]);
    assert_eq!(rig.cloud.traffic().created, 0);
}

#[test]
fn a_key_without_images_runs_tasks_from_an_image_that_needs_no_import() {
    let rig = rig!(Daytona, quirk("key-without-images"));
    let shared = format!("{TASK}\nmatrix.N = [1, 2]\nprepare = 'echo made >$HOME/made'");
    Ran::from(&mut rig.plan("", &shared, &[])).exits(2).says(["`write:images`", "`image`"]);
    let ran = Ran::from(&mut rig.plan("image = 'daytona-base'", &shared, &[])).exits(0);
    assert_eq!(rig.cloud.traffic().created, 2);
    let swept = rig.run(&["gc"]).exits(0);
    assert!(!(ran.stderr() + &swept.stderr()).contains("403"));
    rig.assert_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_image_is_imported_for_a_group_of_regions_too() {
    for (region, imports) in [("us", 2), ("us-east-ash-1", 1)] {
        let rig = rig!(Daytona, |options| options.record = true);
        rig.workspace(&format!("region = '{region}'")).await;
        assert_eq!(rig.only_sandbox().request["region_id"], region);
        assert_eq!(count(&rig, "POST", "/images"), imports);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_wallet_and_the_plans_limits_are_final_and_blame_no_key() {
    let rig = rig!(Daytona, quirk("empty-wallet"));
    for keys in ["", "image = 'daytona-base'"] {
        is_limited(rig.provider(keys).create(&rig.spec()).await, &["balance is too low", "billing"]);
    }
    let rig = rig!(Daytona);
    is_limited(rig.provider("").create(&rig.spec().gpu("2".parse().unwrap())).await, &["plan's limit of 1"]);
    let long = rig.spec().lifetime(25 * 60 * MINUTE);
    is_limited(rig.provider("").create(&long).await, &["must last 25h"]);
    rig.assert_empty();

    // One that is paused at the plan's limit loses nothing.
    rig.provider("").create(&long.collect_within(MINUTE)).await.unwrap();
    assert_eq!(rig.only_sandbox().request["lifecycle_policy"]["timeout_seconds"], 24 * 3600);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_waits_while_daytona_has_no_capacity() {
    let rig = rig!(Daytona, quirk("no-capacity"));
    let (provider, (spec, heard)) = (rig.provider(""), listening(rig.spec()));
    let find_room = async {
        while !heard().contains("no runner can take") {
            tokio::time::sleep(MINUTE / 1000).await;
        }
        rig.cloud.advance(10 * MINUTE);
        Ok(())
    };
    let (workspace, ()) = tokio::try_join!(provider.create(&spec), find_room).unwrap();
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mixture_of_domains_and_addresses_is_warned_of() {
    let rig = rig!(Daytona);
    for (allow, is_mixed) in [("['127.0.0.1']", false), ("['127.0.0.1', 'a.invalid']", true)] {
        let (spec, heard) = listening(rig.spec());
        let workspace = rig.provider(&format!("allow = {allow}")).create(&spec).await.unwrap();
        assert_eq!((heard().contains("ports 80 and 443"), is_online(&rig, &workspace).await), (is_mixed, !is_mixed));
    }
}
