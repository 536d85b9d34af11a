//! Logs in with key files and the SSH agent. It never asks for a password or a passphrase.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use russh::client::Handle;
use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::{HashAlg, PrivateKeyWithHashAlg, PublicKey};
use sandfan_core::{Error, ErrorKind, Result};
use tokio::net::UnixStream;

use crate::connection::{HostCheck, broken};
use crate::route::Hop;

enum Candidate {
    File(PathBuf),
    Agent(Box<AgentIdentity>),
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    [path.as_os_str(), suffix.as_ref()].into_iter().collect::<std::ffi::OsString>().into()
}

/// The public half of a key file, which can be read without its passphrase.
fn public_half(path: &Path) -> Option<PublicKey> {
    let beside =
        [with_suffix(path, ".pub"), path.into()].into_iter().find_map(|path| russh::keys::load_public_key(path).ok());
    beside.or_else(|| Some(russh::keys::PrivateKey::from_openssh(std::fs::read(path).ok()?).ok()?.public_key().clone()))
}

/// A server allows few tries, so the keys that the config names come before the agent's others.
fn candidates(hop: &Hop, mut held: Vec<AgentIdentity>) -> Vec<Candidate> {
    let mut ordered = Vec::new();
    for path in hop.identity_files.iter().filter(|path| path.exists()) {
        let public = public_half(path);
        let is_same = |identity: &mut AgentIdentity| {
            public.as_ref().is_some_and(|key| key.key_data() == identity.public_key().key_data())
        };
        let in_agent: Vec<_> = held.extract_if(.., is_same).map(|identity| Candidate::Agent(identity.into())).collect();
        ordered.extend(if in_agent.is_empty() { vec![Candidate::File(path.clone())] } else { in_agent });
    }
    if !hop.identities_only {
        ordered.extend(held.into_iter().map(|identity| Candidate::Agent(identity.into())));
    }
    ordered
}

pub(crate) async fn log_in(session: &mut Handle<HostCheck>, hop: &Hop) -> Result<()> {
    let mut agent = match &hop.agent {
        Some(socket) => AgentClient::connect_uds(socket).await.ok(),
        None => None,
    };
    let held = match &mut agent {
        Some(agent) => agent.request_identities().await.unwrap_or_default(),
        None => Vec::new(),
    };
    // Some hosts, such as those behind Tailscale, ask for nothing. Asking costs no try.
    if session.authenticate_none(&hop.user).await.map_err(broken)?.success() {
        return Ok(());
    }
    let mut tried = Vec::new();
    for candidate in candidates(hop, held) {
        let (name, accepted) = match (candidate, &mut agent) {
            (Candidate::File(path), _) => (path.display().to_string(), with_file(session, hop, &path).await),
            (Candidate::Agent(identity), Some(agent)) => {
                (format!("the agent's key {:?}", identity.comment()), with_agent(session, hop, *identity, agent).await)
            }
            (Candidate::Agent(_), None) => continue,
        };
        match accepted {
            Ok(true) => return Ok(()),
            Ok(false) => tried.push(name),
            Err(why) => tried.push(format!("{name} ({why})")),
        }
    }
    let tried = if tried.is_empty() { "no key was found".into() } else { format!("tried {}", tried.join(", ")) };
    let fix = "set `identity_file`, or add a key that the host accepts with `ssh-add`";
    Err(Error::new(ErrorKind::Auth, format!("{} refused the login of {}: {tried}; {fix}", hop.alias, hop.user)))
}

/// With no hash, RSA means SHA-1, which servers no longer accept.
async fn hash_for(session: &Handle<HostCheck>, key: &PublicKey) -> Option<HashAlg> {
    if key.algorithm().is_rsa() {
        session.best_supported_rsa_hash().await.ok().flatten().unwrap_or(Some(HashAlg::Sha256))
    } else {
        None
    }
}

async fn with_file(session: &mut Handle<HostCheck>, hop: &Hop, path: &Path) -> Result<bool, String> {
    let key = russh::keys::load_secret_key(path, None).map_err(|error| match error {
        russh::keys::Error::KeyIsEncrypted => "it has a passphrase".to_owned(),
        other => format!("unreadable: {other}"),
    })?;
    let hash = hash_for(session, key.public_key()).await;
    let key = PrivateKeyWithHashAlg::new(Arc::new(key), hash);
    if let Ok(certificate) = russh::keys::load_openssh_certificate(with_suffix(path, "-cert.pub"))
        && let Ok(result) = session.authenticate_openssh_cert(&hop.user, key.clone(), certificate).await
        && result.success()
    {
        return Ok(true);
    }
    let result = session.authenticate_publickey(&hop.user, key).await;
    result.map(|result| result.success()).map_err(|error| error.to_string())
}

async fn with_agent(
    session: &mut Handle<HostCheck>,
    hop: &Hop,
    identity: AgentIdentity,
    agent: &mut AgentClient<UnixStream>,
) -> Result<bool, String> {
    let hash = hash_for(session, &identity.public_key()).await;
    let result = match identity {
        AgentIdentity::PublicKey { key, .. } => session.authenticate_publickey_with(&hop.user, key, hash, agent).await,
        AgentIdentity::Certificate { certificate, .. } => {
            session.authenticate_certificate_with(&hop.user, certificate, hash, agent).await
        }
    };
    result.map(|result| result.success()).map_err(|error| error.to_string())
}
