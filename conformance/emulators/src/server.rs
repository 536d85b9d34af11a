//! Accepts connections, and stands between them and the vendor's API with latency, faults and counters.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::Request;
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use jiff::fmt::rfc2822::DateTimePrinter;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::api::Api;
use crate::call::{Call, Reply, reply, with_header};
use crate::world::{World, random_id};
use crate::{Fault, Recorded, control, tls};

const TICK: Duration = Duration::from_millis(100);

pub(crate) fn listen(
    tcp: std::net::TcpListener,
    unix: std::os::unix::net::UnixListener,
    world: Arc<World>,
    api: Arc<dyn Api>,
) -> io::Result<impl Future<Output = ()>> {
    tcp.set_nonblocking(true).and(unix.set_nonblocking(true))?;
    rustix::net::listen(&tcp, 4096)?;
    let tls = world.options.tls.then(|| tls::acceptor(&world.certificate())).transpose()?;
    let (tcp, unix, server) = (TcpListener::from_std(tcp)?, UnixListener::from_std(unix)?, Server { world, api });
    Ok(async move {
        let mut ticks = tokio::time::interval(TICK);
        loop {
            tokio::select! {
                Ok((stream, _)) = tcp.accept() => {
                    stream.set_nodelay(true).ok();
                    tokio::spawn(server.clone().serve_tcp(stream, tls.clone()));
                }
                Ok((stream, _)) = unix.accept() => drop(tokio::spawn(server.clone().serve(stream))),
                _ = ticks.tick() => server.api.tick(),
            }
        }
    })
}

/// Waits out a failure, as when descriptors are short.
pub(crate) async fn accepted<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(TICK).await,
        }
    }
}

#[derive(Clone)]
struct Server {
    world: Arc<World>,
    api: Arc<dyn Api>,
}

fn broken() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl Server {
    async fn serve_tcp(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        let Some(tls) = tls else { return self.serve(stream).await };
        if let Ok(stream) = tls.accept(stream).await {
            self.serve(stream).await;
        }
    }
    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        self.world.traffic.lock().connections += 1;
        let (reads, writes) = (self.world.clone(), self.world.clone());
        let stream =
            InspectReader::new(stream, move |bytes: &[u8]| reads.traffic.lock().bytes_in += bytes.len() as u64);
        let stream =
            InspectWriter::new(stream, move |bytes: &[u8]| writes.traffic.lock().bytes_out += bytes.len() as u64);
        let service = service_fn(|request| self.clone().exchange(request));
        let mut builder = Builder::new(TokioExecutor::new());
        // The fewest that the standard recommends.
        builder.http2().max_concurrent_streams(100);
        builder.http2().max_local_error_reset_streams(None).max_pending_accept_reset_streams(10_000);
        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await.ok();
    }

    /// An error closes the connection, or resets the HTTP/2 stream, with no reply.
    async fn exchange(self, request: Request<Incoming>) -> io::Result<Reply> {
        let route = format!("{} {}$", request.method(), request.uri().path());
        let mut call = Call::from(request);
        if call.head.0.uri.path().starts_with("/_emulator/") {
            return Ok(control::answer(&self.world, &*self.api, call).await);
        }
        self.world.log(format!("{} {}", call.head.method(), call.head.0.uri));
        let recorded = self.world.options.record.then(|| self.record(&mut call));
        // A vendor's API may refuse a request unread.
        if recorded.is_some() && call.head.header("content-length").is_some() {
            call.buffer().await?;
        }
        let fault = self.world.faults.lock().draw(&route);
        self.world.traffic.lock().requests += 1;
        self.world.traffic.lock().faults += u64::from(fault != Fault::None);
        if !self.world.options.latency.is_zero() {
            tokio::time::sleep(self.world.options.latency).await;
        }
        let reply = with_header(self.answer_with_fault(fault, call).await?, "x-request-id", &random_id(16));
        let date = DateTimePrinter::new().timestamp_to_rfc9110_string(&self.world.now());
        let reply = with_header(reply, "date", &date.unwrap_or_default());
        Ok(match recorded {
            Some(index) => self.record_reply(index, reply),
            None => reply,
        })
    }

    /// Returns the request's place among those recorded.
    fn record(&self, call: &mut Call) -> usize {
        let parts = &call.head.0;
        let headers = parts.headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap_or("").into()));
        let mut recorded = self.world.recorded.lock();
        let index = recorded.len();
        recorded.push(Recorded {
            method: parts.method.to_string(),
            path: parts.uri.path().into(),
            query: parts.uri.query().unwrap_or_default().into(),
            headers: headers.collect(),
            ..Recorded::default()
        });
        let world = self.world.clone();
        let body = std::mem::replace(&mut call.body, stream::empty().boxed());
        call.body = body.inspect_ok(move |piece| world.recorded.lock()[index].body.extend_from_slice(piece)).boxed();
        index
    }

    fn record_reply(&self, index: usize, reply: Reply) -> Reply {
        let content_type = reply.headers().get("content-type").and_then(|value| value.to_str().ok());
        let mut recorded = self.world.recorded.lock();
        recorded[index].status = reply.status().as_u16();
        recorded[index].reply_type = content_type.unwrap_or_default().into();
        let world = self.world.clone();
        let keep = move |frame: &Frame<Bytes>| {
            if let Some(piece) = frame.data_ref() {
                world.recorded.lock()[index].reply.extend_from_slice(piece);
            }
        };
        reply.map(|body| body.inspect_frame(keep).boxed_unsync())
    }

    /// In a task of its own, a request is carried out although its client goes away.
    async fn carry_out(&self, call: Call) -> io::Result<Reply> {
        self.api.tick();
        let (Ok(reply) | Err(reply)) = tokio::spawn(self.api.clone().answer(call)).await?;
        Ok(reply)
    }

    async fn answer_with_fault(&self, fault: Fault, mut call: Call) -> io::Result<Reply> {
        let balancer = |status| reply(status, "text/html", format!("<html><body><h1>{status}</h1></body></html>"));
        match fault {
            Fault::None => self.carry_out(call).await,
            Fault::RateLimited => call.bytes().await.map(|_| self.api.rate_limited(&call)),
            Fault::Unavailable => call.bytes().await.map(|_| balancer(503)),
            Fault::BadGateway => self.carry_out(call).await.map(|_| balancer(502)),
            Fault::LostReply => self.carry_out(call).await.and(Err(broken())),
            Fault::Late(delay) => {
                call.buffer().await?;
                let server = self.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    server.carry_out(call).await.map(drop)
                });
                Err(broken())
            }
            Fault::Cut(pieces) | Fault::Shortened(pieces) | Fault::Stalled(pieces) => {
                // A vendor's API that upgrades the connection does the cutting itself.
                call.head.0.extensions.insert(fault);
                let ending = match fault {
                    Fault::Cut(_) => stream::once(async {
                        // What came before must reach the client.
                        tokio::time::sleep(Duration::from_millis(2)).await;
                        Err(broken())
                    })
                    .boxed(),
                    Fault::Stalled(_) => stream::pending().boxed(),
                    _ => stream::empty().boxed(),
                };
                let reply = self.carry_out(call).await?;
                if reply.status().is_informational() {
                    return Ok(reply);
                }
                Ok(reply.map(|body| {
                    BodyExt::boxed_unsync(StreamBody::new(BodyStream::new(body).take(pieces).chain(ending)))
                }))
            }
        }
    }
}
