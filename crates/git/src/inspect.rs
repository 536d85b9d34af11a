//! Questions to ask of a branch before it is taken: what it holds, what it undoes, and what it would replace.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use aho_corasick::AhoCorasick;
use sandfan_core::{ChangeKind, Context, Error, GitRef, ObjectId, Payload, Result};
use sandfan_process::blocking;

use crate::Repo;
use crate::listing::{path_of, records};

/// How many paths go on one command line.
const PATHS_AT_ONCE: usize = 100;

/// Files of the user's that a checkout would have to replace.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct InTheWay {
    /// Git replaces these without asking.
    pub ignored: Vec<PathBuf>,
    /// Git refuses to replace these.
    pub untracked: Vec<PathBuf>,
}

/// Reads what `cat-file --batch` printed in the format of [`Repo::new_objects`].
fn search_objects(mut objects: File, finder: &AhoCorasick) -> io::Result<BTreeSet<(usize, String)>> {
    objects.rewind()?;
    let mut objects = BufReader::new(objects);
    let mut found = BTreeSet::new();
    let mut header = Vec::new();
    while objects.read_until(b'\n', &mut header)? > 0 {
        let line = String::from_utf8_lossy(&std::mem::take(&mut header)).into_owned();
        let [kind, size, path] = line.trim_end_matches('\n').splitn(3, ' ').collect::<Vec<_>>()[..] else { continue };
        let place = match kind {
            "blob" => path,
            "tree" => "a file's name",
            _ => "a commit's message",
        };
        for hit in finder.stream_find_iter(objects.by_ref().take(size.parse().map_err(io::Error::other)?)) {
            found.insert((hit?.pattern().as_usize(), place.to_owned()));
        }
    }
    Ok(found)
}

impl Repo {
    /// A temporary file with the content of all that `tip` has and `since` lacks, each object after a line about it.
    pub async fn new_objects(&self, since: &ObjectId, tip: &ObjectId) -> Result<File> {
        let list = self.git("rev-list --objects --missing=allow-promisor");
        let list = Payload::from_file(list.args([tip.as_str(), "--not", since.as_str(), "--"]).spooled().await?)?;
        self.git("cat-file").arg("--batch=%(objecttype) %(objectsize) %(rest)").input(list).spooled().await
    }

    /// Looks for `texts` in all that `tip` has and `since` lacks. Returns the index of each that is there, with
    /// its file. A text that the files of `since` have too does not count.
    pub async fn search_history(
        &self,
        since: &ObjectId,
        tip: &ObjectId,
        texts: &[&[u8]],
    ) -> Result<Vec<(usize, String)>> {
        if texts.is_empty() || since == tip {
            return Ok(Vec::new());
        }
        let finder = AhoCorasick::new(texts).map_err(|error| Error::other("cannot search").with_source(error))?;
        let objects = self.new_objects(since, tip).await?;
        let found =
            blocking(move || search_objects(objects, &finder)).await.context(|| "cannot read a temporary file")?;

        let mut known = HashSet::new();
        for index in BTreeSet::from_iter(found.iter().map(|(index, _)| *index)) {
            if self.has_text(since, texts[index]).await? {
                known.insert(index);
            }
        }
        Ok(found.into_iter().filter(|(index, _)| !known.contains(index)).collect())
    }

    /// The text goes on stdin, since it may be a secret.
    async fn has_text(&self, commit: &ObjectId, text: &[u8]) -> Result<bool> {
        let grep = self.git("grep -q -F --no-textconv --no-recurse-submodules -f -").input(text.to_vec());
        Ok(!text.contains(&b'\n') && grep.args([commit.as_str(), "--"]).optional().await?.is_some())
    }

    /// The files in which `tip` undoes commits of the user's that `base` lacks, although it has those commits
    /// in its history. `git reset --soft` to a newer branch does that. `refs` are the user's branches.
    pub async fn undone_files(&self, base: &ObjectId, tip: &ObjectId, refs: &[GitRef]) -> Result<Vec<PathBuf>> {
        let theirs = refs.iter().map(|one| &one.commit).chain([base]).map(|commit| format!("^{commit}\n"));
        let question: String = theirs.chain([format!("{tip}\n")]).collect();
        let listing = self.git("rev-list --ignore-missing --boundary --stdin").input(question).run().await?;
        let changed = async |from: &ObjectId, to: &ObjectId| {
            Ok::<_, Error>(BTreeSet::from_iter(self.changes(from, to).await?.into_iter().map(|change| change.path)))
        };
        let mut undone = BTreeSet::new();
        for built_on in String::from_utf8_lossy(&listing).lines().filter_map(|line| line.strip_prefix('-')) {
            let built_on: ObjectId = built_on.parse()?;
            let Some(fork) = self.fork_point(base, &built_on).await?.filter(|fork| *fork != built_on) else { continue };
            let (by_the_user, by_the_task) = (changed(&fork, &built_on).await?, changed(base, tip).await?);
            // A change that both sides have made alike is not undone.
            let missing_in_base = changed(base, &built_on).await?;
            undone.extend(&(&by_the_user & &missing_in_base) - &by_the_task);
        }
        Ok(Vec::from_iter(undone))
    }

    /// The files of the checkout that git does not track, and that going from `from` to `to` would replace.
    pub async fn in_the_way(&self, from: &ObjectId, to: &ObjectId) -> Result<InTheWay> {
        let Some(root) = self.work_tree() else { return Ok(InTheWay::default()) };
        let obstacle = |path: &Path| {
            let is_in_the_way =
                |part: &&Path| root.join(part).symlink_metadata().is_ok_and(|file| *part == path || !file.is_dir());
            // The outermost, since nothing is reached through a link.
            path.ancestors().filter(is_in_the_way).last().map(Path::to_owned)
        };
        let changes = self.changes(from, to).await?;
        let added = changes.iter().filter(|change| change.kind == ChangeKind::Added);
        let obstacles = Vec::from_iter(BTreeSet::from_iter(added.filter_map(|change| obstacle(&change.path))));

        let mut found = InTheWay::default();
        for paths in obstacles.chunks(PATHS_AT_ONCE) {
            for (which, list) in [(Some("--ignored"), &mut found.ignored), (None, &mut found.untracked)] {
                let others = self.git("--literal-pathspecs ls-files -z --others --exclude-standard").args(which);
                list.extend(records(&others.arg("--").args(paths).run().await?).map(path_of));
            }
        }
        Ok(found)
    }
}
