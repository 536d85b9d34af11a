//! What a run of the suite found, and its plain text.

pub(crate) mod bug;
mod junit;
mod markdown;

use std::fmt;

use sandfan_core::text::{counted, printable};
use serde::Serialize;

/// How one check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckStatus {
    /// The provider kept the promise.
    Passed,
    /// It did not.
    Failed,
    /// The provider lacks the capability, and refuses it as it should.
    Unsupported,
    /// The account's plan, balance or limits prevented the check. The provider is not to blame.
    Limited,
    /// The check could not be run.
    Skipped,
}

impl fmt::Display for CheckStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One line of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The check's name, as `group/promise`.
    pub name: String,
    /// How it came out.
    pub status: CheckStatus,
    /// Why it did not pass.
    pub reason: Option<String>,
    /// How long it took.
    pub seconds: f64,
    /// How many workspaces of its own it made.
    pub workspaces: usize,
    #[serde(skip)]
    pub(crate) evidence: Option<bug::Evidence>,
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<11} {}", self.status, self.name)?;
        if let Some(reason) = &self.reason {
            write!(f, ": {}", printable(reason))?;
        }
        Ok(())
    }
}

/// How long one kind of operation took, in seconds.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// How many were timed.
    pub samples: usize,
    /// The middle one.
    pub median: f64,
    /// The one that 95% did not exceed.
    pub p95: f64,
    /// The slowest.
    pub max: f64,
}

impl Latency {
    pub(crate) fn of(mut seconds: Vec<f64>) -> Option<Self> {
        seconds.sort_by(f64::total_cmp);
        let rank = |percent: usize| seconds.get((seconds.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { samples: seconds.len(), median: rank(50)?, p95: rank(95)?, max: rank(100)? })
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, p95, max] = [self.median, self.p95, self.max].map(|seconds| seconds * 1000.0);
        write!(f, "median {median:.0} ms, p95 {p95:.0} ms, max {max:.0} ms, of {}", self.samples)
    }
}

/// The latencies that a run saw. `None` where it timed nothing.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Latencies {
    /// Of each create, with its code, while other checks ran. Those that waited for room are left out.
    pub create: Option<Latency>,
    /// Of `true`, run ten times in a row after the last check.
    pub exec: Option<Latency>,
}

impl Latencies {
    fn iter(&self) -> impl Iterator<Item = (&'static str, Latency)> {
        [("create", self.create), ("exec", self.exec)].into_iter().filter_map(|(name, timed)| Some((name, timed?)))
    }
}

/// Starts the leftover that stands for a listing which failed.
pub(crate) const NOT_LISTED: &str = "what cannot be listed";
const SHUT_OUT: &str = "not passed: the suite got no workspace, so nothing was checked and nothing remains";

/// What a run of the [`Suite`](crate::Suite) found. `{}` prints what did not pass, the latencies, the
/// totals, and whether anything remains.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The provider's kind.
    pub provider: String,
    /// Every check that the filter chose, in the suite's order.
    pub checks: Vec<CheckResult>,
    /// How long creates and commands took.
    pub latency: Latencies,
    /// How many workspaces the suite made.
    pub workspaces: usize,
    /// How many snapshots it made.
    pub snapshots: usize,
    /// What it could not remove, or the provider still lists, each with the reason.
    pub leftovers: Vec<String>,
    /// Whether checks were skipped or limited and it got no workspace at all, so that nothing is proved.
    pub shut_out: bool,
    #[serde(skip)]
    pub(crate) versions: bug::Versions,
    #[serde(skip)]
    pub(crate) was_interrupted: bool,
}

impl Report {
    /// How many checks have this status.
    pub fn count(&self, status: CheckStatus) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }

    /// Whether there were checks, none failed, and nothing was left. An account that gave no workspace has not passed.
    pub fn passed(&self) -> bool {
        let is_untested = self.checks.is_empty() || self.shut_out;
        !is_untested && self.count(CheckStatus::Failed) == 0 && self.leftovers.is_empty()
    }

    /// A line for each leftover, or one that says that there is none.
    fn remains(&self) -> Vec<String> {
        let made = format!("{} and {}", counted(self.workspaces, "workspace"), counted(self.snapshots, "snapshot"));
        match &self.leftovers[..] {
            [] if self.shut_out => vec![SHUT_OUT.into()],
            [] => vec![format!("nothing remains: the suite made {made}, and the provider lists none of them")],
            left => left.iter().map(|leftover| format!("left behind {}", printable(leftover))).collect(),
        }
    }

    /// The totals, as one line.
    pub fn summary(&self) -> String {
        use CheckStatus::{Failed, Limited, Passed, Skipped, Unsupported};
        let totals = [Passed, Failed, Unsupported, Skipped].map(|status| format!("{} {status}", self.count(status)));
        let limited = match self.count(Limited) {
            0 => String::new(),
            count => format!(", {count} limited by the account"),
        };
        format!("{}: {}{limited}", self.provider, totals.join(", "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in self.checks.iter().filter(|check| check.status != CheckStatus::Passed) {
            writeln!(f, "{check}")?;
        }
        self.latency.iter().try_for_each(|(name, latency)| writeln!(f, "{name}: {latency}"))?;
        write!(f, "{}\n{}", self.summary(), self.remains().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn sample(reason: &str) -> Report {
        let check = |name: &str, status, reason: Option<&str>| CheckResult {
            name: name.into(),
            status,
            reason: reason.map(Into::into),
            seconds: 0.5,
            workspaces: 0,
            evidence: None,
        };
        let checks = vec![
            check("exec/one", CheckStatus::Passed, None),
            check("exec/two", CheckStatus::Failed, Some(reason)),
            check("capability/gpu", CheckStatus::Unsupported, None),
        ];
        let latency = Latencies { create: Latency::of(vec![0.3, 0.1, 0.2]), exec: None };
        let (leftovers, versions) = Default::default();
        Report {
            provider: "mine".into(),
            checks,
            latency,
            workspaces: 3,
            snapshots: 1,
            leftovers,
            shut_out: false,
            was_interrupted: false,
            versions,
        }
    }

    #[test]
    fn the_text_ends_with_what_remains() {
        let expected = "failed      exec/two: no\nunsupported capability/gpu\n\
                        create: median 200 ms, p95 300 ms, max 300 ms, of 3\n\
                        mine: 1 passed, 1 failed, 1 unsupported, 0 skipped\n\
                        nothing remains: the suite made 3 workspaces and 1 snapshot, and the provider lists none of them";
        assert_eq!(sample("no\x1b[31m").to_string(), expected);
    }
}
