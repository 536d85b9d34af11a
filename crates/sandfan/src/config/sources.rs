//! Reads and merges files, and leads from any value back to its file and line.
//!
//! Each source is parsed behind as many spaces as the earlier ones are long. One span therefore
//! names a file and a place in it, also after tables have been merged.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sandfan_core::{Context, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::deserializer::{Mistake, Value};

const MAX_BYTES: u64 = 64 * 1024 * 1024;
/// The span of a value that comes from no file.
pub(super) const NOWHERE: Range<usize> = usize::MAX..usize::MAX;

/// A setting that comes from no file.
pub(super) fn given<T>(value: T) -> Option<Spanned<T>> {
    Some(Spanned::new(NOWHERE, value))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Trust {
    User,
    Project,
}

struct Source {
    name: String,
    folder: PathBuf,
    trust: Trust,
    /// `start` spaces, then the text.
    padded: String,
    start: usize,
}

#[derive(Default)]
pub(super) struct Sources(Vec<Source>);

impl std::fmt::Debug for Sources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}

fn read_text(name: &str, reader: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes).context(|| format!("cannot read {name}"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::new(ErrorKind::TooLarge, format!("{name} is larger than the limit of 64 MiB")));
    }
    sandfan_core::text::decode(name, &bytes)
}

pub(super) fn read_file(path: &Path) -> Result<String> {
    let name = path.display().to_string();
    read_text(&name, File::open(path).context(|| format!("cannot read {name}"))?)
}

impl Sources {
    pub(super) fn add_file(&mut self, path: &Path, trust: Trust) -> Result<()> {
        let file = File::open(path).context(|| format!("cannot read {}", path.display()))?;
        self.add(path.display().to_string(), path.parent().unwrap_or(path).into(), trust, file)
    }

    pub(super) fn add_file_if_any(&mut self, path: &Path, trust: Trust) -> Result<()> {
        if path.exists() { self.add_file(path, trust) } else { Ok(()) }
    }

    pub(super) fn add(&mut self, name: String, folder: PathBuf, trust: Trust, reader: impl Read) -> Result<()> {
        // A carriage return inside a multi-line string would break a shell script.
        let text = read_text(&name, reader)?.replace("\r\n", "\n");
        let start = self.0.last().map_or(0, |last| last.padded.len() + 1);
        self.0.push(Source { name, folder, trust, padded: " ".repeat(start) + &text, start });
        Ok(())
    }

    /// Also returns where `local_only` is first turned on, since no later source can turn it off.
    pub(super) fn merged(&self) -> Result<(Spanned<DeTable<'_>>, Option<Range<usize>>)> {
        let (mut merged, mut local_only) = (DeTable::new(), None);
        for source in &self.0 {
            let table = DeTable::parse(&source.padded).map_err(|error| self.syntax_error(source, &error))?;
            let mut table = table.into_inner();
            if let Some(version) = table.remove("version") {
                self.check_version(version)?;
            }
            if let Some(value) = table.remove("local_only")
                && self.read::<bool>(value.clone())?
            {
                local_only.get_or_insert(value.span());
            }
            merge(&mut merged, table);
        }
        Ok((Spanned::new(NOWHERE, merged), local_only))
    }

    /// Text that was pasted from a document looks right and is not.
    fn syntax_error(&self, source: &Source, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or(source.start..source.start);
        let line_start =
            source.padded.get(..span.start).and_then(|before| before.rfind('\n')).map_or(source.start, |end| end + 1);
        let line = source.padded[line_start..].lines().next().unwrap_or_default();
        if line.contains(['\u{a0}', '“', '”', '‘', '’']) {
            let advice = "the line has a no-break space or curly quotes: retype them";
            return self.error(span, format!("{}; {advice}", error.message()));
        }
        self.error(span, error.message())
    }

    fn check_version(&self, version: Spanned<DeValue<'_>>) -> Result<()> {
        match self.read(version.clone())? {
            1_i64 => Ok(()),
            other => Err(self.error(version.span(), format!("this sandfan reads version 1, not {other}: upgrade it"))),
        }
    }

    pub(super) fn read<T: DeserializeOwned>(&self, value: Spanned<DeValue<'_>>) -> Result<T> {
        let span = value.span();
        T::deserialize(Value(value)).map_err(|mistake| self.locate(mistake, span))
    }

    fn source(&self, span: &Range<usize>) -> Option<&Source> {
        self.0.iter().find(|source| (source.start..=source.padded.len()).contains(&span.start))
    }

    pub(super) fn is_users(&self, span: Range<usize>) -> bool {
        self.source(&span).is_some_and(|source| source.trust == Trust::User)
    }

    /// Whether the value is written in this file.
    pub(super) fn is_in(&self, span: Range<usize>, file: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().ok();
        self.source(&span).and_then(|source| real(source.name.as_ref())).is_some_and(|own| Some(own) == real(file))
    }

    /// Resolves a path against the folder of the file that it is written in.
    pub(super) fn resolve(&self, path: &Spanned<String>) -> PathBuf {
        self.source(&path.span()).map_or(Path::new(""), |source| &source.folder).join(path.get_ref())
    }

    pub(super) fn names(&self) -> Vec<&str> {
        self.0.iter().map(|source| source.name.as_str()).collect()
    }

    pub(super) fn last_name(&self) -> &str {
        self.0.last().map_or("the config", |source| &source.name)
    }

    /// An error that starts with `file:line:column`. It does not quote the line, which may hold a secret.
    pub(super) fn error(&self, span: Range<usize>, message: impl AsRef<str>) -> Error {
        let Some(source) = self.source(&span) else { return Error::invalid(message.as_ref()) };
        let before = String::from_utf8_lossy(&source.padded.as_bytes()[source.start..span.start]);
        let line = 1 + before.matches('\n').count();
        let column = 1 + before.rsplit('\n').next().unwrap_or_default().chars().count();
        Error::invalid(format!("{}:{line}:{column}: {}", source.name, message.as_ref()))
    }

    /// An error at the place of `mistake`, or else at `fallback`.
    pub(super) fn locate(&self, mistake: Mistake, fallback: Range<usize>) -> Error {
        self.error(mistake.span.clone().unwrap_or(fallback), mistake.to_string())
    }
}

/// Tables merge key by key. Any other value, a list too, replaces the earlier one.
fn merge<'a>(into: &mut DeTable<'a>, from: DeTable<'a>) {
    for (key, mut value) in from {
        if let Some(DeValue::Table(mut earlier)) = into.remove(&key).map(Spanned::into_inner)
            && let DeValue::Table(later) = value.get_mut()
        {
            merge(&mut earlier, std::mem::take(later));
            *later = earlier;
        }
        into.insert(key, value);
    }
}
