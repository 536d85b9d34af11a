//! Git filters other than LFS, such as git-crypt. They run on the host and in worktrees, and nowhere else.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandfan_core::{ChangeKind, Diff, ObjectId, Payload, Result};

use crate::Repo;
use crate::listing::{path_of, records, split_once, zero_delimited};
use crate::settings::Config;

/// The attribute files of one commit, and of the user, that name a filter.
pub(crate) struct Filters {
    pub(crate) names: BTreeSet<String>,
    /// Each line that mentions `filter`, with the folder of its `.gitattributes`.
    rules: Vec<(PathBuf, String)>,
}

fn named_in(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let names = lines.flat_map(str::split_whitespace).filter_map(|word| word.strip_prefix("filter="));
    names.filter(|name| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)))
}

/// Rewrites a rule of `folder/.gitattributes` so that it means the same at the root.
fn from_root(folder: &Path, rule: &str) -> String {
    let rule = rule.trim();
    if folder.as_os_str().is_empty() {
        return format!("{rule}\n");
    }
    let (quote, rule) = rule.strip_prefix('"').map_or(("", rule), |rest| ("\"", rest));
    let is_anchored = rule.split_whitespace().next().is_some_and(|pattern| pattern.contains('/'));
    let folder = folder.to_string_lossy().replace(|char: char| char.is_whitespace() || "\\\"*[!#".contains(char), "?");
    format!("{quote}{folder}/{}{}\n", if is_anchored { "" } else { "**/" }, rule.trim_start_matches('/'))
}

impl Filters {
    pub(crate) async fn of(repo: &Repo, commit: &ObjectId, host_files: &[(&str, Vec<u8>)]) -> Result<Self> {
        let grep = repo.git("grep -z -I -F --no-color --no-line-number --no-column --no-recurse-submodules -e filter");
        let found =
            grep.args([commit.as_str(), "--", ":(glob)**/.gitattributes"]).optional().await?.unwrap_or_default();
        let parse = |line: &[u8]| {
            let (file, rule) = split_once(line.get(commit.as_str().len() + 1..)?, 0)?;
            Some((path_of(file).parent()?.to_owned(), String::from_utf8_lossy(rule).into_owned()))
        };
        let mut rules = Vec::from_iter(found.split(|&byte| byte == b'\n').filter_map(parse));
        rules.retain(|(_, rule)| !rule.trim_start().starts_with('#'));
        // Rules further down the tree win.
        rules.sort_by_key(|(folder, _)| folder.components().count());

        let mut names = BTreeSet::from_iter(rules.iter().flat_map(|(_, rule)| named_in(rule)).map(String::from));
        for (_, text) in host_files.iter().filter(|(name, _)| name.ends_with("attributes")) {
            names.extend(named_in(&String::from_utf8_lossy(text)).map(String::from));
        }
        Ok(Self { names, rules })
    }

    /// Lines for `info/attributes`, which outranks the tree's own files. With them, a task that edits or
    /// deletes `.gitattributes` does not turn encryption off.
    pub(crate) fn encryption_rules(&self, config: &Config) -> String {
        let encrypts = |(_, rule): &&(PathBuf, String)| named_in(rule).any(|name| config.encrypts(name));
        // Later rules may make exceptions.
        let from_the_first = self.rules.iter().skip_while(|rule| !encrypts(rule));
        from_the_first.map(|(folder, rule)| from_root(folder, rule)).collect()
    }
}

/// What [`Repo::apply_filters`] made of a diff.
#[derive(Debug)]
#[non_exhaustive]
pub struct Filtered {
    /// The diff's commit, or one on top of it.
    pub commit: ObjectId,
    /// Its tree.
    pub tree: ObjectId,
    /// The plain files that are now in it, encrypted.
    pub encrypted: Vec<PathBuf>,
}

impl Repo {
    /// Puts the changed files of an imported diff through the filters that its workspace lacked. `plain` has
    /// the files that it [left behind](sandfan_core::LeftBehindReason::Encrypted) for want of one.
    pub async fn apply_filters(&self, diff: &Diff, plain: &[(PathBuf, Payload)]) -> Result<Filtered> {
        let config = Config::read(self).await?;
        let mut entries = Vec::new();
        let mut encrypted = Vec::new();

        let changes = self.changes(&diff.base, &diff.commit).await?;
        let changed = changes.iter().filter(|change| change.kind != ChangeKind::Deleted).map(|change| &change.path);
        for (path, filter) in self.filters_of(changed, &config).await? {
            let Some((mode, blob)) = self.file_in(&diff.commit, &path).await? else { continue };
            if !config.encrypts(&filter) && self.was_in_working_form(&diff.base, &path).await? {
                entries.push((mode, self.clean(&path, self.blob(&blob).await?).await?, path));
            }
        }
        for (path, filter) in self.filters_of(plain.iter().map(|(path, _)| path), &config).await? {
            let Some((_, content)) = plain.iter().find(|(known, _)| *known == path) else { continue };
            if !config.encrypts(&filter) {
                continue;
            }
            let mode = self.file_in(&diff.commit, &path).await?.map_or("100644".into(), |(mode, _)| mode);
            entries.push((mode, self.clean(&path, content.clone()).await?, path.clone()));
            encrypted.push(path);
        }

        let entry = |(mode, blob, path): (String, ObjectId, PathBuf)| {
            (path.into_os_string().into_encoded_bytes(), format!("{mode} {blob}").into_bytes())
        };
        let entries = Vec::from_iter(entries.into_iter().map(entry));
        let tree = self.overlay(&diff.tree, entries.iter().map(|(path, entry)| (path, entry))).await?;
        let mut commit = diff.commit.clone();
        if tree != diff.tree {
            commit = self.commit(&tree, &[&commit], "Put the changed files through the repository's filters").await?;
        }
        Ok(Filtered { commit, tree, encrypted })
    }

    /// Those of `paths` that have a filter which works here, each with its name.
    async fn filters_of(
        &self,
        paths: impl Iterator<Item = &PathBuf>,
        config: &Config,
    ) -> Result<Vec<(PathBuf, String)>> {
        let answer = self.git("check-attr -z --stdin filter").input(zero_delimited(paths)).run().await?;
        let fields = Vec::from_iter(records(&answer));
        let named = fields.chunks_exact(3).map(|row| (path_of(row[0]), String::from_utf8_lossy(row[2]).into_owned()));
        Ok(named.filter(|(_, filter)| filter != "lfs" && config.has_filter(filter)).collect())
    }

    /// The mode and the blob of a regular file.
    async fn file_in(&self, commit: &ObjectId, path: &Path) -> Result<Option<(String, ObjectId)>> {
        let entry = self.git("--literal-pathspecs ls-tree -z").args([commit.as_str(), "--"]).arg(path).run().await?;
        match String::from_utf8_lossy(&entry).split([' ', '\t']).collect::<Vec<_>>()[..] {
            [mode @ ("100644" | "100755"), _, blob, ..] => Ok(Some((mode.into(), blob.parse()?))),
            _ => Ok(None),
        }
    }

    /// A file arrives as it is stored. If the filter would change that form, the task has edited the stored
    /// form, and filtering it again would spoil it.
    async fn was_in_working_form(&self, base: &ObjectId, path: &Path) -> Result<bool> {
        let Some((_, stored)) = self.file_in(base, path).await? else { return Ok(true) };
        Ok(self.clean(path, self.blob(&stored).await?).await? == stored)
    }

    async fn blob(&self, id: &ObjectId) -> Result<Payload> {
        Payload::from_file(self.git("cat-file blob").arg(id.as_str()).spooled().await?)
    }

    /// Stores `content` as `git add` would store it at `path`.
    async fn clean(&self, path: &Path, content: Payload) -> Result<ObjectId> {
        let store = self.git("-c core.fsync=loose-object hash-object -w --stdin --path");
        store.arg(path).input(content).object().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_rule_means_the_same_at_the_root() {
        let moved = |folder: &str, rule| from_root(Path::new(folder), rule);
        assert_eq!(moved("", "*.key filter=x"), "*.key filter=x\n");
        assert_eq!(moved("a b", "*.key filter=x"), "a?b/**/*.key filter=x\n");
        assert_eq!(moved("a", "/keys/* filter=x"), "a/keys/* filter=x\n");
    }
}
