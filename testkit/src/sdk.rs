//! The vendors' own Python SDKs, in a network namespace from which only an emulator can be reached.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use sandfan_emulators::{Emulator, Recorded};

use crate::{Project, Ran, require, tools_dir};

/// One of the modules in `testkit/sdk`.
#[derive(Debug)]
pub struct Sdk {
    module: &'static str,
    project: Project,
}

impl Sdk {
    /// The module for a vendor.
    pub fn find(module: &'static str) -> Self {
        require(tools_dir().join("sdk/requirements.txt").exists(), "the vendors' SDKs");
        Self { module, project: Project::new() }
    }

    /// Calls a function of the module's, which must succeed.
    #[track_caller]
    pub fn call(&self, emulator: &Emulator, function: &str) -> Ran {
        // A launcher such as pyenv's would need the user's home folder.
        let python = Ran::from(Command::new("python3").args(["-c", "import sys; print(sys.executable, end='')"]));
        let mut command = self.project.command("bwrap");
        command.args(["--unshare-user", "--unshare-net", "--die-with-parent"]).args(crate::bind_host_files());
        command.args([&python.stdout(), "-BS"]);
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("sdk/harness.py"));
        command.arg(emulator.socket()).args([&emulator.url(), self.module, function]);
        Ran::from(command.env("PYTHONPATH", tools_dir().join("sdk")).envs(emulator.environment())).exits(0)
    }

    /// Holds our client to the SDK. `ours` has recorded a client that used every call it has. The
    /// SDK must make each of those calls on `theirs`, but for those that it does not offer, and our requests must fit its models.
    #[track_caller]
    pub fn vouch_for(&self, ours: &Emulator, theirs: &[&Emulator], calls: usize, not_offered: &[&str]) {
        let used = routes(ours.requests());
        let driven = routes(theirs.iter().flat_map(|emulator| emulator.requests()));
        assert_eq!(used.difference(&driven).collect::<Vec<_>>(), not_offered, "the SDK did not make these calls");
        assert_eq!(used.len(), calls, "our client made these calls: {used:#?}");
        self.call(ours, "validate");
    }
}

/// Each method and path, with `*` for what looks like an id.
fn routes(requests: impl IntoIterator<Item = Recorded>) -> BTreeSet<String> {
    let is_id =
        |part: &str| part.len() > 2 && !part.contains('.') && (part.len() > 19 || part.contains(char::is_numeric));
    let route = |request: Recorded| {
        let is_rpc = request.path.split('/').nth(1).is_some_and(|service| service.contains('.'));
        let parts: Vec<_> =
            request.path.split('/').map(|part| if !is_rpc && is_id(part) { "*" } else { part }).collect();
        format!("{} {}", request.method, parts.join("/"))
    };
    requests.into_iter().map(route).collect()
}
