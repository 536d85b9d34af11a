//! Finds the key and the addresses as E2B's own tools do.

use std::io;

use sandfan_cloud::settings::{self, Found};
use sandfan_core::{Context, Error, ErrorKind, Result, Secret};
use sandfan_http::Address;
use serde_json::Value;

use crate::E2bConfig;

/// These have one host for all sandboxes, which spares a connection and a name for each.
const SHARED_HOST_DOMAINS: [&str; 3] = ["e2b.app", "e2b.dev", "e2b.pro"];
pub(crate) const ENVD_PORT: u16 = 49983;

pub(crate) struct Account {
    pub(crate) key: Found,
    pub(crate) api: Address,
    domain: String,
    sandboxes: Option<Address>,
}

impl Account {
    pub(crate) fn find(config: &E2bConfig) -> Result<Self> {
        let address = |found: Found| Address::parse(found.value.expose(), &found.origin);
        let domain = match settings::find("domain", config.domain.as_deref(), &["E2B_DOMAIN"]) {
            Some(Found { value, .. }) if is_domain(value.expose()) => value.expose().to_owned(),
            Some(found) => return Err(Error::invalid(format!("{} must be a domain, as in e2b.app", found.origin))),
            None => SHARED_HOST_DOMAINS[0].into(),
        };
        let api = settings::find("api_url", config.api_url.as_deref(), &["E2B_API_URL"]);
        let api = api.map_or_else(|| Address::parse(&format!("https://api.{domain}"), "E2B_DOMAIN"), address)?;
        let sandboxes = settings::find("sandbox_url", config.sandbox_url.as_deref(), &["E2B_SANDBOX_URL"]);
        let key = match settings::find("api_key", config.api_key.as_ref().map(Secret::expose), &["E2B_API_KEY"]) {
            Some(key) => key,
            None => key_of_the_cli()?.ok_or_else(|| {
                Error::new(ErrorKind::Auth, "there is no E2B key: set E2B_API_KEY, or run `e2b auth login`")
            })?,
        };
        Ok(Self { key, api, domain, sandboxes: sandboxes.map(address).transpose()? })
    }

    fn domain<'a>(&'a self, named_by_server: Option<&'a str>) -> &'a str {
        named_by_server.filter(|domain| is_domain(domain)).unwrap_or(&self.domain)
    }

    /// Where a sandbox's agent, envd, answers.
    pub(crate) fn envd(&self, sandbox: &str, domain: Option<&str>) -> Result<Address> {
        let url = match (&self.sandboxes, self.domain(domain)) {
            (Some(address), _) => return Ok(address.clone()),
            (None, domain) if SHARED_HOST_DOMAINS.contains(&domain) => format!("https://sandbox.{domain}"),
            (None, _) => self.port_url(sandbox, domain, ENVD_PORT),
        };
        Address::parse(&url, "the sandbox's domain")
    }

    pub(crate) fn port_url(&self, sandbox: &str, domain: Option<&str>, port: u16) -> String {
        let scheme = if self.sandboxes.as_ref().is_none_or(Address::is_secure) { "https" } else { "http" };
        format!("{scheme}://{port}-{sandbox}.{}", self.domain(domain))
    }
}

fn is_domain(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:".contains(&byte))
}

fn key_of_the_cli() -> Result<Option<Found>> {
    let Some(path) = std::env::home_dir().map(|home| home.join(".e2b/config.json")) else { return Ok(None) };
    let json = match std::fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.context(|| format!("cannot read {}: set E2B_API_KEY instead", path.display()))?,
    };
    let config: Value = serde_json::from_slice(&json).map_err(|_| {
        Error::new(ErrorKind::Auth, format!("{} is not JSON: set E2B_API_KEY, or run `e2b auth login`", path.display()))
    })?;
    let origin = format!("the key in {}, or set E2B_API_KEY", path.display());
    Ok(["projectApiKey", "teamApiKey"].iter().find_map(|field| Found::new(config[field].as_str()?, &origin)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e2bs_own_domains_share_one_host_and_a_strange_one_is_not_followed() {
        let (key, api) = (Found::new("key", "test").unwrap(), Address::parse("https://api.invalid", "").unwrap());
        let account = Account { key, api, domain: "e2b.app".into(), sandboxes: None };
        let host = |domain| account.envd("iabc", domain).unwrap().to_string();
        assert_eq!(host(None), "sandbox.e2b.app");
        assert_eq!(host(Some("own.invalid")), "49983-iabc.own.invalid");
        assert_eq!(host(Some("x@other.invalid/")), "sandbox.e2b.app");
        assert_eq!(account.port_url("iabc", None, 80), "https://80-iabc.e2b.app");
    }
}
