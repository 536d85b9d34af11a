//! Images: those that come from a registry, and our snapshots.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};

use sandfan_cloud::all_pages;
use sandfan_cloud::settings::SNAPSHOT_PREFIX;
use sandfan_core::{Error, ErrorKind, Progress, Result, Spec};
use sandfan_http::Service;
use serde::Deserialize;
use serde_json::json;

use crate::DaytonaConfig;
use crate::api::{LONG_POLL_MS, code, explain, is_missing_route};

const MAX_WAIT: Duration = Duration::from_secs(3600);
/// How often to try, a second apart, to remove an image that a deleted sandbox still holds.
const RELEASE_TRIES: usize = 30;
/// In case a server answers a long poll at once.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
struct Image {
    id: String,
    status: String,
    name: Option<String>,
    error: Option<String>,
}

/// Whether `image` names one in a registry, and not one of the project's.
pub(crate) fn needs_import(image: &str) -> bool {
    image.contains([':', '/'])
}

/// Returns what to create sandboxes from. An image with no name expires after a week of disuse.
pub(crate) async fn resolve(api: &Service, config: &DaytonaConfig, spec: &Spec) -> Result<String> {
    let DaytonaConfig { image, region, .. } = config;
    if !needs_import(image) {
        return Ok(image.clone());
    }
    spec.report(Progress::Step(format!("importing the image {image}")));
    let import = |region: Option<&str>| {
        let mut body = json!({ "source": { "type": "registry", "ref": image } });
        if let Some(region) = region {
            body["region_id"] = json!(region);
        }
        api.post(&["images"]).json(&body).repeatable().send()
    };
    let answer = match import(region.as_deref()).await {
        // A sandbox may name a region that groups others, such as `us`, but an image may not.
        Err(failure) if region.is_some() && failure.status() == Some(400) => import(None).await,
        answer => answer,
    };
    let imported: Image = answer.map_err(explain)?.json()?;
    let failed = |why| Error::new(ErrorKind::NotFound, format!("Daytona cannot import the image {image}: {why}"));
    until_ready(api, &imported.id).await?.map(|()| imported.id).map_err(failed)
}

/// The inner error is Daytona's reason why the image failed.
async fn until_ready(api: &Service, reference: &str) -> Result<Result<(), String>> {
    let wait = async {
        loop {
            let poll = api.get(&["images", reference]).query("wait", "ready").query("timeout_ms", LONG_POLL_MS);
            let image: Image = poll.send().await?.json()?;
            match image.status.as_str() {
                "ready" => return Ok(Ok(())),
                "failed" => return Ok(Err(api.quote(image.error.as_deref().unwrap_or("it gave no reason")))),
                _ => tokio::time::sleep(PAUSE).await,
            }
        }
    };
    let late = |_| Error::new(ErrorKind::Timeout, "Daytona has not finished an image in an hour");
    tokio::time::timeout(MAX_WAIT, wait).await.map_err(late)?
}

/// Saves a sandbox's disk. The name keeps a repeated request from making a second image.
pub(crate) async fn capture(api: &Service, sandbox: &str, name: String) -> Result<String> {
    match api.post(&["sandboxes", sandbox, "images"]).json(&json!({ "name": name })).repeatable().send().await {
        Err(failure) if code(&failure) != "IMAGE_NAME_TAKEN" => return Err(explain(failure)),
        _ => {}
    }
    match until_ready(api, &name).await? {
        Ok(()) => Ok(name),
        Err(why) => remove(api, &name).await.and(Err(Error::other(format!("Daytona cannot save the disk: {why}")))),
    }
}

pub(crate) async fn snapshots(api: &Service) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Page {
        images: Vec<Image>,
        next_cursor: Option<String>,
    }

    let images = all_pages(async |cursor| {
        // A server has one of these two routes.
        let ask = |path: &[&str]| api.get(path).query_if("cursor", Option::clone(&cursor)).send();
        let page: Page = match ask(&["images", "search"]).await {
            Err(failure) if is_missing_route(&failure) => ask(&["images"]).await?,
            answer => answer?,
        }
        .json()?;
        Ok((page.images, page.next_cursor))
    });
    let names = images.await?.into_iter().filter_map(|image| image.name);
    Ok(names.filter(|name| name.starts_with(SNAPSHOT_PREFIX)).collect())
}

/// Removes a snapshot, but none of the user's own images.
pub(crate) async fn remove(api: &Service, name: &str) -> Result<()> {
    if !name.starts_with(SNAPSHOT_PREFIX) {
        return Ok(());
    }
    let delete = || api.delete(&["images", name]).send_if_there();
    let pauses = ConstantBuilder::new().with_max_times(RELEASE_TRIES);
    delete.retry(pauses).when(|failure| failure.status() == Some(409)).await?;
    Ok(())
}
