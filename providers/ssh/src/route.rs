//! Works out how to reach a host. OpenSSH's own `ssh -G` reads the config, so `Include`, `Match`
//! and the order of precedence are exactly what the user's `ssh` does.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, ErrorKind, Result, expand_home};

use crate::{HostKeys, SshConfig};

const MAX_HOPS: usize = 8;

/// One machine on the way.
#[derive(Clone, Debug)]
pub(crate) struct Hop {
    /// What the user calls it.
    pub(crate) alias: String,
    pub(crate) hostname: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    pub(crate) identity_files: Vec<PathBuf>,
    pub(crate) identities_only: bool,
    pub(crate) agent: Option<PathBuf>,
    /// The name that its keys are filed under.
    pub(crate) key_name: String,
    /// That name with no port, which its certificate must have.
    pub(crate) principal: String,
    /// New keys go into the first.
    pub(crate) known_hosts: Vec<PathBuf>,
    pub(crate) revoked_keys: Vec<PathBuf>,
    pub(crate) host_keys: HostKeys,
    pub(crate) proxy_command: Option<String>,
}

/// What the user or a `ProxyJump` says outright.
#[derive(Clone, Debug, Default, PartialEq)]
struct Destination {
    host: String,
    user: Option<String>,
    port: Option<u16>,
}

impl Destination {
    /// Parses `[ssh://][USER@]HOST[:PORT]`.
    fn parse(text: &str) -> Self {
        let text = text.strip_prefix("ssh://").unwrap_or(text);
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user.into()), rest));
        let with_port = rest.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
        let (host, port) =
            with_port.and_then(|(host, port)| Some((host, Some(port.parse().ok()?)))).unwrap_or((rest, None));
        Self { host: host.trim_matches(['[', ']']).into(), user, port }
    }

    fn of(config: &SshConfig) -> Self {
        let parsed = Self::parse(&config.host);
        Self { user: config.user.clone().or(parsed.user), port: config.port.or(parsed.port), ..parsed }
    }

    /// Both names can end up in a `ProxyCommand`, which a shell reads.
    fn check(&self) -> Result<()> {
        let is_safe = |name: &str| {
            !name.is_empty()
                && !name.starts_with('-')
                && name.chars().all(|char| char.is_alphanumeric() || "._-:@+".contains(char))
        };
        match [&self.host].into_iter().chain(&self.user).find(|name| !is_safe(name)) {
            Some(name) => Err(Error::invalid(format!("{:?} is not a host or user name", one_line(name, 100)))),
            None if self.port == Some(0) => Err(Error::invalid("`port` must be above zero")),
            None => Ok(()),
        }
    }
}

pub(crate) fn check(config: &SshConfig) -> Result<()> {
    Destination::of(config).check()
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

/// The hops from the first to the host itself.
pub(crate) async fn resolve(config: &SshConfig) -> Result<Vec<Hop>> {
    let mut hops = Vec::new();
    let mut waiting = vec![Destination::of(config)];
    while let Some(destination) = waiting.pop() {
        destination.check()?;
        if hops.len() == MAX_HOPS {
            let host = &config.host;
            return Err(Error::invalid(format!("ProxyJump leads round in a circle from {host}: see ~/.ssh/config")));
        }
        let settings = Settings::of(&destination, config.ssh_config.as_deref()).await?;
        // Only the first hop of a list is reached by its own jumps.
        if waiting.is_empty()
            && let Some(jumps) = settings.one("proxyjump")
        {
            waiting.extend(jumps.split(',').map(Destination::parse));
        }
        hops.push(settings.hop(&destination));
    }
    let host = &mut hops[0];
    if let Some(key) = &config.identity_file {
        let key = expand_home(key);
        key.metadata().map_err(|error| {
            Error::new(ErrorKind::Auth, format!("cannot read `identity_file` {}", key.display())).with_source(error)
        })?;
        host.identity_files = vec![key];
        host.identities_only = true;
    }
    if let Some(file) = &config.known_hosts {
        host.known_hosts = vec![expand_home(file)];
    }
    host.host_keys = config.host_keys.unwrap_or(host.host_keys);
    hops.reverse();
    Ok(hops)
}

/// The output of `ssh -G`.
struct Settings(String);

impl Settings {
    async fn of(destination: &Destination, file: Option<&Path>) -> Result<Self> {
        let own = file.map_or(home().join(".ssh/config"), expand_home);
        // By itself `ssh` looks in the account's home folder, whatever HOME says.
        let mut usual = tempfile::NamedTempFile::new().context(|| "cannot make a temporary file (see TMPDIR)")?;
        let home = home().display().to_string();
        let includes = format!("Include \"{home}/.ssh/config\" /etc/ssh/ssh_config");
        writeln!(usual, "{includes}\nUserKnownHostsFile \"{home}/.ssh/known_hosts\"")
            .context(|| "cannot write a temporary file (see TMPDIR)")?;

        let mut ssh = tokio::process::Command::new("ssh");
        ssh.arg("-G").arg("-F").arg(if file.is_some() { &own } else { usual.path() }).stdin(Stdio::null());
        ssh.args(destination.user.iter().flat_map(|user| ["-l", user]));
        ssh.args(destination.port.iter().flat_map(|port| ["-p".into(), port.to_string()]));
        match sandfan_process::output(ssh.args(["--", &destination.host])).await {
            Ok(output) if output.status.success() => Ok(Self(String::from_utf8_lossy(&output.stdout).into())),
            Ok(output) => Err(Error::invalid(format!("ssh cannot read its config: {}", one_line(&output.stderr, 600)))),
            Err(error) if error.kind() == io::ErrorKind::NotFound && file.is_none() && !own.exists() => {
                Ok(Self(String::new()))
            }
            Err(error) => {
                Err(Error::other(format!("cannot run `ssh` to read {}: install OpenSSH's client", own.display()))
                    .with_source(error))
            }
        }
    }

    fn all<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let values = self.0.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '));
        values.filter(|value| *value != "none")
    }

    fn one<'a>(&'a self, key: &'a str) -> Option<&'a str> {
        self.all(key).next()
    }

    fn hop(&self, destination: &Destination) -> Hop {
        let hostname = self.one("hostname").unwrap_or(&destination.host).to_owned();
        let port = self.one("port").and_then(|port| port.parse().ok()).or(destination.port).unwrap_or(22);
        let named_user = self.one("user").or(destination.user.as_deref()).map(String::from);
        let user = named_user.or(std::env::var("USER").ok()).unwrap_or("root".into());
        let key_name = match self.one("hostkeyalias") {
            Some(alias) => alias.into(),
            None if port == 22 => hostname.clone(),
            None => format!("[{hostname}]:{port}"),
        };
        let principal = self.one("hostkeyalias").unwrap_or(&hostname).to_lowercase();
        let tokens = [
            ("%h", hostname.clone()),
            ("%p", port.to_string()),
            ("%r", user.clone()),
            ("%n", destination.host.clone()),
            ("%d", home().display().to_string()),
        ];
        let fill = |part: &str| tokens.iter().fold(part.to_owned(), |part, (token, value)| part.replace(token, value));
        let expand = |text: &str| text.split("%%").map(fill).collect::<Vec<_>>().join("%");
        let path = |text: &str| expand_home(expand(text).as_ref());
        let mut identity_files: Vec<_> = self.all("identityfile").map(path).collect();
        let key_files = self.all("userknownhostsfile").chain(self.all("globalknownhostsfile")).flat_map(split_paths);
        let mut known_hosts: Vec<_> = key_files.map(|file| path(&file)).collect();
        // With no `ssh` installed, these are its defaults.
        if self.0.is_empty() {
            identity_files = ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"].map(path).into();
            known_hosts = ["~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts"].map(path).into();
        }
        let agent = match self.0.lines().find_map(|line| line.strip_prefix("identityagent ")) {
            Some("none") => None,
            Some("SSH_AUTH_SOCK") | None => std::env::var_os("SSH_AUTH_SOCK").map(Into::into),
            Some(socket) => {
                socket.strip_prefix('$').map_or(Some(path(socket)), |name| std::env::var_os(name).map(Into::into))
            }
        };
        let is_lenient = matches!(self.one("stricthostkeychecking"), Some("false" | "no" | "accept-new"));
        Hop {
            alias: destination.host.clone(),
            identity_files,
            identities_only: self.one("identitiesonly") == Some("yes"),
            known_hosts,
            revoked_keys: self.all("revokedhostkeys").flat_map(split_paths).map(|file| path(&file)).collect(),
            host_keys: if is_lenient { HostKeys::AcceptNew } else { HostKeys::Strict },
            proxy_command: self.one("proxycommand").map(expand),
            agent,
            key_name,
            principal,
            hostname,
            port,
            user,
        }
    }
}

/// `ssh -G` prints a list of paths with no quotes, so a space starts a new one only before `/` or `~`.
fn split_paths(list: &str) -> Vec<String> {
    list.replace(" /", "\n/").replace(" ~", "\n~").lines().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destinations_parse_and_unsafe_ones_are_refused() {
        let parts = |text| {
            let Destination { host, user, port } = Destination::parse(text);
            format!("{user:?} {host} {port:?}")
        };
        assert_eq!(parts("me@corp@box:2222"), "Some(\"me@corp\") box Some(2222)");
        assert_eq!(parts("ssh://[::1]:22"), "None ::1 Some(22)");
        assert_eq!(parts("fe80::1"), "None fe80::1 None");
        for text in ["", "-oProxyCommand=x", "a b", "$(id)@host", "host;x", "`x`"] {
            assert!(Destination::parse(text).check().is_err(), "{text}");
        }
    }
}
