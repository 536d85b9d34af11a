//! Packs a commit, its submodules and its LFS content into the archive that `sh/code_in.sh` reads.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};

use sandfan_core::text::one_line;
use sandfan_core::{Context, ObjectId, Payload, Result};
use sandfan_process::blocking;

use crate::command::{parse_object, temporary_file};
use crate::listing::{records, safe_path, split_once};
use crate::settings::Config;
use crate::{History, Repo};

/// Submodules can hold one another.
const MAX_NESTING: usize = 8;

pub(crate) enum Content {
    Bytes(Vec<u8>),
    Open(File),
    At(PathBuf),
}

/// Archives `entries`, and then one named `end`, by which the far side knows that it has all.
pub(crate) async fn archive(mut entries: Vec<(String, Content)>) -> Result<Payload> {
    entries.push(("end".into(), Content::Bytes(Vec::new())));
    let file = temporary_file()?;
    let write = blocking(move || {
        let mut tar = tar::Builder::new(BufWriter::new(file));
        for (name, content) in entries {
            let (length, reader): (_, Box<dyn io::Read>) = match content {
                Content::Bytes(bytes) => (bytes.len() as u64, Box::new(io::Cursor::new(bytes))),
                Content::Open(mut file) => (file.rewind().and(file.metadata())?.len(), Box::new(file)),
                Content::At(path) => (path.metadata()?.len(), Box::new(File::open(path)?)),
            };
            let mut header = tar::Header::new_gnu();
            header.set_size(length);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            tar.append_data(&mut header, name, reader)?;
        }
        tar.into_inner()?.into_inner().map_err(io::Error::from)
    });
    Payload::from_file(write.await.context(|| "cannot pack the code (see TMPDIR)")?)
}

/// What to put in a parcel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub(crate) history: History,
    pub(crate) lfs: bool,
    /// The workspace shares the repository's objects, though not those of its submodules.
    pub(crate) linked: bool,
}

#[derive(Debug)]
pub(crate) struct Parcel {
    pub(crate) archive: Payload,
    pub(crate) warnings: Vec<String>,
    /// Whether the commit and the settings alone decide the files: there is no filter and no submodule.
    pub(crate) is_plain: bool,
}

/// One repository in a parcel.
struct Member {
    repo: Repo,
    commit: ObjectId,
    path: PathBuf,
    depth: usize,
}

#[derive(Default)]
struct Packer {
    entries: Vec<(String, Content)>,
    warnings: Vec<String>,
    has_extras: bool,
}

impl Parcel {
    pub(crate) async fn pack(repo: &Repo, commit: &ObjectId, packing: Packing) -> Result<Self> {
        let mut packer = Packer::default();
        packer.entries.push(("lfs-filter".into(), Content::Bytes(include_bytes!("sh/lfs_filter.sh").into())));
        let mut members = vec![Member { repo: repo.clone(), commit: commit.clone(), path: PathBuf::new(), depth: 0 }];
        for number in 0.. {
            let Some(member) = members.pop() else { break };
            packer.add(number, &member, Packing { linked: packing.linked && number == 0, ..packing }).await?;
            members.extend(packer.submodules(&member).await?);
        }
        Ok(Self { archive: archive(packer.entries).await?, warnings: packer.warnings, is_plain: !packer.has_extras })
    }
}

impl Packer {
    async fn add(&mut self, number: usize, member: &Member, packing: Packing) -> Result<()> {
        let Member { repo, commit, path, .. } = member;
        let config = Config::read(repo).await?;
        let travelling = config.travelling_files(repo);
        let filters = filters_in_use(repo, commit, &travelling).await?;
        self.has_extras |= filters.iter().any(|name| config.has_filter(name));
        let mut files = vec![
            ("commit".to_owned(), Content::Bytes(format!("{commit}\n").into())),
            ("path".to_owned(), Content::Bytes([path.as_os_str().as_encoded_bytes(), b"\n"].concat())),
        ];
        if config.has_filter("lfs") {
            files.push(("uses-lfs".into(), Content::Bytes(Vec::new())));
        }
        if filters.contains("lfs") && packing.lfs {
            files.extend(self.lfs_content(member, &config, packing).await?);
        }
        if !packing.linked {
            for name in filters.iter().filter(|name| *name != "lfs" && config.has_filter(name)) {
                self.warnings.push(format!(
                    "the git filter `{name}` does not run in this workspace: its files arrive as they are stored, and \
                     edits to them come back unfiltered"
                ));
            }
            // Older commits of a partial clone would be fetched one file at a time.
            let only_base = config.is_partial_clone() && packing.history == History::default();
            let shallow = boundary(repo, commit, if only_base { History::Commits(1) } else { packing.history }).await?;
            let request: String = shallow.iter().map(|id| format!("--shallow {id}\n")).collect();
            let pack = repo.git("-c pack.useBitmaps=false pack-objects -q --revs --stdout --delta-base-offset");
            files.push(("pack".into(), Content::Open(pack.input(format!("{request}{commit}\n")).spooled().await?)));
            files.push(("shallow".into(), Content::Bytes(request.replace("--shallow ", "").into())));
            files.extend(travelling.into_iter().map(|(name, bytes)| (name.to_owned(), Content::Bytes(bytes))));
        }
        self.entries.extend(files.into_iter().map(|(name, content)| (format!("{number}/{name}"), content)));
        Ok(())
    }

    async fn lfs_content(
        &mut self,
        member: &Member,
        config: &Config,
        packing: Packing,
    ) -> Result<Vec<(String, Content)>> {
        let pointers = grep(&member.repo, &member.commit, "^oid sha256:[0-9a-f]{64}$", ".").await?;
        let store = config.lfs_store(&member.repo);
        let objects = pointers.iter().map(|line| lfs_path(line.trim_start_matches("oid sha256:")));
        let (present, missing): (Vec<_>, Vec<_>) =
            objects.partition(|object| config.has_filter("lfs") && store.join(object).is_file());
        if !missing.is_empty() {
            self.warnings.push(format!(
                "{} Git LFS file(s) arrive as pointers, since this machine lacks their content: run `git lfs pull`",
                missing.len()
            ));
        }
        let flag = (!present.is_empty()).then(|| ("has-lfs".to_owned(), Content::Bytes(Vec::new())));
        let content = present.into_iter().filter(|_| !packing.linked);
        Ok(content
            .map(|object| (format!("lfs/objects/{object}"), Content::At(store.join(object))))
            .chain(flag)
            .collect())
    }

    async fn submodules(&mut self, member: &Member) -> Result<Vec<Member>> {
        let Member { repo, commit, .. } = member;
        let blob = format!("{commit}:.gitmodules");
        let paths =
            repo.git("config -z --blob").args([&blob, "--get-regexp", r"^submodule\..*\.path$"]).outcome().await?;
        let mut found = Vec::new();
        for (key, path) in records(&paths.stdout).filter_map(|record| split_once(record, b'\n')) {
            let name = key.get(b"submodule.".len()..key.len() - b".path".len()).unwrap_or_default();
            let (Ok(name), Ok(path), false) = (safe_path(name), safe_path(path), path.contains(&b'\n')) else {
                continue;
            };
            let entry =
                repo.git("--literal-pathspecs ls-tree -z").arg(commit.as_str()).arg("--").arg(&path).run().await?;
            let link = entry.strip_prefix(b"160000 commit ").and_then(|rest| split_once(rest, b'\t'));
            let Some((linked_commit, _)) = link else { continue };
            self.has_extras = true;
            let commit = parse_object(linked_commit)?;
            let checkout = repo.work_tree().map(|root| root.join(&path)).filter(|folder| folder.join(".git").exists());
            let path = member.path.join(path);
            match find_submodule(checkout, &repo.common_dir.join("modules").join(name), &commit).await {
                Some(repo) if member.depth < MAX_NESTING => found.push(Member { repo, commit, path, depth: member.depth + 1 }),
                _ => self.warnings.push(format!(
                    "the submodule {} is empty, since this machine lacks its commit: run `git submodule update --init --recursive`",
                    one_line(path.as_os_str().as_encoded_bytes(), 200)
                )),
            }
        }
        Ok(found)
    }
}

/// `aa/bb/OID`, for 64 hex digits.
pub(crate) fn lfs_path(oid: &str) -> String {
    format!("{}/{}/{oid}", &oid[..2], &oid[2..4])
}

async fn find_submodule(checkout: Option<PathBuf>, git_dir: &Path, commit: &ObjectId) -> Option<Repo> {
    let stored = Repo { git_dir: git_dir.into(), common_dir: git_dir.into(), work_tree: None };
    let checked_out = match checkout {
        Some(folder) => Repo::discover(folder).await.ok(),
        None => None,
    };
    for repo in checked_out.into_iter().chain([stored]) {
        if repo.resolve(commit.as_str()).await.is_ok() {
            return Some(repo);
        }
    }
    None
}

/// Each distinct match of `pattern` in the files of `commit`.
async fn grep(repo: &Repo, commit: &ObjectId, pattern: &str, files: &str) -> Result<BTreeSet<String>> {
    let grep = repo.git("grep -h -o -I -E --no-color --no-line-number --no-column --no-recurse-submodules -e");
    let matches = grep.args([pattern, commit.as_str(), "--", files]).optional().await?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&matches).lines().map(Into::into).collect())
}

async fn filters_in_use(repo: &Repo, commit: &ObjectId, host_files: &[(&str, Vec<u8>)]) -> Result<BTreeSet<String>> {
    let mut words = grep(repo, commit, "filter=[A-Za-z0-9_.-]+", ":(glob)**/.gitattributes").await?;
    for (_, rules) in host_files.iter().filter(|(name, _)| name.ends_with("attributes")) {
        words.extend(String::from_utf8_lossy(rules).split_whitespace().map(String::from));
    }
    Ok(words.iter().filter_map(|word| word.strip_prefix("filter=")).map(Into::into).collect())
}

/// The commits whose parents stay behind.
async fn boundary(repo: &Repo, commit: &ObjectId, history: History) -> Result<BTreeSet<String>> {
    let limit = match history {
        History::Commits(..=1) => return Ok([commit.to_string()].into()),
        History::Commits(count) => Some(format!("--max-count={}", (count - 1).min(i32::MAX as u32))),
        History::All => None,
    };
    let listing = repo.git("rev-list --parents").args(limit).args([commit.as_str(), "--"]).run().await?;
    let listing = String::from_utf8_lossy(&listing);
    let whole: HashSet<_> = listing.lines().filter_map(|line| line.split(' ').next()).collect();
    let cut_on_host = std::fs::read_to_string(repo.common_dir.join("shallow")).unwrap_or_default();
    let parents = listing.split_whitespace().filter(|id| !whole.contains(id));
    Ok(parents.chain(cut_on_host.lines().filter(|id| whole.contains(id))).map(Into::into).collect())
}
