//! The command router. It has no call that signals a command, and keeps all output.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::sync::{Mutex, watch};

use super::grpc::{Code, Outcome, Requests, replies};
use super::images::Image;
use super::protobuf::{bytes, delimited, entries, items, number, text};
use super::sandboxes::Vm;
use super::{Modal, new_id};
use crate::call::{Reply, strings};
use crate::machine::Pipe;

const MAX_ARGUMENTS: usize = 131_072;
/// How long a command can be picked up after its end.
const REMEMBERED: Duration = Duration::from_secs(600);

pub(super) struct Exec {
    /// Closed when it is `None`.
    stdin: Mutex<Option<Sender>>,
    /// How many bytes it has taken, and whether it is closed.
    taken: watch::Sender<(u64, bool)>,
    outputs: [watch::Sender<Output>; 2],
    /// With whether the whole task was ending.
    exit: watch::Sender<Option<(ExitStatus, bool)>>,
}

#[derive(Default)]
struct Output {
    /// Each with the offset of its end.
    pieces: Vec<(u64, Bytes)>,
    has_ended: bool,
}

impl Vm {
    pub(super) fn exec(&self, request: &Value) -> Outcome<Arc<Exec>> {
        self.machine()?;
        let found =
            self.execs.lock().get(text(&request["exec_id"])).cloned().filter(|_| request["task_id"] == *self.task);
        found.ok_or_else(|| Code::NotFound.because("Exec not found"))
    }
}

impl Exec {
    pub(super) async fn read(&self, request: &Value) -> Outcome<Reply> {
        let output = self.outputs.get(number(&request["file_descriptor"]) as usize);
        let output = output.ok_or_else(|| Code::InvalidArgument.because("Invalid file descriptor"))?.subscribe();
        let messages = stream::unfold((output, number(&request["offset"])), async |(mut output, offset)| {
            let mut message = Vec::new();
            let end = {
                let has_news = |now: &Output| now.has_ended || now.pieces.last().is_some_and(|(end, _)| *end > offset);
                let now = output.wait_for(has_news).await.ok()?;
                let (end, piece) = now.pieces.get(now.pieces.partition_point(|(end, _)| *end <= offset))?;
                delimited(1, &piece[piece.len() - (end - offset) as usize..], &mut message);
                *end
            };
            Some((message, (output, end)))
        });
        Ok(replies(messages).await)
    }

    /// Bytes that it has had already are dropped.
    async fn write(&self, offset: u64, data: &[u8], eof: bool) -> Outcome<()> {
        let mut stdin = self.stdin.lock().await;
        let taken = self.taken.borrow().0;
        let seen =
            taken.checked_sub(offset).ok_or_else(|| Code::FailedPrecondition.because("Offset is past the end"))?;
        let fresh = data.get(seen as usize..).unwrap_or_default();
        if !fresh.is_empty() {
            let closed = || Code::FailedPrecondition.because("Stdin is closed");
            stdin.as_mut().ok_or_else(closed)?.write_all(fresh).await.map_err(|_| closed())?;
        }
        if eof {
            *stdin = None;
        }
        self.taken.send_modify(|taken| *taken = (taken.0 + fresh.len() as u64, stdin.is_none()));
        Ok(())
    }

    fn status(&self) -> Value {
        let Some((status, is_shutdown)) = *self.exit.borrow() else { return json!({}) };
        json!({ "code": status.code(), "signal": status.signal(), "stop_reason": is_shutdown.then_some(1) })
    }
}

impl Modal {
    pub(super) async fn route(&self, rpc: &str, vm: &Arc<Vm>, request: Value, mut rest: Requests) -> Outcome {
        Ok(match rpc {
            "TaskExecStart" => self.start(vm, &request).await.map(|()| json!({}))?,
            "TaskExecStdinWrite" => {
                let exec = vm.exec(&request)?;
                exec.write(number(&request["offset"]), &bytes(&request["data"]), request["eof"] == true).await?;
                json!({})
            }
            "TaskExecStdinWriteStream" => {
                let (exec, mut offset) = (vm.exec(&request["start"])?, number(&request["start"]["offset"]));
                if offset != exec.taken.borrow().0 {
                    return Err(Code::FailedPrecondition.because("The offset is not the count so far"));
                }
                while !exec.taken.borrow().1 {
                    let message = rest.next().await?;
                    let data = bytes(&message["data"]);
                    exec.write(offset, &data, message["end"].is_object()).await?;
                    offset += data.len() as u64;
                }
                rest.finish().await;
                json!({})
            }
            "TaskExecStdinStatus" => {
                let (count, is_closed) = *vm.exec(&request)?.taken.borrow();
                json!({ "num_bytes_written": count, "closed": is_closed })
            }
            "TaskExecPoll" => vm.exec(&request)?.status(),
            "TaskExecWait" => {
                let exec = vm.exec(&request)?;
                exec.exit.subscribe().wait_for(Option::is_some).await.ok();
                exec.status()
            }
            "TaskSnapshotFilesystem" => {
                if !request["ttl_seconds"].as_i64().is_some_and(|seconds| seconds > 0 || seconds == -1) {
                    return Err(Code::InvalidArgument.because("ttl_seconds is required"));
                }
                let (key, mut snapshots) = (text(&request["snapshot_id"]), vm.snapshots.lock().await);
                if !snapshots.contains_key(key) {
                    let (id, disk) = (new_id("im"), Arc::new(vm.machine()?.disk.copy().await?));
                    self.images.add(&id, Some(Image { disk, ..vm.image.clone() }));
                    snapshots.insert(key.into(), id);
                }
                json!({ "image_id": snapshots[key] })
            }
            _ => return Err(Code::Unimplemented.because(format!("The emulator has no {rpc}"))),
        })
    }

    async fn start(&self, vm: &Arc<Vm>, request: &Value) -> Outcome<()> {
        let (_turn, machine, argv) = (vm.snapshots.lock().await, vm.machine()?, strings(&request["command_args"]));
        if vm.exec(request).is_ok() {
            return Ok(());
        } else if argv.is_empty() || argv.iter().map(String::len).sum::<usize>() > MAX_ARGUMENTS {
            return Err(Code::InvalidArgument.because("The command is empty or too long"));
        }
        let mut spawn = vm.command(&machine, argv);
        spawn.cwd = request["workdir"].as_str().unwrap_or("/").into();
        spawn.env.extend(entries(&request["env"]));
        for source in items(&request["secret_sources"]) {
            spawn.env.extend(entries(&source["env"]["contents"]));
        }
        let sources = items(&request["secret_sources"]).iter().filter_map(|source| source.get("secret_id"));
        for secret in items(&request["secret_ids"]).iter().chain(sources) {
            spawn.env.extend(self.variables_of(secret)?);
        }
        let child = machine.spawn(spawn).await.map_err(|error| Code::InvalidArgument.because(error.to_string()))?;
        let (taken, outputs, exit) = Default::default();
        let exec = Arc::new(Exec { stdin: Mutex::new(child.stdin), taken, outputs, exit });
        let id = text(&request["exec_id"]).to_owned();
        vm.execs.lock().insert(id.clone(), exec.clone());

        let (stdout, stderr) = (number(&request["stdout_config"]), number(&request["stderr_config"]));
        let (timeout, vm) = (request["timeout_secs"].as_u64().filter(|&seconds| seconds > 0), vm.clone());
        let (pid, output, mut exit) = (child.pid, child.output, child.exit);
        tokio::spawn(async move {
            let keep = async {
                let keep_piece = async |(pipe, piece): (Pipe, Bytes)| {
                    let index = match pipe {
                        Pipe::Stdout if stdout == 1 => 0,
                        Pipe::Stderr if stderr > 0 => usize::from(stderr == 1),
                        _ => return,
                    };
                    exec.outputs[index].send_modify(|Output { pieces, .. }| {
                        pieces.push((pieces.last().map_or(0, |(end, _)| *end) + piece.len() as u64, piece));
                    });
                };
                output.for_each(keep_piece).await;
                exec.outputs.iter().for_each(|output| output.send_modify(|output| output.has_ended = true));
            };
            let wait = async {
                let limit = Duration::from_secs(timeout.unwrap_or(u32::MAX.into()));
                let status = match tokio::time::timeout(limit, &mut exit).await {
                    Ok(status) => status,
                    Err(_) => {
                        machine.signal(pid, Signal::KILL);
                        exit.await
                    }
                };
                exec.exit.send_replace(Some((status, vm.has_ended() || machine.disk.has_oom_kill())));
                exec.stdin.lock().await.take();
            };
            tokio::join!(keep, wait);
            let off = machine.off.clone();
            drop((machine, exec));
            off.run_until_cancelled(tokio::time::sleep(REMEMBERED)).await;
            vm.execs.lock().remove(&id);
        });
        Ok(())
    }
}
