use std::collections::{BTreeMap, BTreeSet, HashSet};

use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use sandfan_core::{
    Ancestry, Context, Diff, DiffOptions, JobId, LeftBehind, LeftBehindReason, ObjectId, Payload, Result, Unfinished,
};
use sandfan_process::{Launcher, Script, reports};
use serde::Deserialize;
use serde::de::value::StrDeserializer;

use crate::command::capture_script;
use crate::listing::{corrupt, parse_changes, records, safe_path, split_once};

/// The most that a list of names may hold: about two million paths.
const MAX_LISTING: u64 = 256 * 1024 * 1024;

/// [`Workspace::fetch_diff_with`](sandfan_core::Workspace::fetch_diff_with), for a workspace whose
/// code came from [`Code::install`](crate::Code::install).
pub async fn fetch_diff(launcher: &Launcher, options: &DiffOptions) -> Result<Diff> {
    Ok(capture(launcher, Script::default(), options, options.is_set_aside()).await?.0)
}

/// [`Workspace::stop_and_fetch`](sandfan_core::Workspace::stop_and_fetch) in one command, for such a workspace.
pub async fn stop_and_fetch(
    launcher: &Launcher,
    job: &JobId,
    grace: Duration,
    reports_seen: u64,
    options: &DiffOptions,
) -> Result<(Diff, Option<Vec<String>>)> {
    let stop = Script::new("{").join(&launcher.stop_job_script(job, grace)).then("} >/dev/null 2>&1");
    let first = stop.join(&reports::printer(launcher, reports_seen));
    let (diff, reports) = capture(launcher, first, options, false).await?;
    Ok((diff, Some(reports)))
}

/// Marks all changes so far as by-products, in a workspace that is still being created.
pub async fn set_aside(launcher: &Launcher) -> Result<()> {
    capture(launcher, Script::default(), &DiffOptions::default().without_patch(), true).await.map(drop)
}

/// Runs `first`, and then captures the work. Also returns the reports, if `first` has a [`reports::printer`].
async fn capture(
    launcher: &Launcher,
    first: Script,
    options: &DiffOptions,
    set_aside: bool,
) -> Result<(Diff, Vec<String>)> {
    options.validate().map_err(launcher.blame("fetch_diff"))?;
    let max_size = options.max_file_size.map(|bytes| bytes.min(i64::MAX as u64 / 2).to_string());
    let script = first
        .join(&capture_script(&options.message))
        .then(include_str!("sh/history.sh"))
        .then(include_str!("sh/ignored.sh"))
        .step(include_str!("sh/work_out.sh"))
        .var("sf_max_size", max_size.unwrap_or_default())
        .var("sf_max_transfer", options.max_transfer.min(i64::MAX as u64).to_string())
        .list("sf_artifacts", options.artifacts.iter().map(|glob| format!(":(glob){glob}")))
        .flag("sf_want_patch", options.patch)
        .flag("sf_set_aside", set_aside)
        .var("sf_aside_since", options.get_set_aside_since().map_or("", ObjectId::as_str))
        .flag("sf_keep_ignored", options.keep_ignored)
        .repeatable();
    let fetch =
        async { assemble(launcher, split(launcher.collect(&script, options.max_transfer).await?).await?).await };
    fetch.await.map_err(launcher.blame("fetch_diff"))
}

/// Takes the answer apart into the files that its header lists.
async fn split(mut answer: Payload) -> Result<Vec<Payload>> {
    let malformed = || corrupt("a malformed diff");
    let mut header = Vec::new();
    let mut chunks = answer.chunks();
    let end = loop {
        let searched = header.len().saturating_sub(1);
        header.extend(chunks.try_next().await.context(|| "cannot read a temporary file")?.ok_or_else(malformed)?);
        match header[searched..].windows(2).position(|pair| pair == b"\n\n") {
            Some(end) => break searched + end,
            None if header.len() as u64 > MAX_LISTING => return Err(malformed()),
            None => {}
        }
    };
    answer.split_to(end as u64 + 2);
    let header = String::from_utf8_lossy(&header[..end]);
    // The last line is the total.
    let (sizes, _) = header.rsplit_once('\n').ok_or_else(malformed)?;
    let part = |line: &str| answer.split_to(line.split_whitespace().next()?.parse().ok()?);
    let parts: Option<Vec<_>> = sizes.lines().map(part).collect();
    parts.filter(|_| answer.is_empty()).ok_or_else(malformed)
}

async fn listing(part: &Payload) -> Result<Bytes> {
    if part.len() > MAX_LISTING { Err(corrupt("an oversized list of files")) } else { part.bytes().await }
}

/// Reads the ids, and the words for the state of the workspace's repository.
fn parse_facts(facts: &str) -> Option<Diff> {
    let [base, commit, tree, ancestry, filters, unfinished] = facts.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let word = |word| StrDeserializer::<serde::de::value::Error>::new(word);
    let mut diff = Diff::new(base.parse().ok()?, commit.parse().ok()?, tree.parse().ok()?);
    diff.ancestry = Ancestry::deserialize(word(ancestry)).ok()?;
    diff.unfinished = Unfinished::deserialize(word(unfinished)).ok();
    diff.lacks_filters = filters == "lacks_filters";
    Some(diff)
}

async fn assemble(launcher: &Launcher, parts: Vec<Payload>) -> Result<(Diff, Vec<String>)> {
    let [
        facts,
        reported,
        large,
        artifacts,
        encrypted,
        ignored,
        rescued,
        files,
        patch,
        pack,
        touched,
        included,
        lfs_objects @ ..,
    ] = &parts[..]
    else {
        return Err(corrupt("an incomplete diff"));
    };
    let mut diff =
        parse_facts(&String::from_utf8_lossy(&listing(facts).await?)).ok_or_else(|| corrupt("malformed commit ids"))?;
    diff.files = parse_changes(&listing(files).await?)?;
    diff.patch = patch.clone();
    diff.pack = pack.clone();
    diff.lfs_objects = lfs_objects.to_vec();

    let (included, touched) = (listing(included).await?, listing(touched).await?);
    let included: HashSet<_> = records(&included).collect();
    let secrets: BTreeSet<_> = records(&touched).filter(|path| included.contains(path)).collect();
    diff.committed_secrets = secrets.into_iter().map(safe_path).collect::<Result<_>>()?;

    let layout = launcher.layout();
    // A file may be in several lists. The later reason stands.
    let mut left = BTreeMap::new();
    for (list, reason) in [
        (ignored, LeftBehindReason::Ignored),
        (large, LeftBehindReason::TooLarge),
        (artifacts, LeftBehindReason::Artifact),
        (encrypted, LeftBehindReason::Encrypted),
    ] {
        for path in records(&listing(list).await?) {
            left.insert(safe_path(path)?, reason);
        }
    }
    if diff.unfinished != Some(Unfinished::FilesDeleted) {
        for (path, reason) in left {
            diff.left_behind.push(LeftBehind::new(path.clone(), reason, layout.work().join(path)));
        }
    }
    for record in records(&listing(rescued).await?) {
        let reason = match record[0] {
            b'S' => LeftBehindReason::Submodule,
            b'I' => LeftBehindReason::Ignored,
            _ => LeftBehindReason::OffHead,
        };
        let named = split_once(&record[1..], b' ')
            .and_then(|(name, path)| Some((str::from_utf8(name).ok()?.parse().ok()?, path)));
        let (name, path): (ObjectId, _) = named.ok_or_else(|| corrupt("a malformed list of patches"))?;
        diff.left_behind.push(LeftBehind::new(safe_path(path)?, reason, layout.run().join(format!("{name}.patch"))));
    }
    // Only a task that writes the reports' files itself can pass their limit.
    let reported = reported.clone().split_to(reports::MAX_TEXT as u64).unwrap_or(reported.clone());
    Ok((diff, reports::parse(&reported.bytes().await?)))
}
