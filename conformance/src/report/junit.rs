use sandfan_core::text::printable;

use crate::{CheckResult, CheckStatus, Report};

/// Makes any text fit for an attribute.
fn escape(text: &str) -> String {
    let escape = |char| match char {
        '&' | '<' | '>' | '"' | '\n' | '\t' => format!("&#{};", u32::from(char)),
        '\u{fffe}' | '\u{ffff}' => String::new(),
        _ => char.to_string(),
    };
    printable(text).chars().map(escape).collect()
}

fn case(check: &CheckResult) -> String {
    let (group, name) = check.name.split_once('/').unwrap_or_default();
    let reason = escape(check.reason.as_deref().unwrap_or("unsupported"));
    let verdict = match check.status {
        CheckStatus::Passed => String::new(),
        CheckStatus::Failed => format!(r#"<failure message="{reason}"/>"#),
        CheckStatus::Unsupported | CheckStatus::Limited | CheckStatus::Skipped => {
            format!(r#"<skipped message="{reason}"/>"#)
        }
    };
    format!(r#"    <testcase classname="{group}" name="{name}" time="{:.3}">{verdict}</testcase>"#, check.seconds)
}

impl Report {
    /// The report as JUnit XML. Latencies are properties, in seconds, and the last case says whether anything remains.
    pub fn to_junit(&self) -> String {
        let status =
            if self.leftovers.is_empty() && !self.shut_out { CheckStatus::Passed } else { CheckStatus::Failed };
        let (name, reason) = ("cleanup/nothing_remains".into(), Some(self.remains().join("\n")));
        let last = CheckResult { name, status, reason, seconds: 0.0, workspaces: 0, evidence: None };
        let (provider, tests) = (escape(&self.provider), self.checks.len() + 1);
        let failures = self.count(CheckStatus::Failed) + usize::from(status == CheckStatus::Failed);
        let skipped = self.checks.len() - self.count(CheckStatus::Passed) - self.count(CheckStatus::Failed);
        let mut lines = vec![
            r#"<?xml version="1.0" encoding="UTF-8"?>"#.to_owned(),
            "<testsuites>".into(),
            format!(
                r#"  <testsuite name="{provider}" tests="{tests}" failures="{failures}" errors="0" skipped="{skipped}">"#
            ),
            "    <properties>".into(),
        ];
        for (name, latency) in self.latency.iter() {
            for (figure, value) in [("median", latency.median), ("p95", latency.p95), ("max", latency.max)] {
                lines.push(format!(r#"      <property name="{name}.{figure}" value="{value:.4}"/>"#));
            }
        }
        lines.push("    </properties>".into());
        lines.extend(self.checks.iter().chain([&last]).map(case));
        lines.join("\n") + "\n  </testsuite>\n</testsuites>"
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reason_stays_text() {
        let xml = crate::report::tests::sample("\"/><b>&\n\0").to_junit();
        assert!(xml.contains(r#"<failure message="&#34;/&#62;&#60;b&#62;&#38;&#10;"/>"#), "{xml}");
        assert!(xml.contains(r#"tests="4" failures="1" errors="0" skipped="1""#), "{xml}");
    }
}
