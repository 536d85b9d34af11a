use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;

use crate::{Context, Error, ErrorKind, Result};

const CHUNK_BYTES: u64 = 256 * 1024;
/// A [`PayloadWriter`] moves to a temporary file past this size.
const MEMORY_BYTES: usize = 1024 * 1024;

/// Bytes of known length that can be read any number of times, and may be too many for memory.
///
/// Clones share the content. A temporary file behind it has no name, and goes with the last clone.
#[derive(Clone, derive_more::Debug, Default)]
#[debug("Payload({} bytes)", self.len())]
pub struct Payload {
    /// The content is this range of a file, and then `tail`.
    head: Option<(Arc<File>, Range<u64>)>,
    tail: Bytes,
}

impl Payload {
    /// Takes the content of `file`, which must not change while the payload is in use.
    pub fn from_file(file: File) -> Result<Self> {
        let length = file.metadata().context(|| "cannot read a file's size")?.len();
        Ok(Self { head: Some((Arc::new(file), 0..length)), tail: Bytes::new() })
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.head.as_ref().map_or(0, |(_, range)| range.end - range.start) + self.tail.len() as u64
    }

    /// Removes the first `length` bytes and returns them, with no copying. `None` if there are fewer.
    pub fn split_to(&mut self, length: u64) -> Option<Self> {
        if length > self.len() {
            return None;
        }
        let head = self.head.as_mut().map(|(file, range)| {
            let taken = range.start..range.end.min(range.start + length);
            range.start = taken.end;
            (file.clone(), taken)
        });
        let from_head = head.as_ref().map_or(0, |(_, range)| range.end - range.start);
        Some(Self { head, tail: self.tail.split_to((length - from_head) as usize) })
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The content from its start, in pieces.
    pub fn chunks(&self) -> BoxStream<'static, io::Result<Bytes>> {
        let head = self.head.clone().into_iter().flat_map(|(file, Range { start, end })| {
            let offsets = (start..end).step_by(CHUNK_BYTES as usize);
            offsets.map(move |offset| (file.clone(), offset, CHUNK_BYTES.min(end - offset) as usize))
        });
        let head = futures::stream::iter(head).then(async |(file, offset, length)| {
            spawn_blocking(move || {
                let mut chunk = vec![0; length];
                file.read_exact_at(&mut chunk, offset).map(|()| chunk.into())
            })
            .await?
        });
        let tail = Some(self.tail.clone()).filter(|tail| !tail.is_empty());
        head.chain(futures::stream::iter(tail.map(Ok))).boxed()
    }

    /// Loads the whole content into memory.
    pub async fn bytes(&self) -> Result<Bytes> {
        if self.head.is_none() {
            return Ok(self.tail.clone());
        }
        let mut all = Vec::new();
        self.write_to(&mut all).await.context(|| "cannot read a payload's file")?;
        Ok(all.into())
    }

    /// Copies the content to `writer`, and flushes it.
    pub async fn write_to(&self, writer: &mut (impl AsyncWrite + Unpin + ?Sized)) -> io::Result<()> {
        let mut chunks = self.chunks();
        while let Some(chunk) = chunks.try_next().await? {
            writer.write_all(&chunk).await?;
        }
        writer.flush().await
    }
}

impl<T: Into<Bytes>> From<T> for Payload {
    fn from(bytes: T) -> Self {
        Self { head: None, tail: bytes.into() }
    }
}

/// Builds a [`Payload`] from pieces in bounded memory, up to a limit.
#[derive(derive_more::Debug)]
#[debug("PayloadWriter(up to {limit} bytes)")]
pub struct PayloadWriter {
    head: Option<(Arc<File>, u64)>,
    tail: Vec<u8>,
    limit: u64,
}

impl PayloadWriter {
    /// Starts an empty payload that may grow to `limit` bytes.
    pub fn new(limit: u64) -> Self {
        Self { head: None, tail: Vec::new(), limit }
    }

    /// Appends `bytes`, or fails with [`ErrorKind::TooLarge`].
    pub async fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let stored = self.head.as_ref().map_or(0, |(_, length)| *length);
        let total = stored + (self.tail.len() + bytes.len()) as u64;
        if total > self.limit {
            let message = format!("the transfer is larger than its limit of {} bytes", self.limit);
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        self.tail.extend_from_slice(bytes);
        if self.tail.len() > MEMORY_BYTES {
            let head = self.head.take();
            let tail = std::mem::take(&mut self.tail);
            let spill = spawn_blocking(move || {
                let file = match head {
                    Some((file, _)) => file,
                    None => Arc::new(tempfile::tempfile()?),
                };
                (&*file).write_all(&tail).map(|()| file)
            });
            let file = async { spill.await? }.await.context(|| "cannot write a temporary file (see TMPDIR)")?;
            self.head = Some((file, total));
        }
        Ok(())
    }

    /// Returns what was written.
    pub fn finish(self) -> Payload {
        Payload { head: self.head.map(|(file, length)| (file, 0..length)), tail: self.tail.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_spilled_payload_reads_back_whole_and_twice() {
        let content: Vec<u8> = (0..3_000_001u32).map(|n| (n % 251) as u8).collect();
        let mut writer = PayloadWriter::new(content.len() as u64);
        for piece in content.chunks(70_001) {
            writer.push(piece).await.unwrap();
        }
        assert_eq!(writer.push(b"x").await.unwrap_err().kind(), ErrorKind::TooLarge);
        let payload = writer.finish();
        assert!(payload.head.is_some());
        assert!(payload.bytes().await.unwrap() == content);
        assert!(payload.bytes().await.unwrap() == content);

        let (mut rest, mut start) = (payload, 0);
        for length in [0, 5, 1_500_000, 1_499_990, 6] {
            let piece = rest.split_to(length as u64).unwrap();
            assert!(piece.bytes().await.unwrap() == content[start..start + length]);
            start += length;
        }
        assert!(rest.is_empty() && rest.split_to(1).is_none());
    }
}
