//! The pools of connections that a service and all its derivatives share.

use std::time::Duration;

use reqwest::{Certificate, Client, redirect, retry};
use sandfan_core::{Context, Error, Result};
use tokio::sync::OnceCell;

use crate::Address;

const CA_VARIABLES: [&str; 3] = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];
const CONNECT_TIME: Duration = Duration::from_secs(15);
/// Less than load balancers allow. If one closes a connection as we reuse it, the request is in doubt.
const IDLE_TIME: Duration = Duration::from_secs(20);
const MAX_IDLE: usize = 32;

/// A client for each kind of address, indexed by whether it is loopback and then by whether it is secure.
#[derive(Debug, Default)]
pub(crate) struct Connections([[OnceCell<Client>; 2]; 2]);

impl Connections {
    pub(crate) async fn to(&self, address: &Address) -> Result<&Client> {
        let is_loopback = address.is_loopback();
        let is_secure = address.is_secure();
        let build = async || {
            let built = tokio::task::spawn_blocking(move || build(is_loopback, is_secure)).await;
            built.map_err(|error| Error::other("cannot set up an HTTP client").with_source(error))?
        };
        self.0[usize::from(is_loopback)][usize::from(is_secure)].get_or_try_init(build).await
    }
}

fn build(is_loopback: bool, is_secure: bool) -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("sandfan/", env!("CARGO_PKG_VERSION")))
        .http1_only()
        .redirect(redirect::Policy::none())
        .retry(retry::never())
        .connect_timeout(CONNECT_TIME)
        .pool_idle_timeout(IDLE_TIME)
        .pool_max_idle_per_host(MAX_IDLE);
    // The default would also end a connection whose peer does not read for 30 s, as a command need not.
    #[cfg(target_os = "linux")]
    let builder = builder.tcp_user_timeout(None);
    let builder = match (is_loopback, is_secure) {
        (true, false) => builder.no_proxy().tls_certs_only([]),
        (true, true) => builder.no_proxy().tls_certs_merge(further_authorities()?),
        (false, _) => builder.tls_certs_merge(further_authorities()?),
    };
    let fix = "cannot set up TLS: install the system's CA certificates, or set SSL_CERT_FILE";
    builder.build().map_err(|error| Error::other(fix).with_source(error))
}

fn further_authorities() -> Result<Vec<Certificate>> {
    let mut seen = Vec::from_iter(std::env::var_os("SSL_CERT_FILE"));
    let mut authorities = Vec::new();
    for name in CA_VARIABLES {
        let Some(path) = std::env::var_os(name).filter(|path| !path.is_empty() && !seen.contains(path)) else {
            continue;
        };
        let pem = std::fs::read(&path).context(|| format!("cannot read {}, which {name} names", path.display()))?;
        let found = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
        let none = || Error::invalid(format!("{}, which {name} names, holds no PEM certificate", path.display()));
        authorities.extend(found.ok_or_else(none)?);
        seen.push(path);
    }
    Ok(authorities)
}
