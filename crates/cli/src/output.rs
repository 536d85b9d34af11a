//! Data goes to stdout and progress to stderr. Neither lets text act on a terminal, and a closed
//! pipe is never a reason to stop.

use std::io::{IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use futures::TryStreamExt;
use sandfan::text::printable;
use sandfan::{Context, Payload, Result};

#[derive(Clone, Copy)]
pub(crate) enum Tone {
    Plain,
    Good,
    Warning,
    Bad,
}

impl Tone {
    /// The text made safe, then coloured.
    pub(crate) fn paint(self, text: &str) -> String {
        let style = match self {
            Self::Plain => Style::new().dimmed(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
        };
        format!("{style}{}{style:#}", printable(text))
    }
}

/// Writes a line to stderr, behind a coloured label.
pub(crate) fn note(tone: Tone, label: &str, text: impl AsRef<str>) {
    let lines = printable(text.as_ref());
    let label = tone.paint(label);
    let labelled: String = lines.split('\n').map(|line| format!("{label} {line}\n")).collect();
    anstream::stderr().write_all(labelled.as_bytes()).ok();
}

pub(crate) fn warn(text: impl AsRef<str>) {
    note(Tone::Warning, "warning:", text);
}

pub(crate) fn complain(text: impl AsRef<str>) {
    note(Tone::Bad, "error:", text);
}

/// Suggests what to type next.
pub(crate) fn next(text: impl AsRef<str>) {
    note(Tone::Plain, "next:", text);
}

/// Writes a line to stdout.
pub(crate) fn print(text: impl AsRef<str>) {
    writeln!(std::io::stdout(), "{}", printable(text.as_ref())).ok();
}

/// JSON escapes the control characters below 32; this also escapes the others that a terminal obeys.
fn safe_json(json: &str) -> String {
    let is_safe = |char: char| char.is_ascii_graphic() || !printable(char.encode_utf8(&mut [0; 4])).is_empty();
    let mut safe = String::new();
    for char in json.chars() {
        if is_safe(char) {
            safe.push(char);
        } else {
            safe += &format!("\\u{:04x}", char as u32);
        }
    }
    safe
}

pub(crate) fn print_json(value: &impl serde::Serialize) {
    writeln!(std::io::stdout(), "{}", safe_json(&serde_json::to_string_pretty(value).unwrap_or_default())).ok();
}

/// Prints a command's result: `document` with `--json`, and otherwise `text`.
pub(crate) fn print_result(json: bool, document: &impl serde::Serialize, text: impl AsRef<str>) {
    if json { print_json(document) } else { print(text) }
}

pub(crate) fn json_line(value: &impl serde::Serialize) -> String {
    safe_json(&serde_json::to_string(value).unwrap_or_default()) + "\n"
}

/// Prints rows under a header, in columns that can be cut and searched.
pub(crate) fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| sandfan::text::one_line(cell, 4096))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    print(table.trim_fmt());
}

/// Prints a patch: exactly in a pipe, and with nothing that could act on a terminal on one.
pub(crate) async fn print_patch(patch: &Payload) -> Result<()> {
    let mut stdout = std::io::stdout();
    if stdout.is_terminal() {
        write!(stdout, "{}", printable(&String::from_utf8_lossy(&patch.bytes().await?))).ok();
        return Ok(());
    }
    let mut chunks = patch.chunks();
    while let Some(chunk) = chunks.try_next().await.context(|| "cannot read a temporary file")? {
        if !write_data(&mut stdout, &chunk)? {
            break;
        }
    }
    Ok(())
}

/// Writes exact bytes. Returns false if the reader has gone, and fails on a full disk.
pub(crate) fn write_data(target: &mut impl Write, bytes: &[u8]) -> Result<bool> {
    match target.write_all(bytes).and_then(|()| target.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context(|| "cannot write the output"),
    }
}
