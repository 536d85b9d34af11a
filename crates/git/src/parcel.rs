//! Packs a commit, its submodules and its LFS content into the archive that `sh/code_in.sh` reads.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};

use sandfan_core::text::one_line;
use sandfan_core::{Context, GitRef, ObjectId, Payload, Result};
use sandfan_process::blocking;

use crate::command::{parse_object, temporary_file};
use crate::filters::Filters;
use crate::listing::{records, safe_path, split_once};
use crate::refs::{packed_refs, symbolic_refs};
use crate::settings::Config;
use crate::{History, Repo};

/// Submodules can hold one another.
const MAX_NESTING: usize = 8;

pub(crate) enum Content {
    Bytes(Vec<u8>),
    Open(File),
    At(PathBuf),
}

/// Makes a tar archive of `entries`.
pub(crate) async fn archive(entries: Vec<(String, Content)>) -> Result<Payload> {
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
    /// For a workspace that shares the repository's objects: the LFS content that it needs, as `aa/bb/OID`.
    pub(crate) lfs_objects: Vec<String>,
    /// For such a workspace, a commit that leads to all that it borrows.
    pub(crate) borrowed: ObjectId,
}

/// One repository in a parcel.
struct Member {
    repo: Repo,
    commit: ObjectId,
    refs: Vec<GitRef>,
    path: PathBuf,
    depth: usize,
}

#[derive(Default)]
struct Packer {
    entries: Vec<(String, Content)>,
    warnings: Vec<String>,
    has_extras: bool,
    lfs_objects: Vec<String>,
}

impl Parcel {
    pub(crate) async fn pack(repo: &Repo, commit: &ObjectId, refs: &[GitRef], packing: Packing) -> Result<Self> {
        let mut packer = Packer::default();
        packer.entries.push(("lfs-filter".into(), Content::Bytes(include_bytes!("sh/lfs_filter.sh").into())));
        packer.entries.push(("withhold-filter".into(), Content::Bytes(include_bytes!("sh/withhold_filter.sh").into())));
        let refs = repo.surviving(refs).await?;
        let borrowed = if packing.linked { refs.iter().map(|one| &one.commit).collect() } else { Vec::new() };
        let borrowed = repo.commit_above(commit, &borrowed).await?;
        let mut members =
            vec![Member { repo: repo.clone(), commit: commit.clone(), refs, path: PathBuf::new(), depth: 0 }];
        for number in 0.. {
            let Some(member) = members.pop() else { break };
            packer.add(number, &member, Packing { linked: packing.linked && number == 0, ..packing }).await?;
            members.extend(packer.submodules(&member).await?);
        }
        // The far side knows by this last entry that it has all.
        packer.entries.push(("end".into(), Content::Bytes(Vec::new())));
        let Packer { entries, warnings, has_extras, lfs_objects } = packer;
        Ok(Self { archive: archive(entries).await?, warnings, is_plain: !has_extras, lfs_objects, borrowed })
    }
}

impl Packer {
    async fn add(&mut self, number: usize, member: &Member, packing: Packing) -> Result<()> {
        let Member { repo, commit, path, .. } = member;
        let config = Config::read(repo).await?;
        let travelling = config.travelling_files(repo);
        let filters = Filters::of(repo, commit, &travelling).await?;
        self.has_extras |= filters.names.iter().any(|name| config.has_filter(name) || config.encrypts(name));
        let mut files = vec![
            ("commit".to_owned(), Content::Bytes(format!("{commit}\n").into())),
            ("path".to_owned(), Content::Bytes([path.as_os_str().as_encoded_bytes(), b"\n"].concat())),
        ];
        if config.has_filter("lfs") {
            files.push(("uses-lfs".into(), Content::Bytes(Vec::new())));
        }
        if filters.names.contains("lfs") && packing.lfs {
            files.extend(self.lfs_content(member, &config, packing).await?);
        }
        if number == 0 {
            files.extend(self.absent_filters(&filters, &config, packing));
        }
        // Older commits of a partial clone would be fetched one file at a time.
        let only_base = config.is_partial_clone() && (packing.linked || packing.history == History::default());
        let history = if only_base { History::Commits(1) } else { packing.history };
        let mut refs = member.refs.clone();
        if !packing.linked {
            let selection = Selection::of(repo, commit, history).await?;
            refs.retain(|one| selection.commits.contains(one.commit.as_str()));
            files.push(("pack".into(), Content::Open(selection.pack(repo, commit, &refs).await?)));
            let shallow: String = selection.boundary.iter().map(|id| format!("{id}\n")).collect();
            files.push(("shallow".into(), Content::Bytes(shallow.into())));
            files.extend(travelling.into_iter().map(|(name, bytes)| (name.to_owned(), Content::Bytes(bytes))));
        } else if only_base {
            // This fetches the base's files into the repository, which needs them to take the work in.
            Selection::of(repo, commit, history).await?.pack(repo, commit, &[]).await?;
        }
        files.push(("refs".into(), Content::Bytes(packed_refs(&refs))));
        files.push(("symbolic-refs".into(), Content::Bytes(symbolic_refs(&refs))));
        self.entries.extend(files.into_iter().map(|(name, content)| (format!("{number}/{name}"), content)));
        Ok(())
    }

    /// The files that tell a workspace of the filters that it cannot run.
    fn absent_filters(&mut self, filters: &Filters, config: &Config, packing: Packing) -> Vec<(String, Content)> {
        let is_absent = |name: &&String| if config.has_filter(name) { !packing.linked } else { config.encrypts(name) };
        let absent = Vec::from_iter(filters.names.iter().filter(|name| *name != "lfs").filter(is_absent));
        for name in &absent {
            let form = if config.encrypts(name) { "encrypted" } else { "as they are stored" };
            self.warnings
                .push(format!("the git filter `{name}` does not run in this workspace, so its files arrive {form}"));
        }
        let mut files = Vec::new();
        if !absent.is_empty() {
            let to_withhold: String =
                absent.iter().filter(|name| config.encrypts(name)).map(|name| format!("{name}\n")).collect();
            files.push(("absent-filters".to_owned(), Content::Bytes(to_withhold.into())));
        }
        let rules = filters.encryption_rules(config);
        if !rules.is_empty() {
            files.push(("encryption-rules".to_owned(), Content::Bytes(format!("\n{rules}").into())));
        }
        files
    }

    async fn lfs_content(
        &mut self,
        member: &Member,
        config: &Config,
        packing: Packing,
    ) -> Result<Vec<(String, Content)>> {
        let pointers = lfs_pointers(&member.repo, &member.commit).await?;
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
        let mut files = Vec::new();
        if !present.is_empty() {
            files.push(("has-lfs".to_owned(), Content::Bytes(Vec::new())));
        }
        if packing.linked {
            self.lfs_objects = present;
        } else {
            files.extend(
                present.iter().map(|object| (format!("lfs/objects/{object}"), Content::At(store.join(object)))),
            );
        }
        Ok(files)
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
                Some(repo) if member.depth < MAX_NESTING => {
                    let refs = repo.refs().await?.to_vec();
                    found.push(Member { repo, commit, refs, path, depth: member.depth + 1 });
                }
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

/// The line `oid sha256:...` of each LFS pointer in `commit`.
async fn lfs_pointers(repo: &Repo, commit: &ObjectId) -> Result<BTreeSet<String>> {
    let grep = repo.git("grep -h -o -I -E --no-color --no-line-number --no-column --no-recurse-submodules -e");
    let matches = grep.args(["^oid sha256:[0-9a-f]{64}$", commit.as_str(), "--", "."]).optional().await?;
    Ok(String::from_utf8_lossy(&matches.unwrap_or_default()).lines().map(Into::into).collect())
}

/// The commits that travel.
struct Selection {
    commits: HashSet<String>,
    /// Those whose parents stay behind.
    boundary: BTreeSet<String>,
}

impl Selection {
    async fn of(repo: &Repo, commit: &ObjectId, history: History) -> Result<Self> {
        let limit = match history {
            History::Commits(..=1) => {
                return Ok(Self { commits: [commit.to_string()].into(), boundary: [commit.to_string()].into() });
            }
            History::Commits(count) => Some(format!("--max-count={}", (count - 1).min(i32::MAX as u32))),
            History::All => None,
        };
        let listing = repo.git("rev-list --parents").args(limit).args([commit.as_str(), "--"]).run().await?;
        let listing = String::from_utf8_lossy(&listing);
        let whole: HashSet<_> = listing.lines().filter_map(|line| line.split(' ').next()).collect();
        let cut_on_host = std::fs::read_to_string(repo.common_dir.join("shallow")).unwrap_or_default();
        let parents = listing.split_whitespace().filter(|id| !whole.contains(id));
        let boundary = parents.chain(cut_on_host.lines().filter(|id| whole.contains(id))).map(Into::into).collect();
        Ok(Self { commits: listing.split_whitespace().map(Into::into).collect(), boundary })
    }

    /// Packs them, with the annotated tags among `refs`.
    async fn pack(&self, repo: &Repo, commit: &ObjectId, refs: &[GitRef]) -> Result<File> {
        let cuts = self.boundary.iter().map(|id| format!("--shallow {id}\n"));
        let tags = refs.iter().filter(|one| one.object != one.commit).map(|tag| format!("{}\n", tag.object));
        let request: String = cuts.chain([format!("{commit}\n")]).chain(tags).collect();
        let pack = repo.git("-c pack.useBitmaps=false pack-objects -q --revs --stdout --delta-base-offset");
        pack.input(request).spooled().await
    }
}
