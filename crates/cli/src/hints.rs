//! Words the libraries' hints in this program's commands and flags.

use sandfan::runner::{GcReport, RunState};
use sandfan::{Error, Hint};

fn word(hint: &Hint) -> String {
    match hint {
        Hint::Resume => "`sandfan resume` goes on with the run".into(),
        Hint::Cancel { run } => format!("`sandfan cancel {run}` saves the work"),
        Hint::Gc => "`sandfan gc` saves and removes what runs have left".into(),
        Hint::KeptUnsaved { workspace } => format!(
            "`sandfan resume` tries again, `sandfan ws exec {workspace} -- ...` reaches it, and \
             `sandfan ws destroy {workspace}` saves and removes it"
        ),
        Hint::Destroy { workspace } => format!("`sandfan ws destroy {workspace}` saves what was last fetched"),
        Hint::Discard { workspace } => format!("`sandfan ws destroy --discard {workspace}` gives the work up"),
        Hint::IncludeUncommitted => "--dirty includes what is not committed".into(),
        Hint::ChooseBase => "name the newer commit with --base, or your uncommitted changes with --dirty".into(),
        Hint::ChooseBranch => "name another branch with --into".into(),
        Hint::GiveVerify => "give --verify a command".into(),
        Hint::SkipVerify => "--no-verify merges without its `verify`".into(),
        Hint::Force => "--force goes ahead".into(),
        Hint::DeclarePort => "name the port when the workspace is created (`ports` in a task, `--port` by hand)".into(),
        Hint::Init => "`sandfan init` writes a starter config".into(),
        Hint::ListWorkspaces => "`sandfan ws ls` lists the workspaces".into(),
        Hint::KeepWorkspaces => "`sandfan run --keep` keeps workspaces".into(),
        Hint::LogMore => "`sandfan doctor -vv` shows more".into(),
        other => other.to_string(),
    }
}

/// `text`, followed by the way out if there is one.
pub(crate) fn hinted(text: &str, hint: Option<&Hint>) -> String {
    match hint {
        Some(hint) => format!("{text}; {}", word(hint)),
        None => text.into(),
    }
}

/// An error with its causes and its way out.
pub(crate) fn explain(error: &Error) -> String {
    hinted(&format!("{error:#}"), error.hint())
}

/// Moves a hint into the text that it belongs to.
pub(crate) fn append(text: &mut Option<String>, hint: &mut Option<Hint>) {
    if let Some(text) = text {
        *text = hinted(text, hint.take().as_ref());
    }
}

/// The state, with each hint moved into its error or its notice.
pub(crate) fn in_state(mut state: RunState) -> RunState {
    for task in &mut state.tasks {
        append(&mut task.error, &mut task.hint);
        for (notice, hint) in task.notices.iter_mut().zip(&mut task.notice_hints) {
            *notice = hinted(notice, hint.take().as_ref());
        }
    }
    state
}

/// The report, with each hint moved into its reason. Those about errors follow the first error.
pub(crate) fn in_gc_report(mut report: GcReport) -> GcReport {
    for workspace in &mut report.workspaces {
        append(&mut workspace.reason, &mut workspace.hint);
    }
    if let Some(error) = report.errors.first_mut() {
        for hint in report.hints.drain(..) {
            *error = hinted(error, Some(&hint));
        }
    }
    report
}
