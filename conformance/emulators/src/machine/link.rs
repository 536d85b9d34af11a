//! Packets of JSON and descriptors, to and from the guest.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown, SocketType,
};
use serde_json::Value;
use tokio::io::Interest;
use tokio::net::UnixStream;

const MAX_DESCRIPTORS: usize = 4;

/// Our end of a socket pair.
pub(super) struct Link(OwnedFd);

/// The answers to one request.
pub(super) struct Answers(UnixStream);

#[cfg(target_os = "linux")]
fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, rustix::net::SocketFlags::CLOEXEC, None)?)
}

#[cfg(not(target_os = "linux"))]
fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let _ = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Err(io::ErrorKind::Unsupported.into())
}

/// Another thread may start a program at any moment, which must not inherit what we receive.
#[cfg(target_os = "linux")]
const RECEIVE: RecvFlags = RecvFlags::CMSG_CLOEXEC;
#[cfg(not(target_os = "linux"))]
const RECEIVE: RecvFlags = RecvFlags::empty();

impl Link {
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        pair().map(|(near, far)| (Self(near), far))
    }

    /// The guest never waits for anything else, so this blocks for a moment at most.
    fn send(&self, request: &Value, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        let packet = request.to_string();
        rustix::net::sendmsg(&self.0, &[IoSlice::new(packet.as_bytes())], &mut ancillary, SendFlags::empty())?;
        Ok(())
    }

    /// Sends a request that has no answer.
    pub(super) fn tell(&self, request: &Value) {
        self.send(request, &[]).ok();
    }

    pub(super) fn ask(&self, request: &Value, descriptors: &[BorrowedFd<'_>]) -> io::Result<Answers> {
        let (near, far) = pair()?;
        self.send(request, &[&[far.as_fd()], descriptors].concat())?;
        let near = std::os::unix::net::UnixStream::from(near);
        near.set_nonblocking(true)?;
        UnixStream::from_std(near).map(Answers)
    }

    pub(super) async fn ask_for_descriptor(&self, request: &Value) -> io::Result<OwnedFd> {
        self.ask(request, &[])?.next().await?.1.pop().ok_or_else(gone)
    }

    pub(super) fn hang_up(&self) {
        rustix::net::shutdown(&self.0, Shutdown::Both).ok();
    }
}

impl Answers {
    pub(super) async fn next(&self) -> io::Result<(Value, Vec<OwnedFd>)> {
        let receive = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let (mut ancillary, mut packet) = (RecvAncillaryBuffer::new(&mut space), [0; 256]);
            let length =
                rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut packet)], &mut ancillary, RECEIVE)?.bytes;
            let descriptors = ancillary.drain().flat_map(|message| match message {
                RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
                _ => Vec::new(),
            });
            Ok((serde_json::from_slice::<Value>(&packet[..length]).map_err(|_| gone())?, descriptors.collect()))
        };
        let (answer, descriptors) = self.0.async_io(Interest::READABLE, receive).await?;
        match answer["errno"].as_i64() {
            Some(number) => Err(io::Error::from_raw_os_error(number as i32)),
            None => Ok((answer, descriptors)),
        }
    }
}

pub(super) fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the machine is off")
}
