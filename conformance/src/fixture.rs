//! Repositories and folders on the host, made with plain git.

use std::path::PathBuf;
use std::sync::Arc;

use sandfan_core::{Context, Payload, Result, Source};
use sandfan_process::{Local, Script, Shell};
use tempfile::TempDir;

use crate::owner::Owner;

/// The user's own git settings must not change what the checks expect.
const PLAIN_GIT: &str = r#"
    set -e
    export HOME="$top" XDG_CONFIG_HOME="$top" GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null GIT_DEFAULT_HASH=sha1
    configure() {
      printf '%s\n' '[user]' 'name = Conformance' 'email = conformance@example.invalid' '[commit]' 'gpgSign = false' \
        '[core]' 'autocrlf = false' 'excludesFile = /dev/null' 'attributesFile = /dev/null' 'hooksPath = /dev/null' \
        '[init]' 'defaultBranch = main' >>.git/config
    }
    new_repo() { git init -q -b main "$@" . && configure; }
    commit_all() { git add -A && git commit -q --allow-empty -m "$1"; }
    mkdir -p "$top/repo" && cd "$top/repo""#;

const STANDARD: &str = r#"
    new_repo
    mkdir src
    printf 'one\ntwo\nthree\n' >notes.txt
    printf 'fn main() {}\n' >src/main.rs
    printf '#!/bin/sh\necho tool "$@"\n' >tool.sh && chmod +x tool.sh
    printf 'a\r\nb\r\n' >crlf.txt
    printf '\000\001\002' >data.bin
    printf '*.ignored\nbuild/\n' >.gitignore
    echo tracked >tracked.ignored && git add -f tracked.ignored
    ln -s notes.txt link
    echo first >version && commit_all first
    echo second >version && commit_all second
    echo third >version && commit_all third"#;

/// A temporary folder with `repo` in it. Clones share it.
#[derive(Clone)]
pub(crate) struct Fixture(Arc<TempDir>, Owner);

impl Fixture {
    /// An empty folder, then `script`.
    pub(crate) async fn folder(owner: &Owner, script: &'static str) -> Result<Self> {
        let top = tempfile::tempdir_in(owner.folder()?);
        let fixture = Self(Arc::new(top.context(|| "cannot make a temporary folder (see TMPDIR)")?), owner.clone());
        fixture.sh(script).await?;
        Ok(fixture)
    }

    /// The standard repository, then `script`.
    pub(crate) async fn repository(owner: &Owner, script: &'static str) -> Result<Self> {
        let fixture = Self::folder(owner, STANDARD).await?;
        fixture.sh(script).await?;
        Ok(fixture)
    }

    /// A clone that shares no objects with this repository, then `script`.
    pub(crate) async fn cloned(&self, script: &'static str) -> Result<Self> {
        let clone = Self::folder(&self.1, "").await?;
        let copy = r#"git clone -q --no-local "$origin" . 2>/dev/null && configure"#;
        clone.run(Script::new(copy).then(script).var("origin", self.path())).await?;
        Ok(clone)
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.0.path().join("repo")
    }

    pub(crate) fn head(&self) -> Source {
        Source::head(self.path())
    }

    /// Runs `script` in the repository, and returns its trimmed stdout.
    pub(crate) async fn sh(&self, script: &'static str) -> Result<String> {
        self.run(Script::new(script)).await
    }

    /// Like [`sh`](Self::sh), with `$1` set.
    pub(crate) async fn sh_with(&self, script: &'static str, argument: impl ToString) -> Result<String> {
        self.run(Script::new(r#"set -- "$argument""#).then(script).var("argument", argument.to_string())).await
    }

    /// Like [`sh`](Self::sh), with `input` in the file `../input`.
    pub(crate) async fn sh_on(&self, script: &'static str, input: &Payload) -> Result<String> {
        self.run(Script::new("sf_receive ../input").then(script).input(input.clone())).await
    }

    async fn run(&self, script: Script) -> Result<String> {
        let top = std::path::absolute(self.0.path()).context(|| "cannot find the current folder")?;
        let stdout = Shell::new(Local::default()).run(&Script::new(PLAIN_GIT).var("top", top).join(&script)).await?;
        Ok(String::from_utf8_lossy(&stdout).trim().to_owned())
    }
}
