//! Finds the token and the server as Modal's own tools do.

use std::io;
use std::path::PathBuf;

use sandfan_cloud::settings::{self, Found};
use sandfan_core::text::suggest;
use sandfan_core::{Context, Error, ErrorKind, Result, Secret};
use sandfan_http::Address;
use toml::{Table, Value};

use crate::ModalConfig;

const NO_ACTIVE_PROFILE: &str = "needs exactly one active profile: run `modal profile activate`, or set MODAL_PROFILE";
const SERVERS: &str = "https://api.modal.com,https://api.modal2.com";

pub(crate) struct Account {
    pub(crate) token_id: Found,
    pub(crate) token_secret: Found,
    /// In order of preference.
    pub(crate) servers: Vec<Address>,
    /// Empty leaves the choice to the server.
    pub(crate) environment: String,
    pub(crate) builder_version: Option<String>,
    /// Further trusted CAs, as PEM.
    pub(crate) authorities: Vec<Vec<u8>>,
}

/// One table of `~/.modal.toml`.
#[derive(Default)]
struct Profile {
    keys: Table,
    origin: String,
}

impl Account {
    pub(crate) fn find(config: &ModalConfig) -> Result<Self> {
        // A profile's server and environment belong to its own token.
        let has_own_token = config.token_secret.is_some() && config.profile.is_none();
        let profile = if has_own_token { Profile::default() } else { Profile::read(config)? };
        let find = |key: &str, configured: Option<&str>| {
            let variable = format!("MODAL_{}", key.to_uppercase());
            let origin = format!("`{key}` of {}, or set {variable}", profile.origin);
            settings::find(key, configured, &[&variable])
                .or_else(|| Found::new(profile.keys.get(key)?.as_str()?, origin))
        };
        let text = |key, configured| find(key, configured).map(|found| found.value.expose().to_owned());
        let token = |key, configured: &Option<Secret>| {
            let fix = "set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or run `modal token new`";
            find(key, configured.as_ref().map(Secret::expose))
                .ok_or_else(|| Error::new(ErrorKind::Auth, format!("there is no Modal `{key}`: {fix}")))
        };
        let servers = find("server_url", config.server_url.as_deref());
        let (urls, origin) = servers.as_ref().map_or((SERVERS, ""), |found| (found.value.expose(), &found.origin));
        let mut files = Vec::from_iter(text("extra_ca_cert_file", None).map(PathBuf::from));
        if let Some(folder) = text("extra_ca_cert_dir", None) {
            let entries = std::fs::read_dir(&folder).context(|| format!("cannot read {folder}, Modal's extra CAs"))?;
            files.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
        }
        let read = |path: PathBuf| std::fs::read(&path).context(|| format!("cannot read the CA in {}", path.display()));
        Ok(Self {
            token_id: token("token_id", &config.token_id)?,
            token_secret: token("token_secret", &config.token_secret)?,
            servers: urls.split(',').map(|url| Address::parse(url, origin)).collect::<Result<_>>()?,
            environment: text("environment", config.environment.as_deref()).unwrap_or_default(),
            builder_version: text("image_builder_version", None),
            authorities: files.into_iter().map(read).collect::<Result<_>>()?,
        })
    }
}

impl Profile {
    fn read(config: &ModalConfig) -> Result<Self> {
        let named = std::env::var_os("MODAL_CONFIG_PATH").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = named.unwrap_or_else(|| std::env::home_dir().unwrap_or("/".into()).join(".modal.toml"));
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            read => read.context(|| format!("cannot read {}", path.display()))?,
        };
        let wanted = settings::find("profile", config.profile.as_deref(), &["MODAL_PROFILE"]);
        Self::choose(&text, wanted.as_ref().map(|found| found.value.expose()), &path.to_string_lossy())
            .map_err(|problem| Error::new(ErrorKind::Auth, format!("{} {problem}", path.display())))
    }

    fn choose(text: &str, wanted: Option<&str>, file: &str) -> Result<Self, String> {
        // The parser's own message would quote the line, and so the token.
        let tables: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start).min(text.len())];
            format!("is not TOML, at line {}", before.split(|&byte| byte == b'\n').count())
        })?;
        let is_active = |table: &Value| table.get("active").and_then(Value::as_bool) == Some(true);
        let active: Vec<_> =
            tables.iter().filter(|(_, table)| is_active(table)).map(|(name, _)| name.as_str()).collect();
        let name = match (wanted, &active[..]) {
            (Some(name), _) if !tables.contains_key(name) => {
                return Err(format!("has no profile `{name}`; {}", suggest(name, tables.keys().map(String::as_str))));
            }
            (Some(name), _) | (None, &[name]) => name,
            (None, []) if tables.len() < 2 => "default",
            _ => return Err(NO_ACTIVE_PROFILE.into()),
        };
        let keys = tables.get(name).and_then(Value::as_table).cloned().unwrap_or_default();
        Ok(Self { keys, origin: format!("the profile `{name}` in {file}") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_is_the_named_one_or_the_active_one_or_the_default() {
        let id = |text, wanted| Profile::choose(text, wanted, "").map(|profile| profile.keys["token_id"].to_string());
        let two = "[work]\ntoken_id = 1\n[home]\ntoken_id = 2\nactive = true";
        assert_eq!(id(two, None).unwrap(), "2");
        assert_eq!(id(two, Some("work")).unwrap(), "1");
        assert_eq!(id("[default]\ntoken_id = 3", None).unwrap(), "3");
        assert!(id(two, Some("wrok")).unwrap_err().contains("did you mean `work`"));
        assert!(id("[a]\n[b]", None).unwrap_err().contains("MODAL_PROFILE"));
        assert_eq!(id("[a]\ntoken_secret = as-hunter2", None).unwrap_err(), "is not TOML, at line 2");
    }
}
