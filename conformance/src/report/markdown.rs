use sandfan_core::text::one_line;

use crate::{CheckResult, Report};

/// Makes any text fit for a table's cell.
fn escape(text: &str) -> String {
    let backslash = |char| r"\`*_[]<>|&~!@#".contains(char).then_some('\\');
    one_line(text, 2000).chars().flat_map(|char| backslash(char).into_iter().chain([char])).collect()
}

fn row(CheckResult { name, status, reason, seconds, .. }: &CheckResult) -> String {
    format!("| `{name}` | {status} | {seconds:.1} | {} |\n", escape(reason.as_deref().unwrap_or_default()))
}

impl Report {
    /// The report as Markdown: the totals, the latencies, every check, and whether anything remains.
    pub fn to_markdown(&self) -> String {
        let latencies: String = self.latency.iter().map(|(name, latency)| format!("- {name}: {latency}\n")).collect();
        let rows: String = self.checks.iter().map(row).collect();
        let remains = Vec::from_iter(self.remains().iter().map(|line| escape(line))).join("\n\n");
        let head = "| check | status | seconds | reason |\n|---|---|---|---|";
        format!("# {}\n\n{latencies}\n{head}\n{rows}\n{remains}", escape(&self.summary()))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reason_stays_text_in_its_cell() {
        let text = crate::report::tests::sample("a|b\n<img> [c](d)").to_markdown();
        assert!(text.contains(r"| `exec/two` | failed | 0.5 | a\|b \<img\> \[c\](d) |"), "{text}");
    }
}
