//! What decides, outside any commit, which tree a set of files becomes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandfan_core::Result;

use crate::Repo;
use crate::listing::{path_of, records, split_once};

/// The name and address on commits where the user has set none.
pub(crate) const FALLBACK_IDENTITY: (&str, &str) = ("sandfan", "sandfan@localhost");

/// Settings that travel with the code, and what to use where the host has none. For
/// `None`, `git init` finds out what the workspace's file system can do.
const TRAVELLING: &[(&str, Option<&str>)] =
    &[("autocrlf", Some("false")), ("eol", Some("native")), ("filemode", None), ("symlinks", None)];

/// A repository's effective config.
pub(crate) struct Config(BTreeMap<String, Vec<u8>>);

impl Config {
    pub(crate) async fn read(repo: &Repo) -> Result<Self> {
        let listing = repo.git("config --list -z").run().await?;
        let entry = |record| {
            let (key, value) = split_once(record, b'\n').unwrap_or((record, b"true"));
            (String::from_utf8_lossy(key).into_owned(), value.to_vec())
        };
        Ok(Self(records(&listing).map(entry).collect()))
    }

    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key).filter(|value| !value.is_empty()).map(|value| String::from_utf8_lossy(value).into_owned())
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

    /// The identity settings that the config lacks, with the values to use.
    pub(crate) fn missing_identity(&self) -> Vec<(&'static str, String)> {
        let (name, email) = self.identity();
        [("user.name", name), ("user.email", email)].into_iter().filter(|(key, _)| self.text(key).is_none()).collect()
    }

    pub(crate) fn has_filter(&self, name: &str) -> bool {
        ["clean", "process"].iter().any(|step| self.text(&format!("filter.{name}.{step}")).is_some())
    }

    /// Whether objects may be missing, to be fetched on demand.
    pub(crate) fn is_partial_clone(&self) -> bool {
        self.0.keys().any(|key| key.ends_with(".promisor") || key == "extensions.partialclone")
    }

    /// The folder that holds `aa/bb/OID` for each LFS object.
    pub(crate) fn lfs_store(&self, repo: &Repo) -> PathBuf {
        repo.common_dir.join(self.0.get("lfs.storage").map_or("lfs".into(), |path| path_of(path))).join("objects")
    }

    /// Reads the file that `key` names, or else `default` in git's XDG folder.
    fn user_file(&self, repo: &Repo, key: &str, default: &str) -> Vec<u8> {
        let home = std::env::home_dir().unwrap_or_default();
        let path = match self.0.get(key) {
            Some(path) => {
                path.strip_prefix(b"~/").map_or(repo.root().join(path_of(path)), |rest| home.join(path_of(rest)))
            }
            None => {
                let xdg = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
                xdg.map_or(home.join(".config"), PathBuf::from).join("git").join(default)
            }
        };
        read_or_empty(&path)
    }

    /// The files that give a new git directory the same rules, by their paths in a parcel.
    pub(crate) fn travelling_files(&self, repo: &Repo) -> Vec<(&'static str, Vec<u8>)> {
        let mut config = String::from("[core]\nexcludesFile = /dev/null\n");
        for (key, default) in TRAVELLING {
            let value = self.text(&format!("core.{key}")).filter(|value| default.is_some() || value != "true");
            config.extend(value.as_deref().or(*default).map(|value| format!("{key} = {}\n", quoted(value))));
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

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
