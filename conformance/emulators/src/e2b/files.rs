//! envd's `/files`.

use std::io;

use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::{Vm, error};
use crate::call::{Answer, Call, Reply, reply, streamed};

/// A relative path, like one with `~`, starts at the home folder.
pub(super) fn resolve(vm: &Vm, path: &str) -> String {
    match path.strip_prefix('~').map_or(path, |rest| rest.trim_start_matches('/')) {
        path if path.starts_with('/') => path.into(),
        path => format!("{}/{path}", vm.machine.disk.user.home),
    }
}

fn refuse(path: &str, why: &io::Error) -> Reply {
    match why.kind() {
        io::ErrorKind::NotFound => error(404, format!("path '{path}' does not exist")),
        io::ErrorKind::IsADirectory => error(400, format!("path '{path}' is a directory")),
        io::ErrorKind::StorageFull => error(507, "not enough disk space available"),
        _ => error(500, format!("error with file '{path}': {why}")),
    }
}

pub(super) async fn download(vm: &Vm, call: Call) -> Answer {
    let path = resolve(vm, &call.head.query("path").unwrap_or_default());
    let file = vm.machine.open(&path).await.map_err(|why| refuse(&path, &why))?;
    Ok(streamed("application/octet-stream", ReaderStream::with_capacity(file, 64 * 1024)))
}

pub(super) async fn upload(vm: &Vm, call: Call) -> Answer {
    let path = call.head.query("path");
    let (path, content) = if call.head.header("content-type") == Some("application/octet-stream") {
        (path, call.body)
    } else {
        let part = call.form_file().await.ok_or_else(|| error(400, "error parsing multipart form"))?;
        (path.or(part.file_name().map(Into::into)), part.map_err(io::Error::other).boxed())
    };
    let path = resolve(vm, &path.ok_or_else(|| error(400, "path query parameter is required"))?);
    vm.machine.write(&path, content).await.map_err(|why| refuse(&path, &why))?;
    let written = json!([{ "name": path.rsplit('/').next(), "path": path, "type": "file" }]);
    Ok(reply(200, "text/plain; charset=utf-8", written.to_string()))
}
