use std::path::PathBuf;

use sandfan_git::History;
use serde::Deserialize;

/// The settings of an [`SshProvider`](crate::SshProvider). What is not set comes from `~/.ssh/config`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct SshConfig {
    /// A name from `~/.ssh/config`, a host name or an address, with or without `USER@`.
    pub host: String,
    /// The account.
    pub user: Option<String>,
    /// The port.
    pub port: Option<u16>,
    /// The one private key to log in with. If it has a passphrase, it must be in the SSH agent.
    pub identity_file: Option<PathBuf>,
    /// The one file of host keys to trust.
    pub known_hosts: Option<PathBuf>,
    /// What to do about a host that has no known key.
    pub host_keys: Option<HostKeys>,
    /// A file to read in place of `~/.ssh/config`.
    pub ssh_config: Option<PathBuf>,
    /// The folder there that holds the workspaces: absolute, or relative to the home folder.
    /// `.sandfan` by default.
    pub root: Option<PathBuf>,
    /// The numbers of the GPUs to hand out, each to one workspace at a time.
    #[serde(default)]
    pub gpus: Vec<u32>,
    /// How much history a workspace gets.
    #[serde(default)]
    pub history: History,
    /// Whether Git LFS files get their content, where this machine has it. On by default.
    #[serde(default = "on")]
    pub lfs: bool,
    /// `.gitignore` patterns of ignored files to copy in.
    #[serde(default)]
    pub include: Vec<String>,
}

fn on() -> bool {
    true
}

impl SshConfig {
    /// The keys that a file in a repository must not set: one can run a program, and the other
    /// lowers a guard.
    pub const USER_KEYS: &[&str] = &["ssh_config", "host_keys"];

    /// The default settings for `host`.
    pub fn new(host: impl Into<String>) -> Self {
        let (user, port, identity_file, known_hosts, host_keys, ssh_config, root, history, include) =
            Default::default();
        Self {
            host: host.into(),
            user,
            port,
            identity_file,
            known_hosts,
            host_keys,
            ssh_config,
            root,
            gpus: Vec::new(),
            history,
            lfs: true,
            include,
        }
    }
}

/// What to do about a host that has no known key. A changed or revoked key is always refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum HostKeys {
    /// Refuse it. The default, unless `StrictHostKeyChecking` is `no` or `accept-new` for the host.
    Strict,
    /// Trust it, and add its key to the known hosts.
    AcceptNew,
}
