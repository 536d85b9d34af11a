//! The `sandfan-emulator` command, with curl as its client.
#![allow(clippy::disallowed_methods, clippy::unwrap_used)]

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use base64::Engine;
use sandfan_testkit::{Project, Ran};
use serde_json::{Value, json};

const EMULATOR: &str = env!("CARGO_BIN_EXE_sandfan-emulator");

#[test]
fn it_prints_its_variables_isolates_its_sandboxes_and_leaves_nothing() {
    let project = Project::new();
    let mut command = project.command(EMULATOR);
    command.args(["e2b", "--creates-per-second", "0"]);
    let mut emulator = command.env("TMPDIR", project.home()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(emulator.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let variables: Value = serde_json::from_str(&line).unwrap();
    let [url, key] = ["E2B_API_URL", "E2B_API_KEY"].map(|name| variables[name].as_str().unwrap());
    let curl =
        |path: &str, args: &[&str]| Ran::from(project.command("curl").args(["-s", &format!("{url}{path}")]).args(args));
    let create =
        || curl("/v2/sandboxes", &["-H", &format!("x-api-key: {key}"), "-d", r#"{"templateID":"base"}"#]).json();
    let run = |sandbox: &Value, line: &str| {
        let start = json!({ "process": { "cmd": "sh", "args": ["-c", line] } }).to_string();
        project.write("../start", [&[0][..], &(start.len() as u32).to_be_bytes(), start.as_bytes()].concat());
        let [id, token] = ["sandboxID", "envdAccessToken"].map(|name| sandbox[name].as_str().unwrap());
        let headers = format!("e2b-sandbox-id: {id}\ne2b-sandbox-port: 49983\nx-access-token: {token}\n");
        project.write("../headers", headers + "content-type: application/connect+json");
        let events = curl("/process.Process/Start", &["-H", "@../headers", "--data-binary", "@../start"]).stdout();
        let text = events.split_once(r#""stdout":""#).unwrap().1.split('"').next().unwrap();
        String::from_utf8(base64::prelude::BASE64_STANDARD.decode(text).unwrap()).unwrap()
    };

    let (first, second) = (create(), create());
    assert_eq!(run(&first, "touch ~/mine /tmp/mine; setsid sleep 6543 >/dev/null 2>&1 & whoami"), "user\n");
    let look = format!("echo $(ls -d ~/mine /tmp/mine {:?}; pgrep sleep; touch /usr/x && echo wrote).", project.root());
    assert_eq!(run(&second, &look), ".\n");
    assert_eq!(curl("/_emulator/traffic", &[]).json()["created"], 2);
    curl("/_emulator/faults", &["-d", r#"{"route": "GET /v2", "fault": "lost_reply"}"#]).exits(0);
    curl("/v2/sandboxes", &[]).exits(52);

    Ran::from(Command::new("kill").arg(emulator.id().to_string())).exits(0);
    assert!(emulator.wait().unwrap().success());
    assert_eq!(project.sh("ls -A ../home; pgrep -fx 'sleep 6543' || :"), "");
}

#[test]
fn an_unknown_quirk_lists_the_known_ones() {
    Ran::from(Command::new(EMULATOR).args(["e2b", "--quirk", "nope"])).exits(2).says(["\"nope\"", "old-server"]);
}
