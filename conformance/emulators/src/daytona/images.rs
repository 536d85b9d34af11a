//! Images. Whatever its name, one from a registry has the host's programs.
//!
//! Two names are special: `missing` cannot be imported, and the first sandbox from `wedged` never starts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Daytona, Vm, bad_request, error, internal, not_found};
use crate::call::{Answer, Head, empty, json, merged};
use crate::machine::Disk;
use crate::world::{World, random_id};

const BUILD_TIME: Duration = Duration::from_millis(100);
/// A sandbox may name one of these, but an image may not.
const REGION_GROUPS: [&str; 3] = ["earth", "us", "us-east"];

#[derive(Clone)]
pub(super) struct Image {
    id: String,
    name: Option<String>,
    reference: String,
    created: Timestamp,
    /// What a capture saved.
    pub(super) disk: Option<Arc<Disk>>,
    has_wedged: Arc<AtomicBool>,
}

impl Image {
    fn new(name: Option<&str>, reference: &str, created: Timestamp) -> Self {
        let (id, name, has_wedged) = (format!("img_{}", random_id(20)), name.map(Into::into), Arc::default());
        Self { id, name, reference: reference.into(), created, disk: None, has_wedged }
    }

    pub(super) fn platform_default(world: &World) -> Self {
        Self::new(Some("daytona-base"), "", world.now() - BUILD_TIME)
    }

    pub(super) fn wedges_a_start(&self) -> bool {
        self.reference.starts_with("wedged:") && !self.has_wedged.swap(true, Ordering::SeqCst)
    }

    fn is_called(&self, name: &str) -> bool {
        self.id == name || self.name.as_deref() == Some(name)
    }

    fn status(&self, now: Timestamp) -> &'static str {
        if now < self.created + BUILD_TIME {
            "building"
        } else if self.reference.starts_with("missing:") {
            "failed"
        } else {
            "ready"
        }
    }

    fn describe(&self, now: Timestamp) -> Value {
        json!({
            "id": self.id, "name": self.name, "status": self.status(now), "anonymous": self.name.is_none(), "class": "linux",
            "created_at": self.created, "updated_at": self.created, "default": false, "deprecated": false,
            "format_outdated": false, "format_version": 1, "platform": false, "region_id": "earth", "region_ids": ["earth"],
            "origin": if self.disk.is_some() { "capture" } else { "registry" },
            "retention": if self.name.is_some() { "permanent" } else { "idle" },
            "error": (self.status(now) == "failed").then_some("manifest unknown"),
        })
    }
}

impl Daytona {
    fn find_image(&self, name: &str) -> Answer<Image> {
        let found = self.images.lock().iter().find(|image| image.is_called(name)).cloned();
        found.ok_or_else(|| not_found(format!("image `{name}` not found")))
    }

    /// An image that a sandbox can start from.
    pub(super) fn image(&self, name: &str) -> Answer<Image> {
        let image = Some(self.find_image(name)?).filter(|image| image.status(self.world.now()) == "ready");
        image.ok_or_else(|| error(409, "CONFLICT", format!("image `{name}` is not ready")))
    }

    fn add(&self, image: Image) -> Answer {
        let (mut images, id) = (self.images.lock(), image.id.clone());
        if image.name.as_ref().is_some_and(|name| images.iter().any(|known| known.is_called(name))) {
            return Err(error(409, "IMAGE_NAME_TAKEN", "an image has that name"));
        }
        images.push(image);
        Ok(json(202, json!({ "id": id, "status": "pending" })))
    }

    pub(super) async fn capture(&self, vm: &Vm, body: &Value) -> Answer {
        let disk = vm.life().disk.ok_or_else(|| error(409, "SANDBOX_NOT_RUNNING", "the sandbox has no disk"))?;
        let disk = disk.copy().await.map_err(internal)?;
        self.add(Image { disk: Some(Arc::new(disk)), ..Image::new(body["name"].as_str(), "", self.world.now()) })
    }

    pub(super) async fn images(&self, method: &str, path: &[&str], head: &Head, body: &Value) -> Answer {
        match (method, path) {
            ("POST", []) => {
                self.check_wallet()?;
                if let Some(group) = body["region_id"].as_str().filter(|region| REGION_GROUPS.contains(region)) {
                    return Err(bad_request(format!("`{group}` is a group of regions")));
                }
                let (Some("registry"), Some(reference)) =
                    (body["source"]["type"].as_str(), body["source"]["ref"].as_str())
                else {
                    return Err(bad_request("the emulator imports only from a registry"));
                };
                self.add(Image::new(body["name"].as_str(), reference, self.world.now()))
            }
            ("GET", []) if !self.world.has_quirk("no-search") => Err(error(410, "GONE", "use /images/search")),
            ("GET", ["search"]) if self.world.has_quirk("no-search") => {
                Err(error(501, "SEARCH_NOT_CONFIGURED", "search is not configured"))
            }
            ("GET", [] | ["search"]) => {
                let entry = |image: &Image| {
                    (image.id.clone(), merged(image.describe(self.world.now()), json!({ "cursor": image.id })))
                };
                let entries = self.images.lock().iter().map(entry).collect();
                Ok(json(200, self.page("images", entries, head)?))
            }
            ("GET", [name]) => {
                let image = self.find_image(name)?;
                if head.query("wait").is_some() && image.status(self.world.now()) == "building" {
                    tokio::time::sleep(BUILD_TIME).await;
                }
                Ok(json(200, image.describe(self.world.now())))
            }
            ("DELETE", [name]) => {
                self.find_image(name)?;
                self.images.lock().retain(|image| !image.is_called(name));
                Ok(empty(204))
            }
            _ => Err(not_found("no such route")),
        }
    }
}
