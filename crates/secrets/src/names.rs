//! Tells a secret from a setting, by its name and its value.

/// A word of a secret's name ends in one of these, as in `API_KEY` and `PGPASSWORD`.
const ENDINGS: [&str; 8] = ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "WEBHOOK"];
/// Or it is one of these.
const WORDS: [&str; 4] = ["PASS", "PAT", "AUTHORIZATION", "DSN"];
/// Or it ends a longer name, as in `MYSQL_PWD`.
const LAST_WORDS: [&str; 3] = ["PWD", "PW", "SK"];

/// Vendors' keys start like this, whatever the variable is called.
const KEY_STARTS: [&str; 10] =
    ["sk-", "sk_live_", "sk_test_", "rk_live_", "ghp_", "gho_", "github_pat_", "glpat-", "xoxb-", "xoxp-"];
const MIN_VENDOR_KEY: usize = 20;

/// With one of these in its name, a number is a setting.
const QUANTITIES: [&str; 12] =
    ["MAX", "MIN", "NUM", "COUNT", "LIMIT", "BUDGET", "SIZE", "LENGTH", "TTL", "TIMEOUT", "EXPIRY", "TOKENS"];
/// A name that ends in one of these says something about a secret, and holds none.
const DESCRIPTIONS: [&str; 11] =
    ["FILE", "PATH", "DIR", "NAME", "TYPE", "HEADER", "ENDPOINT", "ALGORITHM", "PROVIDER", "BACKEND", "MODE"];
/// Before `KEY` or `TOKEN`, these make it another kind.
const OTHER_KINDS: [&str; 9] = ["PUBLIC", "PUBLISHABLE", "SORT", "CACHE", "PARTITION", "EOS", "BOS", "PAD", "STOP"];

/// The words of `apiKey`, `api-key` or `API_KEY`, in capitals.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for char in name.chars() {
        if char.is_ascii_uppercase() && spaced.ends_with(|last: char| last.is_ascii_lowercase()) {
            spaced.push(' ');
        }
        spaced.push(if char.is_ascii_alphabetic() { char } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_uppercase).collect()
}

fn has_secret_word(name: &str) -> bool {
    let words = words(name);
    let is_secret_word = |(index, word): (usize, &String)| {
        let singular = word.strip_suffix('S').unwrap_or(word);
        let names_a_secret = ENDINGS.iter().any(|ending| singular.ends_with(ending)) || WORDS.contains(&word.as_str());
        let is_of_another_kind = index > 0 && OTHER_KINDS.contains(&words[index - 1].as_str());
        names_a_secret && !is_of_another_kind
    };
    let has_last_word = matches!(&words[..], [_, .., last] if LAST_WORDS.contains(&last.as_str()));
    // Git's `GIT_CONFIG_KEY_0` names a setting.
    !name.starts_with("GIT_CONFIG_KEY_") && (has_last_word || words.iter().enumerate().any(is_secret_word))
}

/// Whether the value is a number that sets a quantity, or names a file.
pub(crate) fn is_plainly_no_secret(name: &str, value: &str) -> bool {
    let is_number = value.trim().replace(['_', ','], "").parse::<f64>().is_ok();
    let is_quantity = words(name).iter().any(|word| QUANTITIES.contains(&word.as_str()));
    let is_path = value.starts_with('/') && std::env::split_paths(value).any(|path| path.exists());
    (is_number && is_quantity) || is_path
}

/// Whether a variable, or a setting in a file, seems to hold a secret.
pub fn is_secret(name: &str, value: &str) -> bool {
    let is_description = words(name).last().is_some_and(|word| DESCRIPTIONS.contains(&word.as_str()));
    let is_vendors_key = value.len() >= MIN_VENDOR_KEY && KEY_STARTS.iter().any(|start| value.starts_with(start));
    is_vendors_key || (has_secret_word(name) && !is_description && !is_plainly_no_secret(name, value))
}

/// The `PASSWORD` of `scheme://user:PASSWORD@host`.
pub(crate) fn password_in_url(value: &str) -> Option<&str> {
    let (_scheme, rest) = value.split_once("://")?;
    let (login, _host) = rest.split(['/', ' ']).next()?.rsplit_once('@')?;
    login.split_once(':').map(|(_user, password)| password)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_settings() {
        let secrets =
            "GITHUB_TOKEN PGPASSWORD apiKey SECRET_KEY_BASE AWS_SECRET_ACCESS_KEY DB_PASS API_TOKENS _authToken";
        for name in secrets.split(' ') {
            assert!(is_secret(name, "a1b2c3d4"), "{name}");
        }
        assert!(is_secret("PIN_PASSWORD", "123456") && is_secret("MYSQL_PWD", "a1b2c3d4"));
        assert!(is_secret("BILLING", "sk_test_dummy0000000000") && !is_secret("PWD", "/no/longer/there"));
        let settings = [
            ("MAX_TOKENS", "100000"),
            ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "128_000"),
            ("TOKEN_LIMIT", "1e6"),
            ("TOKENIZER", "bert-base"),
            ("KEYBOARD_LAYOUT", "dvorak"),
            ("SORT_KEY", "created_at"),
            ("TOKEN_FILE", "token.txt"),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/dev/null"),
        ];
        for (name, value) in settings {
            assert!(!is_secret(name, value), "{name}");
        }
        assert_eq!(password_in_url("postgres://app:p@ss@db:5432/x"), Some("p@ss"));
        assert_eq!(password_in_url("https://example.com:8080/a@b"), None);
    }
}
