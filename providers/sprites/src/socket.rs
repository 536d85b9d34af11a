//! One exec session, on its WebSocket.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, Stream, StreamExt};
use sandfan_cloud::RemoteInput;
use sandfan_core::{Error, ErrorKind, Result, TerminalSize, async_trait};
use sandfan_http::{Duplex, Failure, Request};
use sandfan_process::{Frame, Resize};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use crate::machine::Sprite;

pub(crate) const PIECE: usize = 32 * 1024;
const MAX_MESSAGE: usize = 10 * 1024 * 1024;
const PING_EVERY: Duration = Duration::from_secs(5);
/// Pongs count as life, so a quiet command is never taken for a dead one.
const MAX_UNANSWERED: u32 = 3;
/// On a terminal, pings wait behind input that the command has not read. This allows it five minutes.
const MAX_UNANSWERED_BEHIND_INPUT: u32 = 60;
/// Ends the terminal of a client that has died, which would keep the sprite awake.
const TERMINAL_AFTER_DISCONNECT: &str = "30s";
/// This means for ever. The relay holds jobs, and ends by itself.
const RELAY_AFTER_DISCONNECT: &str = "0";
const GOODBYE_TIME: Duration = Duration::from_secs(2);

/// The first byte of a binary message, where there is no terminal.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const EXIT: u8 = 3;
const STDIN_END: u8 = 4;

type Socket = WebSocketStream<Box<dyn Duplex>>;

/// Upgrades `request`, which then shares its proxy, its CAs and its errors with every other.
pub(crate) async fn open(request: Request<'_>) -> Result<Socket, Failure> {
    let request = request.header("connection", "Upgrade").header("upgrade", "websocket");
    let request = request.header("sec-websocket-version", "13").header("sec-websocket-key", &generate_key());
    let config = WebSocketConfig::default().read_buffer_size(PIECE / 2).max_message_size(Some(MAX_MESSAGE));
    Ok(WebSocketStream::from_raw_socket(request.open().await?.upgrade().await?, Role::Client, Some(config)).await)
}

pub(crate) fn broken(error: tungstenite::Error) -> Error {
    Error::new(ErrorKind::Transport, "the connection to the sprite broke").with_source(error)
}

/// The sending half.
#[derive(Clone)]
pub(crate) struct Input(Arc<Sender>);

struct Sender {
    sink: Mutex<SplitSink<Socket, Message>>,
    is_terminal: bool,
    /// Bytes of stdin. A ping carries this count, so its pong says how far the server has read.
    sent: AtomicU64,
}

/// The receiving half.
pub(crate) struct Output {
    sprite: Sprite,
    messages: SplitStream<Socket>,
    input: Input,
    confirmed: u64,
    is_over: bool,
}

/// Starts `argv`, which must do nothing before it has input: the request may be repeated, and
/// early output can be lost. It goes in the URL, so it must be fixed text. No `env` is sent, since
/// that would replace the sprite's own.
pub(crate) async fn exec(sprite: &Sprite, argv: &[&str], terminal: Option<TerminalSize>) -> Result<(Input, Output)> {
    let request = sprite.service().get(&[&sprite.name, "exec"]);
    let request = argv.iter().fold(request, |request, word| request.query("cmd", word)).query("path", argv[0]);
    let after_disconnect = if terminal.is_some() { TERMINAL_AFTER_DISCONNECT } else { RELAY_AFTER_DISCONNECT };
    let mut request = request.query("stdin", "true").query("max_run_after_disconnect", after_disconnect);
    if let Some(TerminalSize { columns, rows }) = terminal {
        request = request.query("tty", "true").query("rows", rows.to_string()).query("cols", columns.to_string());
    }
    let (sink, messages) = match open(request).await {
        Ok(socket) => socket.split(),
        Err(failure) => return Err(sprite.diagnose(failure).await),
    };
    let input = Input(Arc::new(Sender { sink: sink.into(), is_terminal: terminal.is_some(), sent: 0.into() }));
    Ok((input.clone(), Output { sprite: sprite.clone(), messages, input, confirmed: 0, is_over: false }))
}

impl Input {
    /// A broken connection is for the receiving half to report.
    async fn send(&self, message: Message) -> bool {
        self.0.sink.lock().await.send(message).await.is_ok()
    }

    fn sent(&self) -> u64 {
        self.0.sent.load(Ordering::SeqCst)
    }

    /// It gives way to input that is being sent.
    async fn ping(self) {
        if let Ok(mut sink) = self.0.sink.try_lock() {
            let ping = sink.send(Message::Ping(self.sent().to_be_bytes().to_vec().into()));
            tokio::time::timeout(PING_EVERY, ping).await.ok();
        }
    }
}

#[async_trait]
impl RemoteInput for Input {
    async fn write(&self, piece: Bytes) -> Result<bool> {
        let head: &[u8] = if self.0.is_terminal { &[] } else { &[STDIN] };
        for part in piece.chunks(PIECE) {
            self.0.sent.fetch_add(part.len() as u64, Ordering::SeqCst);
            if !self.send(Message::binary([head, part].concat())).await {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn close(&self) -> Result<()> {
        if !self.0.is_terminal {
            self.send(Message::binary(vec![STDIN_END])).await;
        }
        Ok(())
    }

    /// The server's own close comes five seconds after an exit, and is not waited for.
    async fn leave(&self, has_ended: bool) -> Result<()> {
        let goodbye = async {
            if !has_ended {
                self.close().await.ok();
            }
            self.send(Message::Close(None)).await
        };
        tokio::time::timeout(GOODBYE_TIME, goodbye).await.ok();
        Ok(())
    }
}

#[async_trait]
impl Resize for Input {
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.send(json!({ "type": "resize", "cols": size.columns, "rows": size.rows }).to_string().into()).await;
        Ok(())
    }
}

impl Output {
    /// The next frame. After a close with no exit there is none, and the outcome is unknown.
    pub(crate) async fn next(&mut self) -> Result<Option<Frame>> {
        if self.is_over {
            return Ok(None);
        }
        match self.frame().await {
            Ok(frame) => {
                self.is_over = matches!(frame, None | Some(Frame::Exit(_)));
                Ok(frame)
            }
            Err(error) => Err(self.sprite.diagnose(error.into()).await),
        }
    }

    /// It pings only while it waits: a ping to a server that has finished could cost the output that is still on its way.
    async fn frame(&mut self) -> Result<Option<Frame>> {
        let mut unanswered = 0;
        loop {
            let Ok(message) = tokio::time::timeout(PING_EVERY, self.messages.next()).await else {
                unanswered += 1;
                let is_behind_input = self.input.0.is_terminal && self.input.sent() > self.confirmed.max(PIECE as u64);
                if unanswered > if is_behind_input { MAX_UNANSWERED_BEHIND_INPUT } else { MAX_UNANSWERED } {
                    return Err(Error::new(ErrorKind::Transport, "the sprite has stopped answering"));
                }
                tokio::spawn(self.input.clone().ping());
                continue;
            };
            unanswered = 0;
            match message.unwrap_or(Ok(Message::Close(None))).map_err(broken)? {
                Message::Binary(bytes) if self.input.0.is_terminal => return Ok(Some(Frame::Stdout(bytes))),
                Message::Binary(bytes) => match bytes[..] {
                    [STDOUT, ..] => return Ok(Some(Frame::Stdout(bytes.slice(1..)))),
                    [STDERR, ..] => return Ok(Some(Frame::Stderr(bytes.slice(1..)))),
                    [EXIT, code, ..] => return Ok(Some(Frame::Exit(code.into()))),
                    _ => {}
                },
                Message::Text(text) => {
                    let news: Value = serde_json::from_str(&text).unwrap_or_default();
                    if let Some(code) = news["exit_code"].as_i64().filter(|_| news["type"] == "exit") {
                        return Ok(Some(Frame::Exit(u8::try_from(code).map_or(137, Into::into))));
                    }
                }
                Message::Pong(count) => {
                    self.confirmed = count[..].try_into().map_or(self.confirmed, u64::from_be_bytes)
                }
                Message::Close(_) => return Ok(None),
                _ => {}
            }
        }
    }

    pub(crate) fn into_stream(self) -> impl Stream<Item = Result<Frame>> + Send + 'static {
        let next = async |mut output: Self| Ok(output.next().await?.map(|frame| (frame, output)));
        futures::stream::try_unfold(self, next)
    }
}
