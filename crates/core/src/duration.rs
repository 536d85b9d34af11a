use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};

use crate::text::one_line;
use crate::{Error, Result};

/// Parses a duration as config files write it: `90s`, `30m`, `1h 30m`, `7d`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let with_days = || text.trim().parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    let parsed = text.trim().parse().ok().or_else(with_days).and_then(|signed| Duration::try_from(signed).ok());
    parsed.filter(|duration| !duration.is_zero()).ok_or_else(|| {
        let fix = "write a number above zero with a unit, as in \"90s\", \"30m\" or \"1h 30m\"";
        Error::invalid(format!("{:?} is not a duration: {fix}", one_line(text, 70)))
    })
}

/// Writes a duration as [`parse_duration`] reads it.
pub fn format_duration(duration: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(duration).unwrap_or(SignedDuration::MAX))
}
