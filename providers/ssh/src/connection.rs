//! One logged-in connection, through whatever hops lead to the host.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use russh::client::{self, DisconnectReason, Handle};
use russh::keys::PublicKeyOrCertificate;
use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::process::Child;
use tokio::task::JoinHandle;

use crate::channel::into_stream;
use crate::route::Hop;
use crate::{host_keys, login};

const CONNECT_TIME: Duration = Duration::from_secs(20);
/// A proxy may have to start the machine first, and an agent may wait for a touch.
const LOGIN_TIME: Duration = Duration::from_secs(120);
/// After three unanswered probes, the connection counts as dead.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Checks the host's key, and notes whether it was the host that hung up.
pub(crate) struct HostCheck {
    hop: Hop,
    dismissed: Arc<AtomicBool>,
}

#[derive(Debug)]
pub(crate) struct Refusal(Error);

impl From<russh::Error> for Refusal {
    fn from(error: russh::Error) -> Self {
        Self(broken(error))
    }
}

pub(crate) fn broken(error: russh::Error) -> Error {
    Error::new(ErrorKind::Transport, "the SSH connection broke").with_source(error)
}

impl client::Handler for HostCheck {
    type Error = Refusal;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, Refusal> {
        host_keys::verify(&self.hop, shown).map(|()| true).map_err(Refusal)
    }

    async fn disconnected(&mut self, reason: DisconnectReason<Refusal>) -> Result<(), Refusal> {
        match reason {
            DisconnectReason::ReceivedDisconnect(_) => self.dismissed.store(true, Ordering::SeqCst),
            DisconnectReason::Error(error) => return Err(error),
        }
        Ok(())
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) struct Connection {
    pub(crate) session: Handle<HostCheck>,
    _jumps: Vec<Handle<HostCheck>>,
    _proxy: Option<Proxy>,
}

/// A `ProxyCommand`, and what it says on stderr.
struct Proxy {
    _child: Child,
    stderr_start: JoinHandle<Vec<u8>>,
}

impl Connection {
    pub(crate) async fn open(hops: &[Hop]) -> Result<Self> {
        let mut sessions = Vec::<Handle<HostCheck>>::new();
        let mut proxy = None;
        for hop in hops {
            let place = format!("{} ({} port {})", hop.alias, hop.hostname, hop.port);
            let unreachable = |why: String| Error::new(ErrorKind::Transport, format!("cannot reach {place}: {why}"));
            let stream: Box<dyn Stream> = match (sessions.last(), &hop.proxy_command) {
                (Some(jump), _) => {
                    let channel = jump.channel_open_direct_tcpip(&hop.hostname, hop.port.into(), "127.0.0.1", 0).await;
                    Box::new(into_stream(channel.map_err(|error| unreachable(format!("the jump host says: {error}")))?))
                }
                (None, Some(line)) => {
                    let (stream, started) = Proxy::start(line)?;
                    proxy = Some(started);
                    stream
                }
                (None, None) => Box::new(dial(hop).await.map_err(|error| unreachable(error.to_string()))?),
            };
            let slow =
                |_| Error::new(ErrorKind::Timeout, format!("{place} did not finish the login in {LOGIN_TIME:?}"));
            match tokio::time::timeout(LOGIN_TIME, shake_hands(hop, stream)).await.map_err(slow)? {
                Ok(session) => sessions.push(session),
                Err(error) if error.kind() == ErrorKind::Transport => {
                    return Err(unreachable(Proxy::explain(proxy, &error).await));
                }
                Err(error) => return Err(error),
            }
        }
        let session = sessions.pop().ok_or_else(|| Error::invalid("there is no host to connect to"))?;
        Ok(Self { session, _jumps: sessions, _proxy: proxy })
    }
}

async fn dial(hop: &Hop) -> std::io::Result<TcpStream> {
    let stream = tokio::time::timeout(CONNECT_TIME, TcpStream::connect((hop.hostname.as_str(), hop.port))).await??;
    stream.set_nodelay(true).map(|()| stream)
}

async fn shake_hands(hop: &Hop, stream: Box<dyn Stream>) -> Result<Handle<HostCheck>> {
    let mut config =
        client::Config { keepalive_interval: Some(KEEP_ALIVE), channel_buffer_size: 16, ..Default::default() };
    host_keys::prefer_known(hop, &mut config.preferred)?;
    let dismissed = Arc::new(AtomicBool::new(false));
    let check = HostCheck { hop: hop.clone(), dismissed: dismissed.clone() };
    let mut session = client::connect_stream(Arc::new(config), stream, check).await.map_err(|refusal| refusal.0)?;
    match login::log_in(&mut session, hop).await {
        // russh reports a connection that broke during the login as a refusal.
        Err(_) if session.is_closed() && !dismissed.load(Ordering::SeqCst) => Err(broken(russh::Error::Disconnect)),
        result => result.map(|()| session),
    }
}

impl Proxy {
    fn start(line: &str) -> Result<(Box<dyn Stream>, Self)> {
        let mut shell = tokio::process::Command::new("/bin/sh");
        // In a group of its own, it survives the Ctrl-C after which we still have work to save.
        shell.arg("-c").arg(format!("exec {line}")).process_group(0).kill_on_drop(true);
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = sandfan_process::spawn(&mut shell).context(|| "cannot run ProxyCommand")?;
        let (Some(stdin), Some(stdout), Some(mut stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::other("ProxyCommand has no pipes"));
        };
        let stderr_start = tokio::spawn(async move {
            let mut start = Vec::new();
            (&mut stderr).take(2000).read_to_end(&mut start).await.ok();
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await.ok();
            start
        });
        Ok((Box::new(tokio::io::join(stdout, stdin)), Self { _child: child, stderr_start }))
    }

    async fn explain(proxy: Option<Self>, error: &Error) -> String {
        if let Some(proxy) = proxy
            && let Ok(Ok(stderr)) = tokio::time::timeout(Duration::from_secs(1), proxy.stderr_start).await
            && !stderr.is_empty()
        {
            return format!("ProxyCommand says: {}", one_line(stderr, 600));
        }
        format!("{error:#}")
    }
}
