//! Finds the secrets in included files: `.env`, JSON, YAML, TOML, `.npmrc`, keys and the like.

use std::path::{Path, PathBuf};

use crate::names::{is_secret, password_in_url};
use crate::{MIN_SECRET, Secret};

/// No file of settings is larger than this.
const MAX_BYTES: u64 = 1024 * 1024;
/// How many files are read, those nearest the root first.
const MAX_FILES: usize = 2000;
/// Other people's code and build output, whose `token = "..."` is none of the user's.
const NOT_SETTINGS: [&str; 6] = ["node_modules", "site-packages", "vendor", "target", "__pycache__", ".venv"];
/// A file that is one word of this length is taken for a key, whatever it is called.
const MIN_BARE_KEY: usize = 20;

pub(crate) fn in_files(root: &Path, mut paths: Vec<PathBuf>) -> Vec<Secret> {
    paths.retain(|path| !path.iter().any(|part| NOT_SETTINGS.iter().any(|name| part == *name)));
    paths.sort_by_key(|path| path.components().count());
    let mut found = Vec::new();
    let mut pending = std::collections::VecDeque::from_iter(paths.iter().map(|path| root.join(path)));
    for _ in 0..MAX_FILES {
        let Some(path) = pending.pop_front() else { break };
        // An included link to a folder brings that folder's files.
        pending.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        if path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_BYTES) {
            let text = String::from_utf8_lossy(&std::fs::read(&path).unwrap_or_default()).into_owned();
            found.extend(in_text(&path.file_name().unwrap_or_default().to_string_lossy(), &text));
        }
    }
    found
}

/// A name that [`Secrets::withhold`](crate::Secrets::withhold) can store.
fn secret(name: &str, value: &str) -> Secret {
    Secret::new(&name.replace(|char: char| !char.is_ascii_alphanumeric(), "_"), value)
}

/// The secrets in the text of the file or the variable `name`.
pub(crate) fn in_text(name: &str, text: &str) -> Vec<Secret> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let mut found = in_private_keys(name, text);
    let is_one_word = text.trim_end_matches('=').bytes().all(|byte| byte.is_ascii_graphic() && !b"=:{".contains(&byte));
    if is_one_word && (is_secret(name, text) || text.len() >= MIN_BARE_KEY) {
        found.push(secret(name, text));
    }
    for (key, value) in text.lines().flat_map(settings) {
        found.extend(password_in_url(value).map(|password| secret(&format!("{key}_PASSWORD"), password)));
        // `${OTHER}` stands for a secret, and is none.
        if is_secret(key, value) && !value.starts_with("${") && !value.contains("PRIVATE KEY-----") {
            found.push(secret(key, value));
        }
    }
    // As in `.git-credentials`, a URL may have no name.
    found.extend(text.lines().filter_map(password_in_url).map(|password| secret(name, password)));
    found
}

/// Each line of each private key, also of one that is in a JSON string.
fn in_private_keys(name: &str, text: &str) -> Vec<Secret> {
    let bodies = text.split("PRIVATE KEY-----").skip(1).filter_map(|rest| Some(rest.split_once("-----END")?.0));
    let lines = bodies.flat_map(|body| body.split("\\n").flat_map(str::split_whitespace));
    let lines = lines.filter(|line| line.len() >= MIN_SECRET * 3).enumerate();
    lines.map(|(number, line)| secret(&format!("{name}_{number}"), line)).collect()
}

/// Each `name = value`, `name: value` or `"name": "value"` in a line.
fn settings(line: &str) -> Vec<(&str, &str)> {
    let is_in_a_name = |char: char| char.is_ascii_alphanumeric() || "_-.".contains(char);
    let name_and_value = |(at, _): (usize, &str)| {
        let name = line[..at].trim_end().trim_end_matches(['"', '\'']).rsplit(|char| !is_in_a_name(char)).next()?;
        Some((name, value(line[at + 1..].trim_start())?))
    };
    // A line of minified JSON may hold many, and each is read once.
    line.match_indices(['=', ':']).take(1000).filter_map(name_and_value).collect()
}

/// The value at the start of `text`, without its quotes or a comment after it.
fn value(text: &str) -> Option<&str> {
    let quote = text.chars().next()?;
    if !['"', '\'', '`'].contains(&quote) {
        return text.split(" #").next().map(str::trim_end);
    }
    let inside = &text[1..];
    let closing = inside.match_indices(quote).map(|(at, _)| at).find(|&at| !inside[..at].ends_with('\\'));
    Some(&inside[..closing.unwrap_or(inside.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_found_however_the_file_is_written() {
        let files = [
            (".env", "\u{feff}API_KEY=hunter22\r\nPORT=3000\r\n"),
            (".env", "export API_KEY = \"hunter22\" # live\nMAX_TOKENS=100000"),
            (".env", "API_KEY=hunter22 # live\nOTHER_KEY=${API_KEY}"),
            (".env", "DATABASE_URL='postgres://app:hunter22@db/app'"),
            ("config.json", r#"{"port":3000,"clientSecret":"hunter22","name":"example"}"#),
            ("secrets.yml", "db:\n  password: hunter22\n  host: example"),
            (".npmrc", "//registry.example/:_authToken=hunter22"),
            ("master.key", "hunter22\n"),
        ];
        for (name, text) in files {
            let mut values = Vec::from_iter(in_text(name, text).into_iter().map(|secret| secret.value));
            values.dedup();
            assert_eq!(values, ["hunter22"], "{text}");
        }
        let key =
            r#"{"private_key": "-----BEGIN PRIVATE KEY-----\nAAAABBBBCCCCDDDDEEEE\n-----END PRIVATE KEY-----\n"}"#;
        assert_eq!(in_text("account.json", key)[0].value, "AAAABBBBCCCCDDDDEEEE");
    }
}
