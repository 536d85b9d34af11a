/// Splits bytes into lines in bounded memory, wherever the pieces were cut.
#[derive(Debug)]
pub struct Lines {
    line: Vec<u8>,
    limit: usize,
    overflowed: bool,
}

impl Lines {
    /// Keeps the first `limit` bytes of each line.
    pub fn new(limit: usize) -> Self {
        Self { line: Vec::new(), limit, overflowed: false }
    }

    /// Calls `each` for every line that `bytes` completes, with whether that line is whole.
    pub fn push(&mut self, mut bytes: &[u8], mut each: impl FnMut(&[u8], bool)) {
        loop {
            let end = memchr::memchr(b'\n', bytes);
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            let room = self.limit - self.line.len();
            self.overflowed |= piece.len() > room;
            self.line.extend_from_slice(&piece[..piece.len().min(room)]);
            let Some(end) = end else { return };
            self.emit(&mut each);
            bytes = &bytes[end + 1..];
        }
    }

    /// Calls `each` for a last line that has no newline.
    pub fn finish(&mut self, mut each: impl FnMut(&[u8], bool)) {
        if !self.line.is_empty() {
            self.emit(&mut each);
        }
    }

    fn emit(&mut self, each: &mut impl FnMut(&[u8], bool)) {
        each(self.line.strip_suffix(b"\r").unwrap_or(&self.line), !self.overflowed);
        self.line.clear();
        self.line.shrink_to(4096);
        self.overflowed = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_however_the_bytes_are_cut() {
        let bytes = b"one\r\n\ntoo long\nfour\nend";
        for size in 1..=bytes.len() {
            let (mut lines, mut seen) = (Lines::new(4), Vec::new());
            let mut note = |line: &[u8], whole| seen.push((String::from_utf8_lossy(line).into_owned(), whole));
            bytes.chunks(size).for_each(|piece| lines.push(piece, &mut note));
            lines.finish(&mut note);
            let expected = [("one", true), ("", true), ("too ", false), ("four", true), ("end", true)];
            assert_eq!(seen, expected.map(|(line, whole)| (line.to_owned(), whole)));
        }
    }
}
