//! Libraries return hints, and only the CLI words them in commands and flags.

use std::path::{Path, PathBuf};

use sandfan_testkit::Project;

use crate::{Sandfan, task};

/// The starter config is a file for the CLI's user, and an agent on the host calls the CLI through a script.
const EXEMPT: [&str; 2] = ["crates/sandfan/src/starter.rs", "crates/workspaces/src/layers/pairing.rs"];

fn sources_in(folder: &Path, found: &mut Vec<PathBuf>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && !path.ends_with("tests") {
            sources_in(&path, found);
        } else if path.extension().is_some_and(|kind| kind == "rs") {
            found.push(path);
        }
    }
}

fn words(text: &str) -> Vec<&str> {
    text.split(|char: char| !char.is_ascii_alphanumeric() && !['-', '='].contains(&char)).collect()
}

#[test]
fn no_library_names_a_command_or_a_flag_in_a_message() {
    let project = Project::new();
    let help = project.run(&["--help"]).exits(0).stdout();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = Vec::from_iter(listed.filter_map(|line| line.strip_prefix("  ")?.split_once(' ')).map(|it| it.0));
    let completions = project.run(&["completions", "bash"]).exits(0).stdout();
    let mut flags = words(&completions);
    flags.retain(|word| word.starts_with("--") && !["--", "--help", "--version"].contains(word));

    let offends = |line: &str| {
        let names_command = line
            .split("sandfan ")
            .skip(1)
            .map(|rest| words(rest)[0])
            .any(|word| !word.is_empty() && commands.contains(&word));
        // A flag that starts a string, has `=` after it or shares a line with git is another program's argument.
        let in_prose = |word: &&str| [' ', '(', '`'].iter().any(|before| line.contains(&format!("{before}{word}")));
        let names_flag = words(line).iter().filter(|word| word.starts_with("--") && flags.contains(word)).any(in_prose);
        !line.trim_start().starts_with("//") && (names_command || (names_flag && !words(line).contains(&"git")))
    };
    assert!(offends(r#"notice("`sandfan gc` tries again")"#) && offends(r#"format!("{why} (--force goes ahead)")"#));

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let mut files = Vec::new();
    for folder in ["crates", "providers", "conformance/src"] {
        sources_in(&root.join(folder), &mut files);
    }
    files.retain(|file| !file.starts_with(root.join("crates/cli")) && !EXEMPT.iter().any(|name| file.ends_with(name)));
    assert!(files.len() > 100, "{files:?}");
    let mut offences = Vec::new();
    for file in files {
        let text = std::fs::read_to_string(&file).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        offences.extend(code.lines().filter(|line| offends(line)).map(|line| format!("{}: {line}", file.display())));
    }
    assert!(offences.is_empty(), "attach a Hint instead:\n{}", offences.join("\n"));
}

#[test]
fn a_hint_is_worded_once_in_notices_tables_and_json() {
    let project = Project::new();
    project.write("README", "changed");
    let ran = project.plan(&(task("t", "true") + "dir = 'nowhere'"), &[]).exits(1);
    let ran = ran.says(["which tasks do not see; --dirty includes"]);
    for shown in [ran.stdout(), project.run(&["status"]).stdout(), project.run(&["summary"]).stdout()] {
        assert_eq!(shown.matches("--dirty").count(), 1, "{shown}");
    }
}
