//! HTTP/2 connections, through the environment's proxy.

use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use sandfan_core::{Error, Result};
use sandfan_http::Address;
use tokio_rustls::rustls::RootCertStore;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use crate::account::Account;

const CONNECT_TIME: Duration = Duration::from_secs(15);
const PING_EVERY: Duration = Duration::from_secs(30);
const PING_TIME: Duration = Duration::from_secs(20);
const WINDOW: u32 = 4 << 20;

/// Trusts the system's CAs, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name, and the account's further ones.
/// Reading them is slow, so all connections share the result.
pub(crate) async fn trust(account: &Account) -> Result<ClientTlsConfig> {
    if !account.servers.iter().any(Address::is_secure) {
        return Ok(ClientTlsConfig::new());
    }
    let loaded = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await;
    let found = loaded.map_err(|error| Error::other("cannot read the trusted CAs").with_source(error))?;
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(found.certs);
    if store.is_empty() && account.authorities.is_empty() {
        let error = Error::other("cannot set up TLS: install the system's CA certificates, or set SSL_CERT_FILE");
        return Err(match found.errors.into_iter().next() {
            Some(cause) => error.with_source(cause),
            None => error,
        });
    }
    let further = account.authorities.iter().map(Certificate::from_pem);
    Ok(ClientTlsConfig::new().trust_anchors(store.roots).ca_certificates(further))
}

/// A channel that connects when it is first used, and again whenever it has to.
pub(crate) fn channel(address: &Address, tls: &ClientTlsConfig) -> Result<Channel> {
    let unusable = |error| Error::other(format!("cannot set up a connection to {address}")).with_source(error);
    let mut endpoint = Endpoint::from_shared(address.origin())
        .map_err(unusable)?
        .connect_timeout(CONNECT_TIME)
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIME)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(16 * WINDOW);
    if address.is_secure() {
        endpoint = endpoint.tls_config(tls.clone()).map_err(unusable)?;
    }
    let is_direct =
        address.is_loopback() || std::env::var_os("MODAL_DISABLE_API_PROXY").is_some_and(|value| value == "1");
    let proxy = match Matcher::from_env().intercept(endpoint.uri()) {
        Some(proxy) if !is_direct => proxy,
        _ => return Ok(endpoint.connect_lazy()),
    };
    if proxy.uri().scheme_str() != Some("http") {
        return Err(Error::invalid("Modal is reached only through an http:// proxy: change it, or set NO_PROXY"));
    }
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    Ok(endpoint.connect_with_connector_lazy(tunnel))
}
