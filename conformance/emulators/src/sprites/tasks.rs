//! Tasks, which hold a sprite awake. They are served inside it, on `/.sprite/api.sock`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use crate::call::{Call, Reply, empty, json};
use crate::options::duration;
use crate::server::accepted;
use crate::world::World;

const LONGEST: Duration = Duration::from_secs(3600);

/// When each task ends or ended.
type Ends = Arc<Mutex<HashMap<String, Timestamp>>>;

pub(super) struct Tasks {
    ends: Ends,
    folder: TempDir,
    _server: AbortOnDropHandle<()>,
}

impl Tasks {
    pub(super) fn serve(world: &Arc<World>) -> io::Result<Self> {
        let (folder, ends) = (tempfile::tempdir_in(world.folder())?, Ends::default());
        let listener = UnixListener::bind(folder.path().join("api.sock"))?;
        let world = world.clone();
        let shared = ends.clone();
        let server = tokio::spawn(async move {
            loop {
                let (stream, _) = accepted(|| listener.accept()).await;
                let (world, ends) = (world.clone(), shared.clone());
                let service = service_fn(move |request| answer(world.clone(), ends.clone(), Call::from(request)));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        Ok(Self { ends, folder, _server: AbortOnDropHandle::new(server) })
    }

    pub(super) fn mount(&self) -> Vec<(PathBuf, String)> {
        vec![(self.folder.path().into(), "/.sprite".into())]
    }

    /// The last moment, up to `now`, at which a task held the sprite.
    pub(super) fn held_until(&self, now: Timestamp) -> Timestamp {
        self.ends.lock().values().copied().max().unwrap_or(Timestamp::UNIX_EPOCH).min(now)
    }
}

async fn answer(world: Arc<World>, ends: Ends, mut call: Call) -> Result<Reply, Infallible> {
    let (body, segments, now) = (call.json().await.unwrap_or_default(), call.head.segments(), world.now());
    let expire = body["expire"].as_u64().map(Duration::from_secs).or_else(|| duration(body["expire"].as_str()?).ok());
    let mut ends = ends.lock();
    Ok(match (call.head.method(), &segments.iter().map(String::as_str).collect::<Vec<_>>()[..], expire) {
        ("PUT", ["v1", "tasks", name], Some(expire)) if expire <= LONGEST => {
            ends.insert((*name).into(), now + expire);
            json(200, json!({ "name": name, "expires_at": now + expire }))
        }
        ("DELETE", ["v1", "tasks", name], _) => match ends.get_mut(*name).filter(|end| **end > now) {
            Some(end) => {
                *end = now;
                empty(204)
            }
            None => empty(404),
        },
        ("GET", ["v1", "tasks"], _) => {
            let live = ends.iter().filter(|(_, end)| **end > now);
            let live = live.map(|(name, end)| json!({ "name": name, "expires_at": end }));
            json(200, json!({ "tasks": live.collect::<Vec<_>>() }))
        }
        _ => empty(400),
    })
}
