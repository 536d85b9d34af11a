//! What the key may do, and what the organization's plan and wallet allow.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Daytona, bad_request, detailed_error, error};
use crate::call::{Answer, Reply};

/// Daytona sets this for each organization, and does not publish it.
const MAX_PERSISTENT: usize = 20;
const OUT_OF_CAPACITY_FOR: Duration = Duration::from_secs(600);

pub(super) fn limit_exceeded(limit: &str) -> Reply {
    detailed_error(429, "LIMIT_EXCEEDED", &format!("the organization has reached {limit}"), json!({ "limit": limit }))
}

impl Daytona {
    /// A key has only the permissions that were chosen for it.
    pub(super) fn permissions(&self) -> Vec<&'static str> {
        let mut permissions = vec!["write:sandboxes"];
        if !self.world.has_quirk("key-cannot-delete") {
            permissions.push("delete:sandboxes");
        }
        if !self.world.has_quirk("key-without-images") {
            permissions.extend(["write:images", "delete:images"]);
        }
        permissions
    }

    pub(super) fn authorize(&self, method: &str, path: &[&str]) -> Answer<()> {
        let resource = match path {
            ["images", ..] | ["sandboxes", _, "images"] => "images",
            ["sandboxes", ..] => "sandboxes",
            _ => return Ok(()),
        };
        let deletes_at_expiry = |id| self.find(id).is_ok_and(|vm| vm.life().on_timeout == "delete");
        let action = match (method, path) {
            ("GET", _) => "read",
            ("DELETE", _) => "delete",
            (_, ["sandboxes", id, "lifecycle-policy"]) if deletes_at_expiry(id) => "delete",
            _ => "write",
        };
        let needed = format!("{action}:{resource}");
        // Whoever may write or delete may also read.
        let grants = |held: &&str| *held == needed || (action == "read" && held.ends_with(resource));
        if self.permissions().iter().any(grants) { Ok(()) } else { Err(error(403, "FORBIDDEN", "access denied")) }
    }

    pub(super) fn check_wallet(&self) -> Answer<()> {
        if self.world.has_quirk("empty-wallet") {
            Err(error(402, "INSUFFICIENT_BALANCE", "the organization's balance is too low"))
        } else {
            Ok(())
        }
    }

    /// Refuses a create that is valid, but that this account cannot have now.
    pub(super) fn check_account(&self, request: &Value) -> Answer<()> {
        self.check_wallet()?;
        if request["gpu"].as_u64() > Some(1) && !self.world.has_quirk("paid-plan") {
            return Err(bad_request("gpu is above the plan's limit of 1"));
        }
        if request["persistent"] == true {
            self.check_persistence()?;
        }
        if self.world.has_quirk("no-capacity") && self.world.now() < self.started + OUT_OF_CAPACITY_FOR {
            let source = json!({ "source": "DAYTONA_ROUTER" });
            return Err(detailed_error(503, "PLACEMENT_UNAVAILABLE", "no runner can take the sandbox", source));
        }
        Ok(())
    }

    fn check_persistence(&self) -> Answer<()> {
        if self.world.has_quirk("no-pausing") {
            return Err(bad_request("linux sandboxes cannot be persistent"));
        }
        let held = self.all().iter().filter(|vm| vm.request["persistent"] == true && !vm.is_deleted()).count();
        if held >= MAX_PERSISTENT || self.world.has_quirk("no-persistent-room") {
            Err(limit_exceeded("max_persistent_vms"))
        } else {
            Ok(())
        }
    }
}
