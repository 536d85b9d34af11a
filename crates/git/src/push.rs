//! The only git command that leaves this machine.

use std::process::Stdio;

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Context, Error, Result};

use crate::Repo;

impl Repo {
    async fn line(&self, verb: &'static str, argument: &str) -> Option<String> {
        let output = self.git(verb).arg(argument).run().await.ok()?;
        Some(String::from_utf8_lossy(&output).trim().to_owned()).filter(|line| !line.is_empty())
    }

    /// The remote `named`, or else the one that `git push` would use for a new branch.
    pub async fn push_remote(&self, named: Option<&str>) -> Result<String> {
        let listing = self.git("remote").run().await?;
        let listing = String::from_utf8_lossy(&listing);
        let remotes = Vec::from_iter(listing.lines());
        let usual = self.line("config --get", "remote.pushDefault").await;
        let sole = if let [sole] = remotes[..] { Some(sole) } else { None };
        match named.or(usual.as_deref()).or(sole).unwrap_or("origin") {
            name if remotes.contains(&name) => Ok(name.into()),
            _ if remotes.is_empty() => {
                Err(Error::invalid("the repository has no remote: add one with `git remote add`"))
            }
            name => {
                Err(Error::invalid(format!("there is no remote `{}`; {}", one_line(name, 70), suggest(name, remotes))))
            }
        }
    }

    /// The `OWNER/NAME` at the end of the URL that `remote` is pushed to, or `None` for a folder on this machine.
    pub async fn hosted_name(&self, remote: &str) -> Option<String> {
        hosted_name(&self.line("remote get-url --push --", remote).await?)
    }

    /// The name on its remote of the branch that `HEAD` follows, if it follows one.
    pub async fn upstream_branch(&self) -> Option<String> {
        let head = self.line("symbolic-ref -q", "HEAD").await?;
        let upstream = self.line("for-each-ref --format=%(upstream:remoteref)", &head).await?;
        upstream.strip_prefix("refs/heads/").map(Into::into)
    }

    /// Pushes a branch under its own name, never by force. Unlike every other method, this runs the
    /// user's hooks, which upload LFS content and look for secrets, and it may ask for a password.
    pub async fn push(&self, remote: &str, branch: &str) -> Result<()> {
        let mut git = tokio::process::Command::new("git");
        for name in sandfan_process::REPOSITORY_VARIABLES {
            git.env_remove(name);
        }
        git.current_dir(self.root()).args(["push", "--quiet", "--no-follow-tags", "--", remote]);
        let git = git.arg(format!("refs/heads/{branch}:refs/heads/{branch}")).stdin(Stdio::null());
        let output = sandfan_process::output(git.kill_on_drop(true)).await.context(|| "cannot start git")?;
        if !output.status.success() {
            return Err(Error::other(format!("git push failed: {}", one_line(&output.stderr, 1000))));
        }
        Ok(())
    }
}

fn hosted_name(url: &str) -> Option<String> {
    let path = match url.split_once("://") {
        Some(("file", _)) => return None,
        Some((_, rest)) => rest.split_once('/')?.1,
        // To git, `HOST:PATH` is a folder if a slash comes before the colon.
        None => url.split_once(':').filter(|(host, _)| !host.contains('/'))?.1,
    };
    let mut parts = path.trim_end_matches('/').trim_end_matches(".git").rsplit('/');
    let (name, owner) = (parts.next()?, parts.next().filter(|owner| !owner.is_empty())?);
    Some(format!("{owner}/{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_url_with_a_host_has_an_owner() {
        for url in ["https://user:key@host/me/it.git", "ssh://git@host:22/me/it/", "git@host:me/it.git", "host:/me/it"]
        {
            assert_eq!(hosted_name(url).as_deref(), Some("me/it"), "{url}");
        }
        for url in ["../me/it", "/srv/me:x/it", "file:///me/it", "https://user:key@host/it", "host:it"] {
            assert_eq!(hosted_name(url), None, "{url}");
        }
    }
}
