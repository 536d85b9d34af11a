//! Commands, each on a WebSocket.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{BoxStream, SplitStream};
use futures::{FutureExt, SinkExt, StreamExt, stream};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio_tungstenite::tungstenite::Message;

use super::checkpoints::lines;
use super::socket::{Socket, upgrade};
use super::{Awake, Sprite, Sprites, bad_request, internal, not_found};
use crate::Fault;
use crate::call::{Answer, Head, reply};
use crate::machine::{Child, Pipe, Spawn, Terminal};
use crate::options::duration;

const MAX_URL: usize = 40_000;
const ATTACH_TIME: Duration = Duration::from_millis(10);
const SCROLLBACK: usize = 16 * 1024;
const LINGER: Duration = Duration::from_secs(5);
/// How much of an exec's output arrives whole.
const LOSSLESS: usize = 512 * 1024;
/// No piece of output is cut to less than this.
const SMALL_PIECE: usize = 256;

struct Session {
    awake: Awake,
    id: String,
    info: Value,
    /// Zero is for ever.
    after_disconnect: Duration,
    fault: Fault,
    merges_stderr: bool,
    omits_exit: bool,
}

impl Sprites {
    pub(super) async fn exec(&self, sprite: &Arc<Sprite>, head: &Head) -> Answer {
        if head.0.uri.query().unwrap_or_default().len() > MAX_URL {
            return Ok(reply(414, "text/plain", "URI Too Long"));
        }
        let ((accepted, socket), awake) = (upgrade(head)?, self.wake(sprite).await?);
        let (argv, is_terminal) = (head.queries("cmd"), head.query("tty").as_deref() == Some("true"));
        let after_disconnect = match head.query("max_run_after_disconnect").as_deref() {
            None => Duration::from_secs(if is_terminal { 0 } else { 10 }),
            Some("0") => Duration::ZERO,
            Some(text) => duration(text).map_err(bad_request)?,
        };
        let mut child = awake.machine.spawn(describe(&awake, head, is_terminal)).await.map_err(internal)?;
        if self.world.has_quirk("early-output") {
            child.output = cut_early_output(child.output).await;
        }
        if !is_terminal {
            child.output = thin_out(child.output);
        }
        // The listing of sessions shows command lines.
        self.world.log([argv.clone(), head.queries("env")].concat().join(" "));
        let number = self.next_session();
        let id = if self.world.has_quirk("numeric-ids") { json!(number) } else { json!(number.to_string()) };
        sprite.state.lock().sessions.insert(number.to_string(), child.pid);
        let session = Session {
            awake,
            id: number.to_string(),
            info: json!({ "type": "session_info", "session_id": id, "command": argv.join(" "), "tty": is_terminal, "is_owner": true }),
            after_disconnect,
            fault: head.0.extensions.get().copied().unwrap_or(Fault::None),
            merges_stderr: self.world.has_quirk("merged-stderr") && number.is_multiple_of(4),
            omits_exit: self.world.has_quirk("no-exit") && number.is_multiple_of(3),
        };
        tokio::spawn(socket.then(|socket| session.run(child, socket)));
        Ok(accepted)
    }

    pub(super) fn kill(&self, sprite: &Sprite, id: &str) -> Answer {
        let state = sprite.state.lock();
        let (Some(pid), Some(machine)) = (state.sessions.get(id), &state.machine) else {
            return Err(not_found("no such session"));
        };
        machine.signal(-pid, Signal::KILL);
        Ok(lines([json!({ "type": "killed", "pid": pid }), json!({ "type": "complete", "exit_code": 137 })]))
    }
}

/// A `dir` that does not exist is ignored, and any `env` replaces the usual one.
fn describe(awake: &Awake, head: &Head, is_terminal: bool) -> Spawn {
    let enter = ["/bin/sh", "-c", r#"cd "$0" 2>/dev/null; exec "$@""#, &head.query("dir").unwrap_or(".".into())]
        .map(String::from);
    let mut spawn = awake.machine.command([&enter[..], &head.queries("cmd")].concat());
    let env = head.queries("env");
    if !env.is_empty() {
        let pairs = env.iter().filter_map(|pair| pair.split_once('='));
        spawn.env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    }
    spawn.terminal = is_terminal.then(|| (head.number("rows", 24), head.number("cols", 80)));
    (spawn.has_stdin, spawn.own_session) = (head.query("stdin").as_deref() == Some("true"), true);
    spawn
}

/// The command starts before its socket is there, and only the scrollback is replayed, as stdout.
async fn cut_early_output(mut output: BoxStream<'static, (Pipe, Bytes)>) -> BoxStream<'static, (Pipe, Bytes)> {
    let early =
        output.by_ref().take_until(tokio::time::sleep(ATTACH_TIME)).map(|(_, bytes)| Vec::from(bytes)).concat().await;
    let kept = Bytes::copy_from_slice(&early[early.len().saturating_sub(SCROLLBACK)..]);
    stream::iter((!kept.is_empty()).then_some((Pipe::Stdout, kept))).chain(output).boxed()
}

/// Users report silent gaps from about 512 KB of output on, and three quarters missing at 4 MB.
fn thin_out(output: BoxStream<'static, (Pipe, Bytes)>) -> BoxStream<'static, (Pipe, Bytes)> {
    let mut total = 0;
    let thin = move |(pipe, bytes): (Pipe, Bytes)| {
        total += bytes.len();
        let kept = if total <= LOSSLESS { bytes.len() } else { SMALL_PIECE.max(bytes.len() / 7) };
        (pipe, bytes.slice(bytes.len().saturating_sub(kept)..))
    };
    output.map(thin).boxed()
}

impl Session {
    async fn run(self, child: Child, socket: Option<Socket>) {
        let Child { pid, mut stdin, mut output, terminal, exit } = child;
        let (exit, mut attached) = (exit.shared(), socket.map(StreamExt::split));
        let machine = self.awake.machine.clone();
        // Whatever an exec has started dies with it, in any session.
        let (reaper, has_ended) = (machine.clone(), exit.clone());
        tokio::spawn(has_ended.map(move |_| reaper.kill_tree(pid)));
        let mut has_exited = false;
        if let Some((sink, messages)) = &mut attached {
            // Both pipes are drained before the exit is told.
            let data = output.by_ref().map(|(pipe, bytes)| {
                match (terminal.is_some(), pipe == Pipe::Stderr && !self.merges_stderr) {
                    (true, _) => Message::Binary(bytes),
                    (false, is_stderr) => Message::binary([&[1 + u8::from(is_stderr)], &bytes[..]].concat()),
                }
            });
            let end = exit.clone().into_stream().filter_map(|status| {
                has_exited = true;
                std::future::ready((!self.omits_exit).then(|| exit_message(status, terminal.is_some())))
            });
            let most = match self.fault {
                Fault::Cut(most) | Fault::Shortened(most) | Fault::Stalled(most) => most,
                _ => usize::MAX,
            };
            let mut outgoing =
                stream::iter([self.info.to_string().into()]).chain(data).chain(end).take(most).map(Ok).boxed();
            tokio::select! {
                _ = sink.send_all(&mut outgoing) => {}
                () = listen(messages, &mut stdin, terminal.as_ref()) => {}
                () = self.awake.machine.off.cancelled() => {}
            }
        }
        let (Self { awake, id, after_disconnect, fault, omits_exit, .. }, is_told) = (self, has_exited);
        let lingers = is_told && !omits_exit && awake.world.has_quirk("linger");
        let off = machine.off.clone();
        tokio::spawn(async move {
            let (mut sink, messages) = attached?;
            match fault {
                Fault::Cut(_) => return None,
                Fault::Stalled(_) => off.cancelled().await,
                _ if lingers => tokio::time::sleep(LINGER).await,
                _ => {}
            }
            sink.send(Message::Close(None)).await.ok()?;
            // Unread input would make the close a reset.
            let drain = messages.take_while(|message| std::future::ready(message.is_ok())).count();
            tokio::time::timeout(LINGER, drain).await.ok()
        });
        let sprite = awake.sprite.clone();
        let _awake = awake.world.has_quirk("detached-awake").then_some(awake);
        // With no client the command runs on, its stdin open and its output unread by anyone.
        let mut rest = std::pin::pin!(output.count().then(|_| exit));
        let limit = if after_disconnect.is_zero() { Duration::MAX } else { after_disconnect };
        if !is_told && tokio::time::timeout(limit, &mut rest).await.is_err() {
            machine.kill_tree(pid);
        }
        sprite.state.lock().sessions.remove(&id);
    }
}

fn exit_message(status: ExitStatus, is_terminal: bool) -> Message {
    let code = status.code().unwrap_or(128 + status.signal().unwrap_or(9));
    if is_terminal {
        json!({ "type": "exit", "exit_code": code }).to_string().into()
    } else {
        Message::binary(vec![3, code as u8])
    }
}

/// Acts on the client's messages until it leaves. While the command does not read, neither does this.
async fn listen(messages: &mut SplitStream<Socket>, stdin: &mut Option<Sender>, terminal: Option<&Terminal>) {
    while let Some(Ok(message)) = messages.next().await {
        let input = match (&message, terminal) {
            (Message::Binary(bytes), Some(_)) => &bytes[..],
            (Message::Binary(bytes), None) if bytes.first() == Some(&0) => &bytes[1..],
            (Message::Binary(bytes), None) if bytes.first() == Some(&4) => {
                *stdin = None;
                continue;
            }
            (Message::Text(text), Some(terminal)) => {
                let order: Value = serde_json::from_str(text).unwrap_or_default();
                if order["type"] == "resize"
                    && let (Some(rows), Some(columns)) = (order["rows"].as_u64(), order["cols"].as_u64())
                {
                    terminal.resize((rows as u16, columns as u16));
                }
                continue;
            }
            (Message::Close(_), _) => return,
            _ => continue,
        };
        if let Some(stdin) = stdin {
            stdin.write_all(input).await.ok();
        }
    }
}
