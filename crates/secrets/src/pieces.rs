//! Says which bytes of a stream a reader would join up. Agents send their text as many small JSON events, and
//! programs wrap and colour theirs, so a secret may be there although its bytes are not side by side.

/// The keys under which agents send a piece of text.
const PIECE_KEYS: [&[u8]; 3] = [b"\"text\":\"", b"\"data\":\"", b"\"delta\":\""];
const LONGEST_KEY: usize = 9;

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    LineStart,
    Plain,
    /// In a terminal's escape sequence.
    Escape,
    /// In a line of JSON, outside any piece.
    Json,
    Piece,
    /// After a backslash in a piece.
    Escaped,
}

#[derive(Clone, Default)]
pub(crate) struct Joiner {
    place: Place,
    /// The last few bytes of JSON, without spaces.
    recent: Vec<u8>,
    line_has_piece: bool,
    last_line_had_piece: bool,
}

impl Joiner {
    /// Takes the next byte, and returns whether it is part of the joined text.
    pub(crate) fn reads(&mut self, byte: u8) -> bool {
        if byte == b'\n' {
            self.place = Place::LineStart;
            self.last_line_had_piece = std::mem::take(&mut self.line_has_piece);
            return false;
        }
        let before = self.place;
        self.place = match (before, byte) {
            (Place::LineStart, b'{') => Place::Json,
            (Place::LineStart | Place::Plain, 0x1b) => Place::Escape,
            (Place::Escape, _) if !byte.is_ascii_alphabetic() => Place::Escape,
            (Place::LineStart | Place::Plain | Place::Escape, _) => Place::Plain,
            (Place::Json, _) if self.ends_a_key(byte) => Place::Piece,
            (Place::Json, _) | (Place::Piece, b'"') => Place::Json,
            (Place::Piece, b'\\') => Place::Escaped,
            (Place::Piece | Place::Escaped, _) => Place::Piece,
        };
        self.line_has_piece |= self.place == Place::Piece;
        let is_text = |place| !matches!(place, Place::Escape | Place::Json);
        is_text(before) && is_text(self.place) && !byte.is_ascii_whitespace()
    }

    fn ends_a_key(&mut self, byte: u8) -> bool {
        if !byte.is_ascii_whitespace() {
            self.recent.drain(..self.recent.len().saturating_sub(LONGEST_KEY - 1));
            self.recent.push(byte);
        }
        byte == b'"' && PIECE_KEYS.iter().any(|key| self.recent.ends_with(key))
    }

    /// Whether an agent is in the middle of sending pieces.
    pub(crate) fn expects_a_piece(&self) -> bool {
        self.line_has_piece || (self.last_line_had_piece && matches!(self.place, Place::LineStart | Place::Json))
    }
}
