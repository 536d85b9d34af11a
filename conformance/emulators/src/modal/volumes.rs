//! Volumes, each a folder on the host.

use std::fs;

use futures::stream;
use serde_json::{Value, json};

use super::Modal;
use super::grpc::{Code, Outcome, replies};
use super::protobuf::{encode, number, text};
use crate::call::Reply;

impl Modal {
    /// The one that the account starts with has no metadata of its own.
    fn metadata(&self, name: &str, id: &str) -> Value {
        let first = || json!({ "version": 1, "name": name, "creation_info": { "created_at": 1.0 } });
        self.volumes.lock().get(id).cloned().unwrap_or_else(first)
    }

    /// One message for each file, and so none for an empty volume.
    pub(super) async fn list_files(&self, request: &Value) -> Outcome<Reply> {
        let id = &request["volume_id"];
        self.knows(id)?;
        if self.metadata("", text(id))["version"] != 2 || !["", "/"].contains(&text(&request["path"])) {
            return Err(Code::Unimplemented.because("The emulator lists only the top of a v2 volume"));
        }
        let describe = |entry: fs::DirEntry| {
            let about = entry.metadata().ok()?;
            let path = entry.file_name().into_string().ok()?;
            let file = json!({ "path": path, "type": 1 + u8::from(about.is_dir()), "size": about.len() });
            Some(encode("VolumeListFiles2Response", &json!({ "entries": [file] })))
        };
        let entries = fs::read_dir(self.world.folder().join(text(id))).into_iter().flatten().flatten();
        let messages = Vec::from_iter(entries.filter_map(describe));
        Ok(replies(stream::iter(messages)).await)
    }

    pub(super) fn about_volumes(&self, rpc: &str, request: &Value) -> Outcome {
        let (id, folder) = (&request["volume_id"], self.world.folder().join(text(&request["volume_id"])));
        Ok(match rpc {
            "VolumeGetOrCreate" => {
                let name = &request["deployment_name"];
                let (id, is_new) = self.get_or_create("vo", name, request)?;
                let created = json!({ "created_at": self.world.now().as_duration().as_secs_f64() });
                let new =
                    json!({ "version": number(&request["version"]).max(1), "name": name, "creation_info": created });
                self.volumes.lock().extend(is_new.then(|| (id.clone(), new)));
                let metadata = self.metadata(text(name), &id);
                json!({ "volume_id": id, "version": metadata["version"], "metadata": metadata })
            }
            "VolumeList" => {
                let (names, page) = (self.names.lock().clone(), &request["pagination"]);
                let created =
                    |item: &Value| item["metadata"]["creation_info"]["created_at"].as_f64().unwrap_or_default();
                // A time that is left out is 1970, before which there are none.
                let before = page["created_before"].as_f64().unwrap_or_default();
                let volumes = names.iter().filter(|((prefix, _), _)| *prefix == "vo");
                let item = |name, id| json!({ "label": name, "volume_id": id, "metadata": self.metadata(name, id) });
                let items = volumes.map(|((_, name), id)| item(name.as_str(), id.as_str()));
                let mut items = Vec::from_iter(items.filter(|item| created(item) < before));
                items.sort_by(|one, other| created(other).total_cmp(&created(one)));
                items.truncate(page["max_objects"].as_u64().filter(|&most| most > 0).unwrap_or(100) as usize);
                json!({ "items": items, "environment_name": "main" })
            }
            "VolumeDelete" => {
                self.knows(id)?;
                self.names.lock().retain(|_, known| known != id);
                fs::remove_dir_all(folder).ok();
                json!({})
            }
            _ => return Err(Code::Unimplemented.because(format!("The emulator has no {rpc}"))),
        })
    }
}
