//! The routes under `/_emulator/`, which give other programs what [`Emulator`](crate::Emulator) gives Rust.

use serde_json::json;

use crate::api::Api;
use crate::call::{Call, Reply, empty, json, reply};
use crate::options::duration;
use crate::world::World;

const USAGE: &str = "GET traffic, sandboxes, requests or log; DELETE sandboxes/ID; POST clock {\"advance\": \"2h\"}; \
                     POST faults {\"route\": \"POST /path\", \"fault\": \"lost_reply\"}\n";

pub(crate) async fn answer(world: &World, api: &dyn Api, call: Call) -> Reply {
    act(world, api, call).await.unwrap_or_else(|| reply(400, "text/plain", USAGE))
}

async fn act(world: &World, api: &dyn Api, mut call: Call) -> Option<Reply> {
    let (body, segments) = (call.json().await?, call.head.segments());
    match (call.head.method(), &segments.iter().map(String::as_str).collect::<Vec<_>>()[1..]) {
        ("GET", ["traffic"]) => return Some(json(200, json!(*world.traffic.lock()))),
        ("GET", ["requests"]) => return Some(json(200, json!(*world.recorded.lock()))),
        ("GET", ["log"]) => return Some(json(200, json!(*world.log.lock()))),
        ("GET", ["sandboxes"]) => return Some(json(200, json!(api.sandboxes()))),
        ("DELETE", ["sandboxes", id]) => api.vanish(id),
        ("POST", ["clock"]) => world.advance(duration(body["advance"].as_str()?).ok()?),
        ("POST", ["faults"]) => {
            world.faults.lock().script(body["route"].as_str()?, serde_json::from_value(body["fault"].clone()).ok()?);
        }
        _ => return None,
    }
    api.tick();
    Some(empty(204))
}
