//! Checkpoints. Their calls answer 200, and say in a stream of JSON lines whether they worked.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Sprite, Sprites, not_found};
use crate::call::{Answer, Reply, json, streamed};
use crate::machine::Disk;

/// How long after its answer a restore restarts the sprite.
const RESTART_DELAY: Duration = Duration::from_millis(300);

pub(super) struct Checkpoint {
    comment: Value,
    created: Timestamp,
    disk: Arc<Disk>,
}

pub(super) fn lines<const N: usize>(lines: [Value; N]) -> Reply {
    streamed("application/x-ndjson", futures::stream::iter(lines.map(|line| Ok(format!("{line}\n").into()))))
}

impl Sprites {
    fn report(&self, doing: &str, outcome: Result<String, String>) -> Reply {
        let time = self.world.now();
        let last = match outcome {
            Ok(words) => json!({ "type": "complete", "data": words, "time": time }),
            Err(why) => json!({ "type": "error", "error": why, "time": time }),
        };
        lines([json!({ "type": "info", "data": doing, "time": time }), last])
    }

    pub(super) async fn checkpoint(&self, sprite: &Sprite, body: &Value) -> Answer {
        let disk = sprite.state.lock().disk.clone().ok_or_else(|| not_found("sprite not found"))?;
        let outcome = disk.copy().await.map_err(|why| why.to_string()).map(|disk| {
            let mut state = sprite.state.lock();
            let comment = body["comment"].clone();
            state.checkpoints.push(Checkpoint { comment, created: self.world.now(), disk: disk.into() });
            format!("Checkpoint v{} created", state.checkpoints.len())
        });
        Ok(self.report("Creating checkpoint...", outcome))
    }

    pub(super) fn checkpoints(&self, sprite: &Sprite) -> Reply {
        let state = sprite.state.lock();
        let entry = |(number, saved): (usize, &Checkpoint)| json!({ "id": format!("v{number}"), "create_time": saved.created, "comment": saved.comment });
        let current = json!({ "id": "Current", "create_time": self.world.now() });
        json(200, [current].into_iter().chain((1..).zip(&state.checkpoints).map(entry)).collect())
    }

    pub(super) async fn restore(&self, sprite: Arc<Sprite>, id: &str) -> Answer {
        let index = id.strip_prefix('v').and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
        let saved = index.and_then(|index| Some(sprite.state.lock().checkpoints.get(index)?.disk.clone()));
        let disk = match saved {
            Some(saved) => saved.copy().await.map_err(|why| why.to_string()),
            None => Err(format!("checkpoint {id} not found")),
        };
        let outcome = disk.map(|mut disk| {
            disk.extras = sprite.tasks.mount();
            tokio::spawn(async move {
                tokio::time::sleep(RESTART_DELAY).await;
                let _turn = sprite.waking.lock().await;
                let mut state = sprite.state.lock();
                state.switch_off();
                state.disk = state.disk.is_some().then(|| disk.into());
            });
            format!("Restored to {id}")
        });
        Ok(self.report("Restoring checkpoint...", outcome))
    }
}
