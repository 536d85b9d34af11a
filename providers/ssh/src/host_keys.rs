//! Decides whether a host is who it claims to be, by its key or by its certificate.

use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use russh::Preferred;
use russh::keys::ssh_key::known_hosts::Marker;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKeyOrCertificate};
use sandfan_core::text::one_line;
use sandfan_core::{Context, Error, ErrorKind, Result};
use wildmatch::WildMatch;

use crate::HostKeys;
use crate::known_hosts::{self, Entry};
use crate::route::Hop;

/// Several connections may meet one new host at the same moment.
static LEARNING: Mutex<()> = Mutex::new(());

fn refuse(message: String) -> Result<()> {
    Err(Error::new(ErrorKind::Auth, message))
}

fn describe(key: &KeyData) -> String {
    format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256))
}

fn marked(entries: &[Entry], marker: Option<Marker>) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(move |entry| entry.marker == marker)
}

/// Asks the host for what we can check: a certificate if it has an authority, and then the types of key that we know.
pub(crate) fn prefer_known(hop: &Hop, preferred: &mut Preferred) -> Result<()> {
    let entries = known_hosts::entries(hop)?;
    let is_same = |one: Algorithm, other: &Algorithm| one == *other || (one.is_rsa() && other.clone().is_rsa());
    preferred.key.to_mut().sort_by_key(|offered| {
        let known = marked(&entries, None).filter(|entry| is_same(entry.key.algorithm(), offered));
        // Keys for this very port come first, then those for the bare name, then unknown types.
        known.map(|entry| u8::from(entry.lacks_port)).min().unwrap_or(u8::MAX)
    });
    if marked(&entries, Some(Marker::CertAuthority)).next().is_some() {
        preferred.host_key_certificates = preferred.key.clone();
    }
    Ok(())
}

pub(crate) fn verify(hop: &Hop, shown: &PublicKeyOrCertificate) -> Result<()> {
    let _alone = LEARNING.lock();
    let entries = known_hosts::entries(hop)?;
    let (key, certificate) = match shown {
        PublicKeyOrCertificate::PublicKey { key, .. } => (key.key_data(), None),
        PublicKeyOrCertificate::Certificate(certificate) => (certificate.public_key(), Some(certificate)),
    };
    check_not_revoked(hop, &entries, "the host key", key)?;
    if let Some(certificate) = certificate {
        check_not_revoked(hop, &entries, "the certificate authority", certificate.signature_key())?;
    }

    // As with `ssh`, a key for the bare name counts only where the port has none of its own.
    let for_this_port = marked(&entries, None).find(|entry| !entry.lacks_port);
    let counts = |entry: &Entry| !entry.lacks_port || for_this_port.is_none();
    if marked(&entries, None).any(|entry| counts(entry) && entry.key == *key) {
        return Ok(());
    }
    let is_authority =
        |signer: &KeyData| marked(&entries, Some(Marker::CertAuthority)).any(|entry| entry.key == *signer);
    if let Some(certificate) = certificate.filter(|certificate| is_authority(certificate.signature_key())) {
        return check_certificate(hop, certificate);
    }

    let name = &hop.key_name;
    let shown = describe(key);
    let signer = certificate.map_or(String::new(), |certificate| {
        let signer = describe(certificate.signature_key());
        format!(", and no @cert-authority line for it has the signer of its certificate ({signer})")
    });
    match (for_this_port, hop.host_keys) {
        (Some(Entry { place, .. }), _) => refuse(format!(
            "the host key of {name} has changed to {shown}, and someone may be listening in; if the change is expected, \
             remove the old key at {place} (`ssh-keygen -R '{name}'`)"
        )),
        (None, HostKeys::AcceptNew) => known_hosts::learn(hop, key),
        (None, _) => refuse(format!(
            "the host key of {name} is unknown ({shown}){signer}: check it by connecting once with `ssh {}`, or set \
             host_keys = \"accept-new\" in your own config",
            hop.alias
        )),
    }
}

fn check_not_revoked(hop: &Hop, entries: &[Entry], role: &str, key: &KeyData) -> Result<()> {
    let subject = format!("{role} of {} ({})", hop.key_name, describe(key));
    if let Some(entry) = marked(entries, Some(Marker::Revoked)).find(|entry| entry.key == *key) {
        return refuse(format!("{subject} is revoked at {}", entry.place));
    }
    for path in &hop.revoked_keys {
        let list = std::fs::read(path).context(|| format!("cannot read RevokedHostKeys {}", path.display()))?;
        if list.starts_with(b"SSHKRL") {
            let problem = "is a binary revocation list, which sandfan cannot check: list the keys as text";
            return refuse(format!("{} {problem}", path.display()));
        }
        if known_hosts::listed_keys(&String::from_utf8_lossy(&list)).any(|listed| listed == *key) {
            return refuse(format!("{subject} is revoked in {}", path.display()));
        }
    }
    Ok(())
}

/// For a certificate that names a trusted signer.
fn check_certificate(hop: &Hop, certificate: &Certificate) -> Result<()> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let names = certificate.valid_principals();
    let signer = certificate.signature_key().fingerprint(HashAlg::Sha256);
    // A certificate with no names is for every host.
    let is_for_host = names.is_empty() || names.iter().any(|name| WildMatch::new(name).matches(&hop.principal));
    let problem = if !certificate.cert_type().is_host() {
        "is for a user, not a host".into()
    } else if now < certificate.valid_after() {
        "is not valid yet by this machine's clock".into()
    } else if now >= certificate.valid_before() {
        "has expired by this machine's clock".into()
    } else if !is_for_host {
        format!("is for {}, not {}", one_line(names.join(", "), 200), hop.principal)
    } else if !certificate.critical_options().is_empty() {
        "has critical options, which no host certificate may have".into()
    } else if certificate.signature().algorithm() == (Algorithm::Rsa { hash: None }) {
        "is signed with SHA-1".into()
    } else if certificate.validate_at(now, [&signer]).is_err() {
        "has a false signature".into()
    } else {
        return Ok(());
    };
    refuse(format!("the host certificate of {} {problem}: ask whoever runs the host for a new one", hop.key_name))
}
