//! Builds the provider's image, and keeps snapshots, which are images with a name of ours.

use sandfan_cloud::all_pages;
use sandfan_cloud::settings::SNAPSHOT_PREFIX;
use sandfan_core::text::{one_line, printable};
use sandfan_core::{Error, ErrorKind, Labels, Progress, Result, Spec};
use tonic::Status;

use crate::control::Control;
use crate::rpc::{self, DEADLINE, Tries};
use crate::wire::*;
use crate::{ModalConfig, spending};

/// How much of a build's log is kept for its error.
const TAIL: usize = 2000;

/// Returns the image's id, once Modal has built it. `registry_secret` is an id.
pub(crate) async fn build(
    control: &Control,
    config: &ModalConfig,
    app_id: &str,
    registry_secret: Option<String>,
    spec: &Spec,
) -> Result<String> {
    let builder_version = match &control.account.builder_version {
        Some(version) => version.clone(),
        None => {
            let reply = control.call(EnvironmentGetOrCreateRequest { deployment_name: control.environment() }).await?;
            reply.metadata.and_then(|metadata| metadata.settings).unwrap_or_default().image_builder_version
        }
    };
    let is_modals = config.image.starts_with("im-");
    let base = is_modals.then(|| BaseImage { image_id: config.image.clone(), docker_tag: "base".into() });
    let from = format!("FROM {}", base.as_ref().map_or(&config.image, |base| &base.docker_tag));
    // Modal would pass the sandbox's command to the image's entry point, as arguments.
    let lines = [from, "ENTRYPOINT []".into()].into_iter().chain(config.setup.iter().map(|line| format!("RUN {line}")));
    let login = |secret_id| ImageRegistryConfig { registry_auth_type: RegistryAuthType::StaticCreds.into(), secret_id };
    let image = Image {
        base_images: Vec::from_iter(base),
        dockerfile_commands: lines.collect(),
        image_registry_config: registry_secret.map(login),
    };
    let made =
        control.call(ImageGetOrCreateRequest { image: Some(image), app_id: app_id.into(), builder_version }).await?;

    let request = ImageJoinStreamingRequest {
        image_id: made.image_id.clone(),
        timeout: 55.0,
        include_logs_for_finished: true,
        ..Default::default()
    };
    let mut build = Build { request, result: made.result.filter(is_success), log: String::new(), tries: Tries::new() };
    while build.result.is_none() {
        if let Err(status) = build.follow(control, spec).await {
            build.tries.pause_after(status).await.map_err(|status| control.explain(&status))?;
        }
    }
    match build.result.filter(|result| !is_success(result)) {
        None => Ok(made.image_id),
        Some(failed) if spending::is_about_limit(&failed.exception) => {
            Err(spending::refusal(&format!("Modal says: {}", one_line(failed.exception, 500))))
        }
        Some(failed) => Err(Error::other(format!(
            "Modal could not build the image, so check `image` and `setup`: {}\n{}",
            one_line(failed.exception, 500),
            printable(build.log.trim_end())
        ))),
    }
}

fn is_success(result: &GenericResult) -> bool {
    result.status() == GenericStatus::Success
}

struct Build {
    request: ImageJoinStreamingRequest,
    result: Option<GenericResult>,
    log: String,
    tries: Tries,
}

impl Build {
    /// Reads one stream to its end, which may come before the result. Lines may follow the result.
    async fn follow(&mut self, control: &Control, spec: &Spec) -> Result<(), Status> {
        let mut replies = control.open(&self.request).await?;
        while let Some(reply) = rpc::next(&mut replies, DEADLINE * 2).await? {
            self.tries = Tries::new();
            if !reply.entry_id.is_empty() {
                self.request.last_entry_id = reply.entry_id;
            }
            self.result = reply.result.filter(|result| result.status != 0).or(self.result.take());
            for TaskLogs { data } in reply.task_logs {
                for line in data.lines().filter(|line| !line.trim().is_empty()) {
                    spec.report(Progress::Step(format!("building the image: {}", one_line(line, 200))));
                }
                self.log.push_str(&data);
                let start = (self.log.len().saturating_sub(TAIL)..).find(|&at| self.log.is_char_boundary(at));
                self.log.drain(..start.unwrap_or(0));
            }
        }
        Ok(())
    }
}

fn tag(control: &Control, name: &str) -> String {
    format!("{}/{name}:latest", control.environment()).trim_start_matches('/').into()
}

fn is_snapshot(name: &str) -> bool {
    name.starts_with(SNAPSHOT_PREFIX) && Labels::is_valid(name)
}

/// Gives an image a new name, by which it is listed.
pub(crate) async fn name_snapshot(control: &Control, image_id: String, name: String) -> Result<String> {
    let publish = ImagePublishRequest { image_id: image_id.clone(), tag: tag(control, &name) };
    if let Err(error) = control.call(publish).await {
        control.call(ImageDeleteRequest { image_id }).await.ok();
        return Err(error);
    }
    Ok(name)
}

pub(crate) async fn of_snapshot(control: &Control, name: &str) -> Result<String> {
    if is_snapshot(name)
        && let Some(found) = control.call_if_there(ImageGetByTagRequest { tag: tag(control, name) }).await?
    {
        return Ok(found.image_id);
    }
    Err(Error::new(ErrorKind::NotFound, format!("there is no snapshot {name:?}")))
}

pub(crate) async fn snapshots(control: &Control) -> Result<Vec<String>> {
    let items = all_pages(async |token: Option<String>| {
        let environment_name = control.environment();
        let tag_prefix = SNAPSHOT_PREFIX.into();
        let request = ImageListTagsRequest { environment_name, tag_prefix, page_token: token.unwrap_or_default() };
        let page = control.call(request).await?;
        Ok((page.items, Some(page.next_page_token)))
    });
    let name = |item: ImageListTagsItem| Some(item.tag.rsplit('/').next()?.strip_suffix(":latest")?.to_owned());
    Ok(items.await?.into_iter().filter_map(name).filter(|name| is_snapshot(name)).collect())
}

/// The name goes last, since it is how the image is found.
pub(crate) async fn remove_snapshot(control: &Control, name: &str) -> Result<()> {
    match of_snapshot(control, name).await {
        Ok(image_id) => drop(control.call_if_there(ImageDeleteRequest { image_id }).await?),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    if is_snapshot(name) {
        control.call_if_there(ImageNameDeleteRequest { tag: tag(control, name) }).await?;
    }
    Ok(())
}
