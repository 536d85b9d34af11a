use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use sandfan_core::{Command, ErrorKind, Workspace, random_token};

use super::Outcome;
use super::helpers::{FOREVER, kind, living, pattern, scratch_word, sh};
use crate::context::Cx;

checks![
    exit_codes_are_results,
    death_by_signal_is_128_plus_its_number,
    stdout_and_stderr_stay_apart,
    silence_is_empty_output,
    arguments_arrive_literally,
    the_longest_argument_works_and_a_longer_one_is_refused,
    malformed_commands_are_refused,
    variables_arrive_literally_and_last_one_command,
    a_variable_can_be_removed,
    variables_reach_no_command_line,
    commands_start_in_the_work_tree,
    the_working_directory_is_relative_or_absolute,
    a_missing_program_is_an_error,
    programs_are_found_by_path_and_on_the_commands_own_path,
    stdin_is_empty_by_default,
    stdin_arrives_whole_and_ends,
    unread_stdin_is_no_error,
    output_past_the_limit_is_cut_and_counted,
    a_background_child_does_not_hang_exec,
    short_commands_run_once_and_lose_nothing,
    there_is_no_terminal_and_no_stray_descriptor,
    home_is_writable,
    a_background_childs_output_reaches_no_later_command: 1,
];

/// Text that a shell, a here-document or a terminal would change.
fn awkward_words() -> Vec<Vec<u8>> {
    let words =
        ["", " a  b ", "it's", "\"$x\" `id` $(id)", "cat <<EOF\nx\nEOF\n", "\\n\\", "* ~ ! %s", "-n", "é😀", "end #"];
    words.into_iter().map(Vec::from).chain([(1..=255).collect(), vec![0xe2]]).collect()
}

async fn exit_codes_are_results(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for code in [0, 1, 42, 126, 127, 255] {
        let status = workspace.exec(&Command::shell(format!("exit {code}"))).await?.status;
        ensure_eq!((status.code(), status.success(), status.timed_out()), (code, code == 0, false));
    }
    Ok(())
}

async fn death_by_signal_is_128_plus_its_number(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for (signal, code) in [("TERM", 143), ("KILL", 137), ("INT", 130)] {
        let output = workspace.exec(&Command::shell(format!("kill -{signal} $$; sleep {FOREVER}"))).await?;
        ensure_eq!((output.status.code(), output.stderr_text().as_ref()), (code, ""));
    }
    Ok(())
}

async fn stdout_and_stderr_stay_apart(cx: Cx) -> Outcome {
    let output = cx.shared().await?.exec(&Command::shell("printf out; printf err >&2; printf put")).await?;
    ensure_eq!((output.stdout_text(), output.stderr_text()), ("output".into(), "err".into()));
    Ok(())
}

async fn silence_is_empty_output(cx: Cx) -> Outcome {
    let output = cx.shared().await?.exec(&Command::new("true")).await?;
    ensure_eq!((output.stdout.len(), output.stderr.len(), output.truncated()), (0, 0, false));
    Ok(())
}

async fn arguments_arrive_literally(cx: Cx) -> Outcome {
    let words = awkward_words();
    let command = Command::shell(r#"for word; do printf '%s\0' "$word"; done"#).arg("sh");
    let output = cx.shared().await?.exec(&command.args(words.iter().cloned().map(OsString::from_vec))).await?;
    ensure_eq!(output.stdout, [words.join(&0), vec![0]].concat());
    Ok(())
}

async fn the_longest_argument_works_and_a_longer_one_is_refused(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let count = |length| Command::shell(r#"echo "${#0}""#).arg("a".repeat(length));
    let output = workspace.exec(&count(Command::MAX_ARG_BYTES)).await?;
    ensure_eq!(output.stdout_text().trim(), Command::MAX_ARG_BYTES.to_string());
    ensure_eq!(kind(workspace.exec(&count(Command::MAX_ARG_BYTES + 1)).await), Some(ErrorKind::TooLarge));
    Ok(())
}

async fn malformed_commands_are_refused(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let reserved = Command::new("true").env("sf_program", "x");
    let bad_name = Command::new("true").env("a=b; c", "");
    for command in [reserved, Command::new(""), Command::new("echo").arg("a\0b"), bad_name] {
        ensure_eq!(kind(workspace.exec(&command).await), Some(ErrorKind::InvalidInput));
    }
    Ok(())
}

async fn variables_arrive_literally_and_last_one_command(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let value = awkward_words().concat();
    let print = Command::shell(r#"printf %s "${CHECK_VALUE-unset}${CHECK_EMPTY-unset}""#);
    let set = print.clone().env("CHECK_VALUE", OsString::from_vec(value.clone())).env("CHECK_EMPTY", "");
    ensure_eq!(workspace.exec(&set).await?.stdout, value);
    ensure_eq!(workspace.exec(&print).await?.stdout_text(), "unsetunset");
    Ok(())
}

async fn a_variable_can_be_removed(cx: Cx) -> Outcome {
    let output = cx.shared().await?.exec(&Command::shell(r#"echo "${HOME-unset}""#).env_remove("HOME")).await?;
    ensure_eq!(output.stdout_text(), "unset\n");
    Ok(())
}

async fn variables_reach_no_command_line(cx: Cx) -> Outcome {
    let secret = random_token(16);
    let list = "if [ -d /proc/self ]; then cat /proc/[0-9]*/cmdline; else ps axww; fi 2>/dev/null; echo listed";
    let output = cx.shared().await?.exec(&Command::shell(list).env("CHECK_SECRET", &secret)).await?;
    ensure!(output.stdout_text().matches("listed").count() > 1, "the command did not see its own command line");
    ensure!(!output.stdout_text().contains(&secret), "a variable's value is on a command line");
    Ok(())
}

async fn commands_start_in_the_work_tree(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let compare = Command::shell(r#"[ "$(pwd -P)" = "$(cd "$0" && pwd -P)" ] && cat version"#);
    ensure_eq!(workspace.exec(&compare.arg(workspace.files().root())).await?.stdout_text(), "third\n");
    Ok(())
}

async fn the_working_directory_is_relative_or_absolute(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for folder in ["src".into(), workspace.files().root().join("src")] {
        let output = workspace.exec(&Command::new("cat").arg("main.rs").cwd(folder)).await?;
        ensure_eq!(output.stdout_text(), "fn main() {}\n");
    }
    ensure_eq!(kind(workspace.exec(&Command::new("true").cwd("no/such/folder")).await), Some(ErrorKind::NotFound));
    Ok(())
}

async fn a_missing_program_is_an_error(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for program in ["sandfan-no-such-program", "./notes.txt", "./src", "exit", "-x"] {
        let error = kind(workspace.exec(&Command::new(program)).await);
        ensure_eq!((program, error), (program, Some(ErrorKind::ProgramNotFound)));
    }
    Ok(())
}

async fn programs_are_found_by_path_and_on_the_commands_own_path(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    ensure_eq!(workspace.exec(&Command::new("./tool.sh").arg("a")).await?.stdout_text(), "tool a\n");
    let on_path = Command::new("tool.sh").arg("b").env("PATH", workspace.files().root());
    ensure_eq!(workspace.exec(&on_path).await?.stdout_text(), "tool b\n");
    Ok(())
}

async fn stdin_is_empty_by_default(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for command in [Command::new("cat"), Command::new("cat").piped_stdin()] {
        let output = workspace.exec(&command).await?;
        ensure_eq!((output.status.code(), output.stdout.len()), (0, 0));
    }
    Ok(())
}

async fn stdin_arrives_whole_and_ends(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    for input in [b"a\0\n".to_vec(), pattern(3_000_000)] {
        let output = workspace.exec(&Command::new("cat").input(input.clone())).await?;
        ensure!(output.stdout == input, "{} bytes went in, and {} others came out", input.len(), output.stdout.len());
    }
    Ok(())
}

async fn unread_stdin_is_no_error(cx: Cx) -> Outcome {
    let output = cx.shared().await?.exec(&Command::new("echo").arg("done").input(pattern(3_000_000))).await?;
    ensure_eq!((output.status.code(), output.stdout_text().as_ref()), (0, "done\n"));
    Ok(())
}

async fn output_past_the_limit_is_cut_and_counted(cx: Cx) -> Outcome {
    let noisy = Command::shell("head -c 3000000 /dev/zero; printf 12345 >&2; exit 3").output_limit(4);
    let output = cx.shared().await?.exec(&noisy).await?;
    ensure_eq!((output.stdout.len(), output.stdout_dropped), (4, 2_999_996));
    ensure_eq!((output.stderr_text().as_ref(), output.stderr_dropped, output.status.code()), ("1234", 1, 3));
    Ok(())
}

async fn a_background_child_does_not_hang_exec(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let pid = sh(&workspace, format!("sleep {FOREVER} & echo $!")).await?;
    ensure_eq!(living(&workspace, &pid).await?, pid);
    Ok(())
}

async fn short_commands_run_once_and_lose_nothing(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let tally = scratch_word(&workspace);
    for number in 0..50 {
        ensure_eq!(sh(&workspace, format!("echo >>{tally}; echo {number}")).await?, number.to_string());
    }
    ensure_eq!(sh(&workspace, format!("wc -l <{tally}")).await?, "50");
    Ok(())
}

async fn there_is_no_terminal_and_no_stray_descriptor(cx: Cx) -> Outcome {
    let probe = "for fd in 0 1 2; do if [ -t $fd ]; then echo terminal $fd; fi; done
        for fd in 3 4 5 6 7 8 9; do if (true >&$fd) 2>/dev/null; then echo open $fd; fi; done";
    ensure_eq!(sh(&cx.shared().await?, probe).await?, "");
    Ok(())
}

async fn home_is_writable(cx: Cx) -> Outcome {
    ensure_eq!(sh(&cx.shared().await?, r#"[ -d "$HOME" ] && [ -w "$HOME" ] && echo yes"#).await?, "yes");
    Ok(())
}

/// A provider may run one command after another on the same channel.
async fn a_background_childs_output_reaches_no_later_command(cx: Cx) -> Outcome {
    let workspace = cx.fresh().await?;
    sh(&workspace, "(trap '' PIPE; while sleep 0.05 || sleep 1; do echo stray; echo stray >&2; done; :) &").await?;
    for _ in 0..3 {
        let output = workspace.exec(&Command::shell("sleep 0.2 2>/dev/null || sleep 1; echo own")).await?;
        ensure_eq!((&*output.stdout_text(), &*output.stderr_text()), ("own\n", ""));
    }
    Ok(())
}
