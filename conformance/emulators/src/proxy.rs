//! Passes a request on to a server in a sandbox.

use std::io;

use futures::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::Request;
use hyper::body::Frame;
use hyper_util::rt::TokioIo;

use crate::call::{Call, Reply};
use crate::machine::Machine;

/// Splits the `PORT-NAME` that vendors put in a host's name.
pub(crate) fn port_and_name(label: &str) -> Option<(u16, &str)> {
    let (port, name) = label.split_once('-')?;
    Some((port.parse().ok()?, name))
}

/// Fails if nothing answers on that port.
pub(crate) async fn forward(machine: &Machine, port: u16, call: Call) -> io::Result<Reply> {
    let stream = TokioIo::new(machine.connect(port).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    let mut request = Request::from_parts(call.head.0, StreamBody::new(call.body.map_ok(Frame::data)));
    *request.version_mut() = hyper::Version::HTTP_11;
    let response = sender.send_request(request).await.map_err(io::Error::other)?;
    Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}
