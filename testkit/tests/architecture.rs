//! Holds the crates and their modules to the order in `docs/architecture.md`: an import may only point downward.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the top down. A crate may use only those in later rows.
const ROWS: &[&[&str]] = &[
    &["cli"],
    &["sandfan", "conformance"],
    &["maintain", "worktree", "docker", "ssh", "modal", "e2b", "daytona", "sprites"],
    &["workspaces", "cloud", "http"],
    &["runner", "kit"],
    &["plan"],
    &["secrets", "agents"],
    &["git"],
    &["process", "testing"],
    &["core"],
];
/// The crates that run plans. They know no provider, and no file in them lies on a cycle of imports.
const RUNNING: [&str; 4] = ["maintain", "workspaces", "runner", "plan"];
const MAX_RUNNER_LINES: usize = 5000;

fn folder(name: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let places = ["crates", "providers", "."].map(|place| root.join(place).join(name));
    places.into_iter().find(|folder| folder.join("Cargo.toml").exists()).unwrap()
}

/// Each source file below `folder` with its text, tests left out.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.file_stem().unwrap() == "tests" {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path));
        } else {
            let text = fs::read_to_string(&path).unwrap();
            found.push((path, text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()));
        }
    }
    found
}

/// The path that `code` starts with, or one for each name in its braces.
fn paths_at(code: &str) -> Vec<String> {
    let end = code.find(|char: char| !char.is_alphanumeric() && !"_:".contains(char)).unwrap_or(code.len());
    let (path, rest) = code.split_at(end);
    match rest.strip_prefix('{').and_then(|rest| rest.split('}').next()) {
        Some(names) => names.split(',').map(|name| format!("{path}{}", name.trim())).collect(),
        None => vec![path.into()],
    }
}

/// For each module of a crate, as in `store::state`, the modules that it names.
fn imports(name: &str) -> BTreeMap<String, BTreeSet<String>> {
    let source = folder(name).join("src");
    let module =
        |path: &Path| path.strip_prefix(&source).unwrap().with_extension("").to_str().unwrap().replace('/', "::");
    let files =
        sources(&source).into_iter().filter(|(path, _)| path.extension().unwrap() == "rs" && !path.ends_with("lib.rs"));
    let files = BTreeMap::from_iter(files.map(|(path, text)| (module(&path), text)));
    let named_in = |(own, text): (&String, &String)| {
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<String>();
        assert!(!code.contains("super::"), "{name}::{own} must import by `crate::`, which this test reads");
        let target = |path: String| {
            let modules = files.keys().filter(|module| format!("{path}::").starts_with(&format!("{module}::")));
            let longest = modules.max_by_key(|module| module.len());
            longest.unwrap_or_else(|| panic!("{name}::{own} must name the module that defines {path}")).clone()
        };
        (
            own.clone(),
            code.split("crate::").skip(1).flat_map(paths_at).map(target).filter(|module| module != own).collect(),
        )
    };
    files.iter().map(named_in).collect()
}

/// The modules in the table on a crate's front page, a row at a time from the top down.
fn rows_of_modules(name: &str) -> Vec<Vec<String>> {
    let page = fs::read_to_string(folder(name).join("src/lib.rs")).unwrap();
    let cells = page.lines().filter_map(|line| line.strip_prefix("//! | `")?.split(" |").next());
    cells.map(|cell| cell.split(", ").map(|module| module.trim_matches('`').to_owned()).collect()).collect()
}

#[test]
fn a_crate_uses_only_those_below_it() {
    let row_of =
        |name: &str| ROWS.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("{name} has no row"));
    for name in ROWS.iter().copied().flatten().copied() {
        let manifest = fs::read_to_string(folder(name).join("Cargo.toml")).unwrap();
        let section = manifest.split("[dependencies]").nth(1).unwrap().split("\n[").next().unwrap();
        for line in section.lines().filter(|line| line.starts_with("sandfan")) {
            let used = line.split([' ', '.']).next().unwrap().trim_start_matches("sandfan-");
            assert!(row_of(used) > row_of(name), "{name} uses {used}, which is not below it");
            let is_provider = |name: &str| {
                ["kit", "cloud", "http"].contains(&name) || folder(name).to_str().unwrap().contains("/providers/")
            };
            assert!(!(RUNNING.contains(&name) && is_provider(used)), "{name} must know no provider, and uses {used}");
            assert!(
                !(is_provider(name) && RUNNING.contains(&used)),
                "{name} must not know the runner, and uses {used}"
            );
        }
    }
}

#[test]
fn a_module_uses_only_those_below_it() {
    for name in ["maintain", "workspaces", "runner"] {
        let rows = rows_of_modules(name);
        let row_of = |module: &str| {
            let top = module.split("::").next().unwrap().to_owned();
            rows.iter()
                .position(|row| row.contains(&top))
                .unwrap_or_else(|| panic!("{name}::{top} is not on its front page"))
        };
        for (module, used) in imports(name) {
            let upward = Vec::from_iter(used.iter().filter(|used| row_of(used) < row_of(&module)));
            assert!(upward.is_empty(), "{name}::{module} uses {upward:?}, above it");
        }
    }
}

#[test]
fn no_file_lies_on_a_cycle_of_imports() {
    for name in RUNNING {
        let mut left = imports(name);
        while let Some(lowest) = left.iter().find(|(_, used)| used.iter().all(|used| !left.contains_key(used))) {
            left.remove(&lowest.0.clone());
        }
        assert!(left.is_empty(), "in {name}, these lead to a cycle: {left:#?}");
    }
}

#[test]
fn the_runner_is_small() {
    let lines: usize = sources(&folder("runner").join("src")).iter().map(|(_, text)| text.lines().count()).sum();
    assert!(lines <= MAX_RUNNER_LINES, "it has {lines} lines: put the feature beside the runner");
}
