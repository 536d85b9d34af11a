//! Templates, and the sizes that they allow.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde_json::Value;

use super::{E2b, coded_error};
use crate::call::Answer;
use crate::machine::Disk;
use crate::world::random_id;

pub(super) const TEAM: &str = "emulated-team";
/// The memory of `base`, which is also what a template that was built for a range starts with.
pub(super) const USUAL_MEMORY_MB: u64 = 512;
const USUAL_CPUS: u64 = 2;
const TALKATIVE_PROFILE: &str = "echo 'Welcome!'\nexport PATH=$HOME/.local/bin:/usr/bin:/bin\n";

#[derive(Clone)]
pub(super) struct Template {
    pub(super) id: String,
    pub(super) alias: String,
    pub(super) envd_version: &'static str,
    cpus: RangeInclusive<u64>,
    memory_mb: RangeInclusive<u64>,
    /// Its `/etc/profile`.
    pub(super) profile: Option<&'static str>,
    /// What a snapshot saved.
    pub(super) disk: Option<Arc<Disk>>,
}

impl Template {
    fn new(alias: &str, cpus: RangeInclusive<u64>, memory_mb: RangeInclusive<u64>) -> Self {
        let id = random_id(20);
        Self { id, alias: alias.into(), envd_version: "0.6.13", cpus, memory_mb, profile: None, disk: None }
    }

    /// `base` is as E2B's is. The size of its `claude` is not published, and a self-hosted server has none.
    /// The others stand for a team's own. `outdated` only says that its envd is old.
    pub(super) fn public(is_self_hosted: bool) -> Vec<Self> {
        let mut templates = vec![
            Self::new("base", 2..=2, 512..=512),
            Self::new("flexible", 1..=8, 128..=8192),
            Self::new("small", 1..=1, 256..=256),
            Self { envd_version: "0.5.1", ..Self::new("outdated", 2..=2, 512..=512) },
        ];
        if !is_self_hosted {
            templates.push(Self { profile: Some(TALKATIVE_PROFILE), ..Self::new("claude", 2..=2, 2048..=2048) });
        }
        templates
    }

    pub(super) fn is_called(&self, reference: &str) -> bool {
        let name = reference.strip_suffix(":default").unwrap_or(reference);
        name == self.id || name.strip_prefix(&format!("{TEAM}/")).unwrap_or(name) == self.alias
    }
}

impl E2b {
    /// The CPUs and the MiB of memory that a create gets.
    pub(super) fn size(&self, template: &Template, request: &Value) -> Answer<(u64, u64)> {
        let pick = |field: &str, code: &str, range: &RangeInclusive<u64>, step: u64, usual: u64| {
            let refuse = |reason: &str, message: &str| Err(coded_error(400, &format!("{code}_{reason}"), message));
            let (least, most) = (*range.start(), *range.end());
            match request[field].as_u64().filter(|_| !self.world.has_quirk("old-server")) {
                None => Ok(usual.clamp(least, most)),
                Some(_) if !self.has_team_features() => {
                    refuse("disabled", "Resizable templates are not enabled for your team")
                }
                Some(size) if range.contains(&size) && size % step == 0 => Ok(size),
                Some(size) if least == most => {
                    refuse("not_resizable", &format!("{field} {size} is not available: the template has {least}"))
                }
                Some(size) => refuse("out_of_range", &format!("{field} {size} must be between {least} and {most}")),
            }
        };
        let cpus = pick("cpuCount", "sandbox_cpu_count", &template.cpus, 1, USUAL_CPUS)?;
        Ok((cpus, pick("memoryMB", "sandbox_memory", &template.memory_mb, 128, USUAL_MEMORY_MB)?))
    }
}
