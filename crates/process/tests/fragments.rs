//! Holds every shell fragment of the workspace to its header.
//!
//! `# Inputs:` names each variable that a fragment reads and does not set. `# Outputs:` names each that it sets for
//! another fragment. Any other variable stays in a subshell, or else its name starts with that of its file.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

type Names = BTreeSet<String>;

/// What every shell has, and what every task is given.
const STANDARD: [&str; 9] =
    ["_", "BASH_ENV", "BASH_VERSINFO", "HOME", "IFS", "PATH", "PWD", "SANDFAN_PREFIX", "SHELLOPTS"];
/// What a header may list beside variables.
const KEYWORDS: [&str; 2] = ["arguments", "none"];
const OWN_SHELL: &str = "# It is the main program of a shell of its own.";

fn is_in_name(char: char) -> bool {
    char.is_ascii_alphanumeric() || char == '_'
}

/// Each name in the code, with the text of its line before and after it.
fn words(code: &str) -> Vec<(&str, &str, &str)> {
    let mut words = Vec::new();
    for line in code.lines().filter(|line| !line.trim_start().starts_with('#')) {
        let mut start = 0;
        for word in line.split(|char| !is_in_name(char)) {
            let end = start + word.len();
            if word.starts_with(|first: char| !first.is_ascii_digit()) {
                words.push((&line[..start], word, &line[end..]));
            }
            start = end + line[end..].chars().next().map_or(0, char::len_utf8);
        }
    }
    words
}

fn read_in(code: &str) -> Names {
    let is_read = |before: &str| {
        let in_arithmetic = before.rsplit_once("$((").is_some_and(|(_, sum)| !sum.contains(")") && !sum.contains("$("));
        in_arithmetic || ["$", "${", "${#"].iter().any(|sign| before.ends_with(sign))
    };
    words(code).into_iter().filter(|(before, ..)| is_read(before)).map(|(_, name, _)| name.into()).collect()
}

fn set_in(code: &str) -> Names {
    let is_set = |before: &str, after: &str| {
        let starts_word = before.is_empty() || before.ends_with([' ', '(', '\'']);
        let follows_read = before
            .rsplit_once("read -r ")
            .is_some_and(|(_, names)| names.chars().all(|char| char == ' ' || is_in_name(char)));
        (starts_word && after.starts_with('=')) || after.starts_with(":=") || before.ends_with("for ") || follows_read
    };
    words(code).into_iter().filter(|(before, _, after)| is_set(before, after)).map(|(_, name, _)| name.into()).collect()
}

struct Fragment {
    /// The file's name, without `.sh`.
    name: String,
    text: String,
}

impl Fragment {
    fn declared(&self, heading: &str) -> Names {
        let lists = self.text.lines().filter_map(|line| line.strip_prefix(heading));
        lists.flat_map(str::split_whitespace).map(Into::into).collect()
    }

    /// The code outside functions, and each function's code by its name. A subshell function's is left empty.
    fn parts(&self) -> (String, BTreeMap<&str, String>) {
        let (mut top, mut functions, mut lines) = (String::new(), BTreeMap::new(), self.text.lines());
        while let Some(line) = lines.next() {
            match line.split_once("() ").filter(|(name, _)| name.chars().all(is_in_name)) {
                Some((name, "(")) => {
                    lines.find(|line| line.starts_with(')'));
                    functions.insert(name, String::new());
                }
                Some((name, "{")) => {
                    let body = Vec::from_iter(lines.by_ref().take_while(|line| *line != "}"));
                    functions.insert(name, body.join("\n"));
                }
                Some((name, body)) => drop(functions.insert(name, body.to_owned())),
                None => top += &format!("{line}\n"),
            }
        }
        (top, functions)
    }

    /// The variables that it leaves behind in a shell whose other code is `callers`.
    fn left_behind(&self, callers: &str) -> Names {
        let (mut reached, mut functions) = self.parts();
        let is_called = |name: &str, code: &str| words(code).iter().any(|(_, word, _)| *word == name);
        while let Some(name) =
            functions.keys().copied().find(|name| is_called(name, &reached) || is_called(name, callers))
        {
            reached += &format!("{}\n", functions.remove(name).unwrap());
        }
        // An option such as `ps -o pid=` only looks like an assignment.
        let read = read_in(&self.text);
        set_in(&reached).into_iter().filter(|name| name.starts_with("sf_") || read.contains(name)).collect()
    }

    /// `rust` is the code that uses the fragments, and `others` are the rest of them.
    fn faults(&self, rust: &str, others: &[&Self]) -> Vec<String> {
        let (inputs, outputs) = (self.declared("# Inputs:"), self.declared("# Outputs:"));
        let (read, set) = (read_in(&self.text), set_in(&self.text));
        let mut faults = Vec::new();
        if inputs.is_empty() {
            faults.push("has no line `# Inputs:`".to_owned());
        }
        for name in read.difference(&set).filter(|name| !inputs.contains(*name) && !STANDARD.contains(&name.as_str())) {
            faults.push(format!("reads {name}, which is not among its inputs"));
        }
        for name in inputs.iter().filter(|name| !KEYWORDS.contains(&name.as_str())) {
            let is_supplied = name.starts_with(char::is_uppercase)
                || rust.contains(&format!("\"{name}\""))
                || rust.contains(&format!("{name}="))
                || others.iter().any(|other| other.declared("# Outputs:").contains(name));
            if !read.contains(name) {
                faults.push(format!("never reads its input {name}"));
            } else if !is_supplied {
                faults.push(format!("has the input {name}, which nothing supplies"));
            }
        }
        if self.shares_its_shell(rust) {
            let callers = others.iter().fold(rust.to_owned(), |callers, other| callers + &other.text);
            let own_prefix = format!("sf_{}_", self.name);
            let leaks = &self.left_behind(&callers) - &outputs;
            for name in leaks.iter().filter(|name| !name.starts_with(&own_prefix) && *name != "_") {
                faults.push(format!("leaves {name} behind, which is not among its outputs"));
            }
        }
        faults
    }

    /// The rest are run by `Script::step`, or as programs.
    fn shares_its_shell(&self, rust: &str) -> bool {
        let has_only_functions = words(&self.parts().0).is_empty();
        let is_joined = rust.match_indices(&format!("/{}.sh\")", self.name)).any(|(index, _)| {
            let call = rust[..index].rsplit_once("include_str!").map_or("", |(call, _)| call);
            ["then(", "Script::new(", "_script("].iter().any(|name| call.ends_with(name))
        });
        has_only_functions || (is_joined && !self.text.contains(OWN_SHELL))
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let product = paths.filter(|path| !path.ends_with("tests"));
    product.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn every_fragment_keeps_to_its_header() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let files = [files_under(&root.join("crates")), files_under(&root.join("providers"))].concat();
    let with = |extension: &'static str| files.iter().filter(move |path| path.extension() == Some(extension.as_ref()));
    let read = |path: &PathBuf| std::fs::read_to_string(path).unwrap();
    // Only those files that build a script can supply an input, or call a function.
    let rust: String = with("rs").map(read).filter(|text| text.contains("Script") || text.contains(".sh\")")).collect();
    let fragment =
        |path: &PathBuf| Fragment { name: path.file_stem().unwrap().to_string_lossy().into(), text: read(path) };
    let fragments = Vec::from_iter(with("sh").map(fragment));
    assert!(fragments.len() > 30, "only {} fragments were found", fragments.len());

    let mut faults = Vec::new();
    for one in &fragments {
        let others = Vec::from_iter(fragments.iter().filter(|other| other.text != one.text));
        faults.extend(one.faults(&rust, &others).iter().map(|fault| format!("{}.sh {fault}", one.name)));
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn each_kind_of_fault_is_found() {
    let text = "# Inputs: sf_given sf_unused sf_absent\n\
        sf_public() {\n  sf_helper \"$sf_given\" \"$sf_absent\" \"$((sf_secret + 1))\"\n  sf_sample_own=1\n}\n\
        sf_helper() {\n  read -r sf_leak\n  sf_sealed\n}\n\
        sf_sealed() (\n  sf_kept=1\n)\n";
    let faults = Fragment { name: "sample".into(), text: text.into() }.faults(r#"var("sf_given"); sf_public"#, &[]);
    let expected = [
        "reads sf_secret, which is not among its inputs",
        "has the input sf_absent, which nothing supplies",
        "never reads its input sf_unused",
        "leaves sf_leak behind, which is not among its outputs",
    ];
    assert_eq!(faults, expected);
}
