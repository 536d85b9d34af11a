//! The clouds through which Claude Code can reach its models, in place of Anthropic's own service.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::adapter::Service;
use crate::agent::is_on;

pub(super) const SERVICES: &[Service] = &[
    Service {
        name: "Amazon Bedrock",
        switches: &["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_MANTLE"],
        settings: &[
            "AWS_REGION",
            "AWS_DEFAULT_REGION",
            "ANTHROPIC_BEDROCK_BASE_URL",
            "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
            "ANTHROPIC_BEDROCK_REGION_PREFIX",
            "ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION",
        ],
        logins: &["AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_SKIP_BEDROCK_AUTH", "CLAUDE_CODE_SKIP_MANTLE_AUTH"],
        account_keys: AWS_KEYS,
        advice: "set AWS_BEARER_TOKEN_BEDROCK, or name AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any AWS_SESSION_TOKEN in `pass_env`",
    },
    Service {
        name: "Microsoft Foundry",
        switches: &["CLAUDE_CODE_USE_FOUNDRY"],
        settings: &["ANTHROPIC_FOUNDRY_RESOURCE", "ANTHROPIC_FOUNDRY_BASE_URL"],
        logins: &["ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN", "CLAUDE_CODE_SKIP_FOUNDRY_AUTH"],
        account_keys: &["AZURE_CLIENT_SECRET"],
        advice: "set ANTHROPIC_FOUNDRY_API_KEY, or name AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET in `pass_env`",
    },
    Service {
        name: "Claude on AWS",
        switches: &["CLAUDE_CODE_USE_ANTHROPIC_AWS"],
        settings: &["AWS_REGION", "AWS_DEFAULT_REGION", "ANTHROPIC_AWS_WORKSPACE_ID", "ANTHROPIC_AWS_BASE_URL"],
        logins: &["ANTHROPIC_AWS_API_KEY", "CLAUDE_CODE_SKIP_ANTHROPIC_AWS_AUTH"],
        account_keys: AWS_KEYS,
        advice: "set ANTHROPIC_AWS_API_KEY, or name AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any AWS_SESSION_TOKEN in `pass_env`",
    },
    Service {
        name: "Claude on Google Cloud",
        switches: &["CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD"],
        settings: &[
            "ANTHROPIC_GOOGLE_CLOUD_PROJECT",
            "ANTHROPIC_GOOGLE_CLOUD_WORKSPACE_ID",
            "ANTHROPIC_GOOGLE_CLOUD_BASE_URL",
        ],
        logins: &["CLAUDE_CODE_SKIP_ANTHROPIC_GOOGLE_CLOUD_AUTH"],
        account_keys: &["GOOGLE_APPLICATION_CREDENTIALS"],
        advice: GOOGLE_ADVICE,
    },
    Service {
        name: "Google Vertex AI",
        switches: &["CLAUDE_CODE_USE_VERTEX"],
        settings: &["CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID", "ANTHROPIC_VERTEX_BASE_URL"],
        logins: &["CLAUDE_CODE_SKIP_VERTEX_AUTH"],
        account_keys: &["GOOGLE_APPLICATION_CREDENTIALS"],
        advice: GOOGLE_ADVICE,
    },
];

const AWS_KEYS: &[&str] = &["AWS_SECRET_ACCESS_KEY", "AWS_WEB_IDENTITY_TOKEN_FILE"];
const GOOGLE_ADVICE: &str =
    "`include` a service account's key file, and set the task's `env.GOOGLE_APPLICATION_CREDENTIALS` to its path";

/// A settings file of the project's or the user's that turns a switch on, and that switch. Claude Code's set-up
/// writes it there, and not to the environment.
pub(super) fn switch_in_settings(project: &Path) -> Option<(PathBuf, &'static str)> {
    let chosen = std::env::var_os("CLAUDE_CONFIG_DIR").map(PathBuf::from);
    let own = chosen.or_else(|| Some(std::env::home_dir()?.join(".claude"))).map(|folder| folder.join("settings.json"));
    let of_project = ["settings.local.json", "settings.json"].map(|name| project.join(".claude").join(name));
    let files = Vec::from_iter(of_project.into_iter().chain(own).filter_map(|path| Some((read(&path)?, path))));
    let switched_on = |switch: &&'static str| {
        // The first file that names a switch decides.
        let (value, path) = files.iter().find_map(|(settings, path)| Some((settings["env"].get(switch)?, path)))?;
        is_on(crate::parser::text(value)).then(|| (path.clone(), *switch))
    };
    SERVICES.iter().flat_map(|service| service.switches).find_map(switched_on)
}

fn read(path: &Path) -> Option<Value> {
    // A repository can put a link to anything there.
    if !path.is_file() {
        return None;
    }
    let text = sandfan_core::text::decode(path.display(), &std::fs::read(path).ok()?).ok()?;
    serde_json::from_str(&text).ok()
}
