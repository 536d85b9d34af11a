use std::fmt;

use sandfan_core::text::printable;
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
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<11} {}", self.status, self.name)?;
        self.reason.iter().try_for_each(|reason| write!(f, ": {}", printable(reason)))
    }
}

/// What a run of the [`Suite`](crate::Suite) found. `{}` prints what did not pass, and the totals.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The provider's kind.
    pub provider: String,
    /// Every check that the filter chose, in the suite's order.
    pub checks: Vec<CheckResult>,
    /// What the suite made and could not remove, each with the reason.
    pub leftovers: Vec<String>,
}

impl Report {
    /// How many checks have this status.
    pub fn count(&self, status: CheckStatus) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }

    /// Whether there were checks, none failed, and nothing was left.
    pub fn passed(&self) -> bool {
        !self.checks.is_empty() && self.count(CheckStatus::Failed) == 0 && self.leftovers.is_empty()
    }

    /// The totals, as one line.
    pub fn summary(&self) -> String {
        use CheckStatus::{Failed, Passed, Skipped, Unsupported};
        let totals = [Passed, Failed, Unsupported, Skipped].map(|status| format!("{} {status}", self.count(status)));
        format!("{}: {}", self.provider, totals.join(", "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in self.checks.iter().filter(|check| check.status != CheckStatus::Passed) {
            writeln!(f, "{check}")?;
        }
        self.leftovers.iter().try_for_each(|leftover| writeln!(f, "left behind {}", printable(leftover)))?;
        f.write_str(&self.summary())
    }
}
