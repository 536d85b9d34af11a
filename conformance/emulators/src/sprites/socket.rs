//! WebSockets, and the TCP tunnel that is one.

use std::sync::Arc;

use futures::{SinkExt, StreamExt};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_util::io::ReaderStream;

use super::{Sprite, Sprites, bad_request};
use crate::call::{Answer, Head, Reply, empty, with_header};

pub(super) type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// Returns the 101, and the socket to come. There is none if the 101 never arrives.
pub(super) fn upgrade(head: &Head) -> Answer<(Reply, impl Future<Output = Option<Socket>> + use<>)> {
    let asked = head.header("sec-websocket-key").zip(head.0.extensions.get::<OnUpgrade>().cloned());
    let (key, upgraded) = asked.ok_or_else(|| bad_request("this route needs a WebSocket upgrade"))?;
    let reply = with_header(with_header(empty(101), "upgrade", "websocket"), "connection", "Upgrade");
    let socket = async move {
        let config = WebSocketConfig::default().read_buffer_size(16 * 1024);
        Some(WebSocketStream::from_raw_socket(TokioIo::new(upgraded.await.ok()?), Role::Server, Some(config)).await)
    };
    Ok((with_header(reply, "sec-websocket-accept", &derive_accept_key(key.as_bytes())), socket))
}

impl Sprites {
    pub(super) async fn tunnel(&self, sprite: &Arc<Sprite>, head: &Head) -> Answer {
        let ((reply, socket), awake) = (upgrade(head)?, self.wake(sprite).await?);
        tokio::spawn(async move {
            let (mut sink, mut messages) = socket.await?.split();
            let target: Value = serde_json::from_slice(&messages.next().await?.ok()?.into_data()).ok()?;
            let port = u16::try_from(target["port"].as_u64().filter(|_| target["host"] == "localhost")?).ok()?;
            let (reader, mut writer) = awake.machine.connect(port).await.ok()?.into_split();
            let greeting = json!({ "status": "connected", "target": format!("localhost:{port}") });
            sink.send(greeting.to_string().into()).await.ok()?;
            let inward = async {
                while let Some(Ok(message)) = messages.next().await {
                    if message.is_binary() {
                        writer.write_all(&message.into_data()).await.ok()?;
                    }
                }
                Some(())
            };
            let outward = ReaderStream::new(reader).map(|piece| Ok(Message::Binary(piece?))).forward(sink);
            tokio::select! { _ = inward => {}, _ = outward => {} }
            Some(awake)
        });
        Ok(reply)
    }
}
