//! Diffs without git. Equal content gives equal ids, as it does there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use sandfan_core::{
    Bytes, ChangeKind, Diff, DiffOptions, FileChange, LeftBehind, LeftBehindReason, ObjectId, Result, Source,
    WorkspaceId, digest,
};

use crate::Tree;
use crate::state::{Machine, State, resolve};

/// The commit and the files that a workspace made from `source` starts with.
pub(crate) fn base_of(state: &State, source: &Source) -> (ObjectId, Tree) {
    if let Source::Commit { rev, .. } = source
        && let Ok(commit) = rev.parse::<ObjectId>()
    {
        let tree = state.commits.get(&commit).unwrap_or(&state.source).clone();
        return (commit, tree);
    }
    let tree = if *source == Source::Empty { Tree::new() } else { state.source.clone() };
    (object_id(tree_id(&tree).as_str()), tree)
}

pub(crate) fn fetch(state: &mut State, id: &WorkspaceId, options: &DiffOptions) -> Result<Diff> {
    if options.is_set_aside() {
        set_aside(state, id, options.get_set_aside_since())?;
    }
    let machine = state.machine(id)?;
    let mut tree = without_by_products(machine);
    let left_behind = take_large_files(&mut tree, &machine.base_tree, options.max_file_size.unwrap_or(u64::MAX));
    let files = Vec::from_iter(changed_paths(&machine.base_tree, &tree).map(|path| change(path, machine, &tree)));

    let (base, tree_id) = (machine.base.clone(), tree_id(&tree));
    let commit = if files.is_empty() { base.clone() } else { object_id(format!("{base} {tree_id}")) };
    state.commits.insert(commit.clone(), tree);
    let mut diff = Diff::new(base, commit, tree_id);
    diff.files = files;
    diff.left_behind = left_behind;
    Ok(diff)
}

/// Marks what has changed since an earlier diff's commit, or else since the base, as by-products.
fn set_aside(state: &mut State, id: &WorkspaceId, since: Option<&ObjectId>) -> Result<()> {
    let earlier = since.and_then(|commit| state.commits.get(commit)).cloned();
    let machine = state.machine(id)?;
    let tree = machine.tree();
    for path in changed_paths(earlier.as_ref().unwrap_or(&machine.base_tree), &tree) {
        machine.set_aside.insert(path.clone(), tree.get(path).cloned());
    }
    Ok(())
}

/// The work tree, with each by-product that has not changed again put back as the base has it.
fn without_by_products(machine: &Machine) -> Tree {
    let mut tree = machine.tree();
    for (path, by_product) in &machine.set_aside {
        if tree.get(path) != by_product.as_ref() {
            continue;
        }
        match machine.base_tree.get(path) {
            Some(original) => tree.insert(path.clone(), original.clone()),
            None => tree.remove(path),
        };
    }
    tree
}

fn take_large_files(tree: &mut Tree, base: &Tree, limit: u64) -> Vec<LeftBehind> {
    let mut left_behind = Vec::new();
    tree.retain(|path, content| {
        let is_kept = base.contains_key(path) || content.len() as u64 <= limit;
        if !is_kept {
            left_behind.push(LeftBehind::new(path.clone(), LeftBehindReason::TooLarge, resolve(path)));
        }
        is_kept
    });
    left_behind
}

fn changed_paths<'a>(old: &'a Tree, new: &'a Tree) -> impl Iterator<Item = &'a PathBuf> {
    let paths: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    paths.into_iter().filter(|path| old.get(*path) != new.get(*path))
}

fn change(path: &PathBuf, machine: &Machine, tree: &Tree) -> FileChange {
    let (old, new) = (machine.base_tree.get(path), tree.get(path));
    let kind = match (old, new) {
        (None, _) => ChangeKind::Added,
        (_, None) => ChangeKind::Deleted,
        _ => ChangeKind::Modified,
    };
    let empty = Bytes::new();
    FileChange::new(path.clone(), kind, count_lines(old.unwrap_or(&empty), new.unwrap_or(&empty)))
}

/// The lines added and removed, or `None` for a binary file. A line that only moved does not count.
fn count_lines(old: &[u8], new: &[u8]) -> Option<(u64, u64)> {
    if old.contains(&0) || new.contains(&0) {
        return None;
    }
    let mut gains = BTreeMap::<&[u8], i64>::new();
    for (content, gain) in [(old, -1), (new, 1)] {
        for line in content.split_inclusive(|&byte| byte == b'\n') {
            *gains.entry(line).or_default() += gain;
        }
    }
    let added = gains.values().filter(|gain| gain.is_positive()).map(|gain| gain.unsigned_abs()).sum();
    let removed = gains.values().filter(|gain| gain.is_negative()).map(|gain| gain.unsigned_abs()).sum();
    Some((added, removed))
}

fn tree_id(tree: &Tree) -> ObjectId {
    let mut listing = Vec::new();
    for (path, content) in tree {
        for field in [path.as_os_str().as_encoded_bytes(), content] {
            listing.extend_from_slice(&(field.len() as u64).to_le_bytes());
            listing.extend_from_slice(field);
        }
    }
    object_id(listing)
}

fn object_id(content: impl AsRef<[u8]>) -> ObjectId {
    digest(content, 20).parse().expect("twenty bytes in hex are an object id")
}
