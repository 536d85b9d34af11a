//! `userEnvProbe`: gives every command the variables that the user's own shell would have.
//!
//! The shell runs once, and what it changed is kept in the container, where later connections find it too.

use std::collections::BTreeMap;
use std::time::Duration;

use sandfan_core::{Command, Error, Progress, Result, Spec, random_token};
use sandfan_process::quote;
use serde::Deserialize;

use crate::workspace::Container;

/// Shell code that goes before every command. `command` keeps a damaged file from ending the shell.
pub(crate) const LOAD_PROFILE: &str = "[ ! -s /sandfan/state/profile ] || command . /sandfan/state/profile";
const ADD_TO_PROFILE: &str = "cat >>/sandfan/state/profile";

/// Prints the variables before and after the shell's start-up files, with `$0` around the second lot.
const PROBE: &str = r#"
shell=${SHELL:-$(grep "^[^:]*:[^:]*:$(id -u):" /etc/passwd | head -n 1 | cut -d : -f 7)}
case $shell in '' | */nologin | */false) shell=/bin/sh ;; esac
cat /proc/self/environ
printf %s "$0"
exec "$shell" "$1" "printf $0; cat /proc/self/environ; printf $0""#;
const PATIENCE: Duration = Duration::from_secs(30);
/// What each shell sets for itself.
const OF_THE_SHELL: &[&str] = &["_", "IFS", "OLDPWD", "PS1", "PWD", "SHLVL"];

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Probe {
    None,
    InteractiveShell,
    LoginShell,
    #[default]
    LoginInteractiveShell,
}

impl Probe {
    /// Returns the handle to use from now on, whose commands have the variables.
    pub(super) async fn apply(self, container: Container, fixed: &[String], spec: &Spec) -> Result<Container> {
        let options = match self {
            Self::None => return Ok(container),
            Self::InteractiveShell => "-ic",
            Self::LoginShell => "-lc",
            Self::LoginInteractiveShell => "-lic",
        };
        let mark = random_token(16);
        let output = container.launcher.exec(&Command::shell(PROBE).args([&mark, options]).timeout(PATIENCE)).await?;
        let printed = output.stdout_text();
        let [before, _greeting, after, _farewell] = printed.split(&mark).collect::<Vec<_>>()[..] else {
            let fix = "mend its start-up files, or set \"userEnvProbe\": \"none\"";
            spec.report(Progress::Warning(format!("the user's shell gave no variables ({}): {fix}", output.status)));
            return Ok(container);
        };
        let exports = exports(before, after, fixed);
        if exports.is_empty() {
            return Ok(container);
        }
        let added = container.launcher.exec(&Command::shell(ADD_TO_PROFILE).input(exports)).await?;
        if added.status.success() {
            Ok(container.with_new_shells())
        } else {
            Err(Error::other(format!("cannot keep the shell's variables: {}", added.status)))
        }
    }
}

fn variables(environ: &str) -> BTreeMap<&str, &str> {
    environ.split('\0').filter_map(|pair| pair.split_once('=')).collect()
}

/// Shell code that sets what has changed.
fn exports(before: &str, after: &str, fixed: &[String]) -> Vec<u8> {
    let before = variables(before);
    let mut code = Vec::new();
    for (name, value) in variables(after) {
        let is_theirs = !OF_THE_SHELL.contains(&name) && !fixed.iter().any(|fixed| fixed == name);
        let old = before.get(name).copied();
        let value = match (name, old) {
            ("PATH", Some(old)) => widen_path(old, value),
            _ => value.into(),
        };
        if is_theirs && Command::validate_env_name(name).is_ok() && old != Some(&value) {
            code.extend([b"command export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat());
        }
    }
    code
}

/// A login shell often replaces the image's `PATH`, so only its new folders are taken, to the front or the back.
fn widen_path(old: &str, new: &str) -> String {
    let is_new = |folder: &&str| !old.split(':').any(|known| known == *folder);
    let front = new.split(':').take_while(is_new);
    let back = new.split(':').skip_while(is_new).filter(is_new);
    front.chain([old]).chain(back).collect::<Vec<_>>().join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_are_kept_and_the_images_path_survives() {
        let before = "PATH=/venv:/bin\0SAME=1\0FIXED=1\0";
        let after = "PATH=/nvm:/bin:/games\0SAME=1\0FIXED=2\0NEW=it's\0PWD=/\0a;b=1\0";
        assert_eq!(
            String::from_utf8(exports(before, after, &["FIXED".into()])).unwrap(),
            "command export NEW='it'\\''s'\ncommand export PATH='/nvm:/venv:/bin:/games'\n"
        );
    }
}
