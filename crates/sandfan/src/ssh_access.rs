//! Lets OpenSSH's own client, and whatever builds on it, into a workspace.
//!
//! No port is opened. The client runs a `ProxyCommand` that starts `sshd -i` in the workspace, over
//! the provider's own channel. The image needs OpenSSH's server, and the host `ssh-keygen`.

use std::ffi::OsStr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sandfan_core::text::one_line;
use sandfan_core::{AnyWorkspace, Command, Context, Error, ErrorKind, Labels, Result, Workspace, WorkspaceId};

/// Prints the user's name, or nothing if there is no server. `$0` is the folder for the server's files.
const PROBE: &str = r#"PATH=$PATH:/usr/sbin:/usr/local/sbin:/sbin; command -v sshd >/dev/null || exit 0
    mkdir -p "$0" && chmod 700 "$0" && : >>"$0/host_key" && chmod 600 "$0/host_key" && id -un"#;

/// A session gets the workspace's `PATH`, which its image may have set.
const SERVE: &str = r#"cd "${0%/*}" || exit
sshd=$(PATH=$PATH:/usr/sbin:/usr/local/sbin:/sbin; command -v sshd)
mkdir -p /run/sshd 2>/dev/null
exec "$sshd" -i -e -f /dev/null -h "$PWD/host_key" -o "AuthorizedKeysFile \"$PWD/authorized_keys\"" -o LogLevel=FATAL \
  -o AuthenticationMethods=publickey -o PermitRootLogin=prohibit-password -o StrictModes=no \
  -o "Subsystem sftp internal-sftp" -o "SetEnv \"PATH=$PATH\""
"#;

/// The way into one workspace.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SshAccess {
    /// The workspace, which is also the host's name in `known_hosts`.
    pub id: WorkspaceId,
    /// Who to log in as.
    pub user: String,
    /// The private key, which opens this workspace alone.
    pub identity_file: PathBuf,
    /// A file with this workspace's host key alone.
    pub known_hosts: PathBuf,
    /// A script in the workspace. Run with `sh`, it speaks SSH on its stdin and stdout.
    pub server: PathBuf,
}

async fn make_key(path: &Path) -> Result<String> {
    if !path.exists() {
        let mut keygen = tokio::process::Command::new("ssh-keygen");
        keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "sandfan", "-f"]).arg(path);
        let made = sandfan_process::output(&mut keygen).await;
        let made = made.context(|| "cannot run ssh-keygen: install OpenSSH's client")?;
        if !made.status.success() {
            return Err(Error::other(format!("ssh-keygen failed: {}", one_line(&made.stderr, 300))));
        }
    }
    std::fs::read_to_string(path.with_extension("pub")).context(|| format!("cannot read {}.pub", path.display()))
}

impl SshAccess {
    /// Makes two keys in `folder`, unless they are there, and sets the workspace up with them.
    pub async fn grant(workspace: &AnyWorkspace, folder: &Path) -> Result<Self> {
        let (files, id) = (workspace.files(), workspace.id().clone());
        let inside = files.scratch().join("ssh");
        let probed = workspace.exec(&Command::shell(PROBE).arg(&inside)).await?;
        let user = probed.stdout_text().trim().to_owned();
        if !Labels::is_valid(&user) {
            let why = if probed.status.success() && user.is_empty() {
                "it has no `sshd`: use an image with openssh-server".into()
            } else {
                format!("its user needs a plain name in /etc/passwd {}", one_line(&probed.stderr, 200))
            };
            return Err(Error::new(ErrorKind::Unsupported, format!("SSH cannot reach {id}, since {}", why.trim())));
        }
        let cannot_write = || format!("cannot write to {}", folder.display());
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).context(cannot_write)?;
        let [identity_file, host_key, known_hosts] = ["id", "host_key", "known_hosts"].map(|name| folder.join(name));
        let (authorized, host_public) = (make_key(&identity_file).await?, make_key(&host_key).await?);
        std::fs::write(&known_hosts, format!("{id} {host_public}")).context(cannot_write)?;
        let host_private = std::fs::read(&host_key).context(|| format!("cannot read {}", host_key.display()))?;
        let server = inside.join("serve");
        tokio::try_join!(
            files.write(inside.join("host_key"), host_private),
            files.write(inside.join("authorized_keys"), authorized),
            files.write(&server, SERVE),
        )?;
        Ok(Self { id, user, identity_file, known_hosts, server })
    }

    /// A `Host` block for `ssh -F` or `Include`. `exec` is a command line that runs its further
    /// arguments in the workspace, such as `sandfan ws exec ID --`. `alias` is a second name for the host.
    pub fn config(&self, exec: &[&OsStr], alias: Option<&str>) -> Result<String> {
        let text = |word: &OsStr| {
            let fits = word.to_str().filter(|text| !text.contains(char::is_control));
            fits.map(|text| text.replace('%', "%%"))
                .ok_or_else(|| Error::invalid(format!("an SSH config cannot hold {word:?}")))
        };
        let path = |path: &Path| {
            text(path.as_os_str()).map(|path| format!("\"{}\"", path.replace('\\', "\\\\").replace('"', "\\\"")))
        };
        let words = exec.iter().copied().chain(["sh".as_ref(), self.server.as_os_str()]);
        let words =
            words.map(|word| Ok(format!("'{}'", text(word)?.replace('\'', r"'\''")))).collect::<Result<Vec<_>>>()?;
        let Self { id, user, .. } = self;
        let alias = alias.filter(|alias| Labels::is_valid(alias)).unwrap_or_default();
        let lines = [
            format!("Host {id} {alias}").trim_end().to_owned(),
            format!("User {user}"),
            format!("ProxyCommand {}", words.join(" ")),
            format!("IdentityFile {}", path(&self.identity_file)?),
            format!("UserKnownHostsFile {}", path(&self.known_hosts)?),
            format!("HostKeyAlias {id}"),
            "IdentitiesOnly yes\n  StrictHostKeyChecking yes\n  UpdateHostKeys no\n  ForwardAgent no".into(),
        ];
        Ok(lines.join("\n  "))
    }
}
