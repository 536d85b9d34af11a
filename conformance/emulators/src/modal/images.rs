//! Images: their builds, which really run, and their names.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::grpc::{Code, Outcome, replies};
use super::protobuf::{encode, text};
use super::{Modal, ROOT, new_id};
use crate::call::{Reply, strings};
use crate::machine::{Disk, Machine, Spawn};

#[derive(Default)]
pub(super) struct Images {
    by_id: Mutex<HashMap<String, watch::Sender<Build>>>,
    by_recipe: Mutex<HashMap<String, String>>,
    by_name: Mutex<HashMap<String, String>>,
}

#[derive(Default)]
pub(super) struct Build {
    log: Vec<String>,
    result: Option<Result<Image, String>>,
}

#[derive(Clone)]
pub(super) struct Image {
    pub(super) disk: Arc<Disk>,
    pub(super) entrypoint: Vec<String>,
}

impl Build {
    fn result(&self) -> Option<Value> {
        let result = self.result.as_ref()?;
        Some(json!({ "status": if result.is_ok() { 1 } else { 2 }, "exception": result.as_ref().err() }))
    }
}

impl Images {
    fn build(&self, id: &Value) -> Outcome<watch::Sender<Build>> {
        let found = self.by_id.lock().get(text(id)).cloned();
        found.ok_or_else(|| Code::NotFound.because(format!("Image {id} not found")))
    }

    pub(super) fn get(&self, id: &Value) -> Outcome<Image> {
        let built = self.build(id)?.borrow().result.clone().and_then(Result::ok);
        built.ok_or_else(|| Code::FailedPrecondition.because(format!("Image {id} is not built")))
    }

    pub(super) fn add(&self, id: &str, image: Option<Image>) -> watch::Sender<Build> {
        let build = watch::Sender::new(Build { log: Vec::new(), result: image.map(Ok) });
        self.by_id.lock().insert(id.into(), build.clone());
        build
    }
}

impl Modal {
    pub(super) fn about_images(self: &Arc<Self>, rpc: &str, request: Value) -> Outcome {
        let Images { by_id, by_recipe, by_name } = &self.images;
        let name = text(&request["tag"]).trim_start_matches("main/");
        let unknown = || Code::NotFound.because("Image not found");
        Ok(match rpc {
            "ImageGetOrCreate" => {
                self.knows(&request["app_id"])?;
                if text(&request["builder_version"]).is_empty() {
                    return Err(Code::InvalidArgument.because("Invalid image builder version"));
                }
                let start = || {
                    let (id, modal, recipe) = (new_id("im"), self.clone(), request["image"].clone());
                    let build = self.images.add(&id, None);
                    tokio::spawn(async move {
                        let result = modal.run_build(&recipe, &build).await.map_err(|error| error.to_string());
                        build.send_modify(|build| build.result = Some(result));
                    });
                    id
                };
                let id = json!(by_recipe.lock().entry(request["image"].to_string()).or_insert_with(start));
                json!({ "result": self.images.build(&id)?.borrow().result(), "image_id": id })
            }
            "ImagePublish" => {
                self.images.get(&request["image_id"])?;
                by_name.lock().insert(name.into(), text(&request["image_id"]).into());
                request
            }
            "ImageGetByTag" => json!({ "image_id": by_name.lock().get(name).ok_or_else(unknown)? }),
            "ImageListTags" => {
                let all = by_name.lock().clone();
                let named = all.into_iter().filter(|(name, _)| name.starts_with(text(&request["tag_prefix"])));
                let item = |(name, id): (String, String)| (name.clone(), json!({ "tag": name, "image_id": id }));
                let (page, next) = self.page(named.map(item).collect(), &request)?;
                json!({ "items": page, "next_page_token": next, "environment_name": "main" })
            }
            "ImageNameDelete" => by_name.lock().remove(name).map(|_| json!({})).ok_or_else(unknown)?,
            "ImageDelete" => by_id.lock().remove(text(&request["image_id"])).map(|_| json!({})).ok_or_else(unknown)?,
            _ => return Err(Code::Unimplemented.because(format!("The emulator has no {rpc}"))),
        })
    }

    /// Every registry has every image, but for those with `no-such` in their names.
    async fn run_build(&self, recipe: &Value, build: &watch::Sender<Build>) -> io::Result<Image> {
        let log = |line: String| build.send_modify(|build| build.log.push(line));
        let mut image = match self.images.get(&recipe["base_images"][0]["image_id"]) {
            Ok(base) => Image { disk: Arc::new(base.disk.copy().await?), ..base },
            Err(_) if recipe["base_images"].is_array() => return Err(io::Error::other("The base image was not found")),
            Err(_) => Image {
                disk: Arc::new(Disk::new(&self.world, ROOT)?),
                entrypoint: Vec::from_iter(self.world.has_quirk("entrypoint").then(|| "false".into())),
            },
        };
        for (step, line) in strings(&recipe["dockerfile_commands"]).iter().enumerate() {
            log(format!("\n=> Step {step}: {line}\n"));
            match line.split_once(' ').unwrap_or_default() {
                ("FROM", name) if name.contains("no-such") => {
                    return Err(io::Error::other(format!("{name}: manifest unknown")));
                }
                ("ENTRYPOINT", argv) => image.entrypoint = serde_json::from_str(argv)?,
                ("RUN", script) => {
                    let machine = Machine::boot(&self.world, image.disk.clone(), None).await?;
                    let command = machine.command(["/bin/sh", "-c", script].map(Into::into).into());
                    let child = machine.spawn(Spawn { has_stdin: false, ..command }).await?;
                    child.output.for_each(async |(_, piece)| log(String::from_utf8_lossy(&piece).into())).await;
                    let status = child.exit.await;
                    if !status.success() {
                        return Err(io::Error::other(format!("Step {step} failed with {status}")));
                    }
                }
                _ => {}
            }
        }
        Ok(image)
    }

    pub(super) async fn follow_build(&self, request: &Value) -> Outcome<Reply> {
        let build = self.images.build(&request["image_id"])?.subscribe();
        let read = text(&request["last_entry_id"]).parse().unwrap_or(0);
        let entries = stream::unfold(Some((build, read)), async |state| {
            let (mut build, read): (_, usize) = state?;
            let (reply, is_last) = {
                let now = build.wait_for(|build| build.log.len() > read || build.result.is_some()).await.ok()?;
                match now.log.get(read) {
                    Some(data) => {
                        (json!({ "task_logs": [{ "data": data }], "entry_id": (read + 1).to_string() }), false)
                    }
                    None => (json!({ "result": now.result() }), true),
                }
            };
            Some((encode("ImageJoinStreamingResponse", &reply), (!is_last).then_some((build, read + 1))))
        });
        let patience = Duration::from_secs_f64(request["timeout"].as_f64().unwrap_or(55.0).clamp(0.0, 55.0));
        let most = if self.world.has_quirk("short-streams") { 1 } else { usize::MAX };
        Ok(replies(entries.take(most).take_until(tokio::time::sleep(patience))).await)
    }
}
