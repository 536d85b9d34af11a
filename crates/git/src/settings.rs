//! What decides, outside any commit, which tree a set of files becomes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandfan_core::{Result, expand_home};

use crate::Repo;
use crate::command::is_override;
use crate::listing::{path_of, records, split_once};

/// The name and address on commits where the user has set none.
pub(crate) const FALLBACK_IDENTITY: (&str, &str) = ("sandfan", "sandfan@localhost");

/// Settings that travel with the code, and what to use where the host has none. For
/// `None`, `git init` finds out what the workspace's file system can do.
const TRAVELLING: &[(&str, Option<&str>)] =
    &[("autocrlf", Some("false")), ("eol", Some("native")), ("filemode", None), ("symlinks", None)];

/// Words in the name or the command of a filter that encrypts.
const ENCRYPTING: [&str; 9] = ["crypt", "secret", "sops", "vault", "gpg", "openssl", "strongbox", "agebox", "age"];

/// A repository's effective config.
#[derive(Clone)]
pub(crate) struct Config {
    values: BTreeMap<String, Vec<u8>>,
    /// The repository's own settings, in order. A key may have several values.
    pub(crate) local: Vec<(String, Vec<u8>)>,
}

// It may hold credentials.
impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Config")
    }
}

impl Config {
    pub(crate) async fn read(repo: &Repo) -> Result<Self> {
        let listing = repo.git("config --list --show-scope -z").run().await?;
        let fields = Vec::from_iter(records(&listing));
        // What sandfan passes to each git command is not the user's.
        let is_users = |row: &&[&[u8]]| row[0] != b"command" || !is_override(row[1]);
        let entry = |record| {
            let (key, value) = split_once(record, b'\n').unwrap_or((record, b"true"));
            (String::from_utf8_lossy(key).into_owned(), value.to_vec())
        };
        let rows = fields.chunks_exact(2).filter(is_users);
        let local = rows.clone().filter(|row| row[0] == b"local").map(|row| entry(row[1])).collect();
        Ok(Self { values: rows.map(|row| entry(row[1])).collect(), local })
    }

    fn text(&self, key: &str) -> Option<String> {
        self.values.get(key).filter(|value| !value.is_empty()).map(|value| String::from_utf8_lossy(value).into_owned())
    }

    fn own_identity(&self) -> [Option<String>; 2] {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let name = self.text("user.name").or_else(|| variable("GIT_COMMITTER_NAME"));
        [name, self.text("user.email").or_else(|| variable("GIT_COMMITTER_EMAIL")).or_else(|| variable("EMAIL"))]
    }

    pub(crate) fn identity(&self) -> (String, String) {
        let [name, email] = self.own_identity();
        (name.unwrap_or(FALLBACK_IDENTITY.0.into()), email.unwrap_or(FALLBACK_IDENTITY.1.into()))
    }

    /// The keys of `[user]` that the config lacks, with the values to use.
    pub(crate) fn missing_identity(&self) -> Vec<(&'static str, String)> {
        let (name, email) = self.identity();
        let is_missing = |(key, _): &(&str, String)| self.text(&format!("user.{key}")).is_none();
        [("name", name), ("email", email)].into_iter().filter(is_missing).collect()
    }

    /// Whether a filter seems to encrypt. It need not be set up here.
    pub(crate) fn encrypts(&self, filter: &str) -> bool {
        let command = self.text(&format!("filter.{filter}.clean")).unwrap_or_default();
        let text = format!("{filter} {command}").to_lowercase();
        // A program's folder says nothing about it.
        let names = text.split_whitespace().filter_map(|word| word.rsplit('/').next());
        let mut words = names.flat_map(|name| name.split(|char: char| !char.is_ascii_alphabetic()));
        words.any(|word| ENCRYPTING.contains(&word) || word.contains("crypt"))
    }

    /// A setting that names a file or a folder.
    pub(crate) fn path(&self, key: &str) -> Option<PathBuf> {
        self.values.get(key).map(|path| expand_home(&path_of(path)))
    }

    pub(crate) fn has_filter(&self, name: &str) -> bool {
        ["clean", "process"].iter().any(|step| self.text(&format!("filter.{name}.{step}")).is_some())
    }

    /// Whether objects may be missing, to be fetched on demand.
    pub(crate) fn is_partial_clone(&self) -> bool {
        self.values.keys().any(|key| key.ends_with(".promisor") || key == "extensions.partialclone")
    }

    /// The folder that holds `aa/bb/OID` for each LFS object.
    pub(crate) fn lfs_store(&self, repo: &Repo) -> PathBuf {
        repo.common_dir.join(self.values.get("lfs.storage").map_or("lfs".into(), |path| path_of(path))).join("objects")
    }

    /// Reads the file that `key` names, or else `default` in git's XDG folder.
    fn user_file(&self, repo: &Repo, key: &str, default: &str) -> Vec<u8> {
        read_or_empty(&self.path(key).map_or_else(|| xdg_file(default), |path| repo.root().join(path)))
    }

    /// The files that give a new git directory the same rules, by their paths in a parcel.
    pub(crate) fn travelling_files(&self, repo: &Repo) -> Vec<(&'static str, Vec<u8>)> {
        let quoted = |value: &str| String::from_utf8_lossy(&quoted(value.as_bytes())).into_owned();
        let mut config = String::from("[submodule]\nactive = .\n[core]\nexcludesFile = /dev/null\n");
        for (key, default) in TRAVELLING {
            let value = self.text(&format!("core.{key}")).filter(|value| default.is_some() || value != "true");
            if let Some(value) = value.as_deref().or(*default) {
                config += &format!("{key} = {}\n", quoted(value));
            }
        }
        let (name, email) = self.identity();
        config += &format!("[user]\nname = {}\nemail = {}\n[commit]\ngpgSign = false\n", quoted(&name), quoted(&email));
        let info = |name| read_or_empty(&repo.common_dir.join("info").join(name));
        let exclude = [self.user_file(repo, "core.excludesfile", "ignore"), info("exclude"), Vec::new()].join(&b'\n');
        vec![
            ("config", config.into_bytes()),
            ("info/exclude", exclude),
            ("info/attributes", info("attributes")),
            ("info/global-attributes", self.user_file(repo, "core.attributesfile", "attributes")),
        ]
    }
}

/// Git, too, takes such a file for empty if it cannot be read.
fn read_or_empty(path: &Path) -> Vec<u8> {
    std::fs::read(path).unwrap_or_default()
}

/// A file in git's XDG folder.
pub(crate) fn xdg_file(name: &str) -> PathBuf {
    let xdg = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
    xdg.map_or_else(|| expand_home("~/.config".as_ref()), PathBuf::from).join("git").join(name)
}

/// A value as git's config and its list of alternates quote it.
pub(crate) fn quoted(value: &[u8]) -> Vec<u8> {
    let escaped = value.iter().flat_map(|&byte| match byte {
        b'\\' | b'"' => vec![b'\\', byte],
        b'\n' => br"\n".into(),
        _ => vec![byte],
    });
    [b'"'].into_iter().chain(escaped).chain([b'"']).collect()
}
