//! Helpers for reading and showing text that came from a user or a workspace.

use std::borrow::Cow;
use std::fmt::Display;

use crate::{Error, Result};

/// Decodes a text file as editors save it: UTF-8 with or without a byte order mark, or UTF-16 with one.
///
/// Anything else is an error that names `file` and the line.
pub fn decode(file: impl Display, bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = 1 + text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count();
        return Err(Error::invalid(format!("{file}:{line}: this is not {}: save the file as UTF-8", encoding.name())));
    }
    Ok(text.into_owned())
}

/// Removes escape sequences and control characters, so that `text` cannot act on a terminal.
///
/// Newlines and tabs stay.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(char) = chars.next() {
        match char {
            '\x1b' => match chars.next() {
                Some('[') => drop(chars.find(|end| !(' '..='?').contains(end))),
                Some(']') => match chars.find(|end| matches!(end, '\x07' | '\x1b' | '\n')) {
                    Some('\x1b') => drop(chars.next()),
                    Some('\n') => safe.push('\n'),
                    _ => {}
                },
                Some('\n') => safe.push('\n'),
                _ => {}
            },
            _ if is_unsafe(char) => {}
            _ => safe.push(char),
        }
    }
    Cow::Owned(safe)
}

fn is_unsafe(char: char) -> bool {
    let reorders_text = matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders_text || (char.is_control() && char != '\n' && char != '\t')
}

/// Cuts `text` to at most `max_chars` characters, ending in `…` if anything was cut.
pub fn shorten(text: &str, max_chars: usize) -> Cow<'_, str> {
    if text.chars().nth(max_chars).is_none() {
        return Cow::Borrowed(text);
    }
    Cow::Owned(text.chars().take(max_chars.saturating_sub(1)).chain(['…']).collect())
}

/// Makes one printable line of at most `max_chars` characters out of any bytes.
pub fn one_line(bytes: impl AsRef<[u8]>, max_chars: usize) -> String {
    let text = String::from_utf8_lossy(bytes.as_ref());
    let words = printable(&text).split_whitespace().take(max_chars).collect::<Vec<_>>().join(" ");
    shorten(&words, max_chars).into_owned()
}

/// A count with its noun, which takes an `s` unless the count is 1.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The end of a message about an unknown name: the nearest of `known`, or else all of them.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let unknown: String = unknown.to_lowercase().chars().take(100).collect();
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&unknown, &name.to_lowercase());
    match known.iter().rev().map(|name| (likeness(name), name)).max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((likeness, name)) if likeness >= 0.6 => format!("did you mean `{name}`?"),
        Some(_) if known.len() > 30 => format!("the choices include {}", known[..30].join(", ")),
        Some(_) => format!("the choices are {}", known.join(", ")),
        None => "there are none".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_chooses_the_encoding_and_malformed_text_is_refused() {
        for bytes in [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"] {
            assert_eq!(decode("file", bytes).unwrap(), "é");
        }
        assert!(decode("file", b"one\ncaf\xe9\n").unwrap_err().message().starts_with("file:2: this is not UTF-8"));
        assert!(decode("file", b"\xff\xfea").unwrap_err().message().starts_with("file:1: this is not UTF-16LE"));
    }

    #[test]
    fn terminal_commands_are_removed_and_text_stays() {
        let hostile = "a\x1b[2J\x1b[1;31mb\x1b]0;title\x07c\x1b]8;;x\x1b\\d\r\u{9b}\u{202e}é\n\t";
        assert_eq!(printable(hostile), "abcdé\n\t");
    }

    #[test]
    fn one_line_joins_and_cuts_on_characters() {
        assert_eq!(one_line("a\n  b\n", 10), "a b");
        assert_eq!(one_line("éééééé", 4), "ééé…");
        assert_eq!(one_line(b"\xff", 4), "\u{fffd}");
    }
}
