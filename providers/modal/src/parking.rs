//! Modal cannot pause a sandbox. So one that is to be collected gets a volume of its own, which no
//! other sandbox can read. `park.sh` moves its files there and exits, and the next sandbox takes them up.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandfan_cloud::all_pages;
use sandfan_cloud::settings::seconds;
use sandfan_core::{Result, WorkspaceId, digest};
use tonic::Status;

use crate::ModalConfig;
use crate::control::Control;
use crate::machine::FOLDER;
use crate::rpc::{self, DEADLINE, Tries};
use crate::wire::*;

/// On a sandbox that parks: the seconds between its looks for a client.
pub(crate) const PARK_TAG: &str = "sandfan.park";
const MOUNT: &str = "/sandfan-parked";
const SIGNS: &str = "/var/sandfan-parking";
const ARCHIVE: &str = "work.tar";
/// It is beside the archive if a signal made the sandbox park.
const INTERRUPTED: &str = "interrupted";
/// What is on the volume is out of date once a job starts. Taken up again, it would run that job twice.
pub(crate) const BESIDE_JOBS: &str = "rm -f /sandfan-parked/*.tar";
/// How long before the end of its lifetime a sandbox with no client stops its job and parks.
const TIME_TO_PACK: u64 = 5 * 60;
const PAGE: usize = 100;
/// A listing has only what was made before the time that we give, and our clock may be behind Modal's.
const CLOCK_MARGIN: Duration = Duration::from_secs(365 * 24 * 3600);

/// A sandbox parks at its fourth look. A longer pause than this could miss the last minutes of the lifetime.
pub(crate) fn pause(config: &ModalConfig) -> u32 {
    seconds(config.park_after / 4).min(150)
}

/// Makes a sandbox that ends at `until` park on `volume_id`.
pub(crate) fn equip(sandbox: &mut Sandbox, config: &ModalConfig, volume_id: String, until: u64) {
    let code: Vec<_> = include_str!("park.sh").lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    let pause = pause(config).to_string();
    let last_moment = until.saturating_sub(TIME_TO_PACK).to_string();
    let command = ["/bin/sh", "-c", &code.join("\n"), MOUNT, FOLDER, SIGNS, &pause, &last_moment].map(String::from);
    sandbox.entrypoint_args = command.into_iter().chain(config.volumes.keys().cloned()).collect();
    sandbox.volume_mounts.push(VolumeMount { volume_id, mount_path: MOUNT.into(), allow_background_commits: true });
}

/// The command that says a client is there. It ends once the files are in place, and never if they are being packed.
pub(crate) fn greeting() -> Vec<String> {
    let greet = r#"mkdir -p "$0"; : >"$0/heard"; until [ -e "$0/open" ]; do sleep 0.1 || sleep 1; done"#;
    ["/bin/sh", "-c", greet, SIGNS].map(String::from).into()
}

/// What is on a workspace's volume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shelf {
    Empty,
    /// Its files, from a sandbox that nobody needed.
    Parked,
    /// Its files, from a sandbox that Modal was taking back.
    Interrupted,
}

/// The volumes of one app's workspaces.
pub(crate) struct Shelves<'a> {
    control: &'a Control,
    prefix: String,
}

impl<'a> Shelves<'a> {
    pub(crate) fn new(control: &'a Control, config: &ModalConfig) -> Self {
        Self { control, prefix: format!("sandfan-{}-", digest(&config.app, 3)) }
    }

    fn request(&self, id: &WorkspaceId) -> VolumeGetOrCreateRequest {
        let deployment_name = format!("{}{id}", self.prefix);
        let environment_name = self.control.environment();
        VolumeGetOrCreateRequest { deployment_name, environment_name, ..Default::default() }
    }

    /// Only the second version of volumes commits on `sync`.
    pub(crate) async fn make(&self, id: &WorkspaceId) -> Result<String> {
        let mut request = self.request(id);
        request.set_object_creation_type(ObjectCreationType::CreateIfMissing);
        request.set_version(VolumeFsVersion::V2);
        Ok(self.control.call(request).await?.volume_id)
    }

    async fn find(&self, id: &WorkspaceId) -> Result<Option<String>> {
        Ok(self.control.call_if_there(self.request(id)).await?.map(|found| found.volume_id))
    }

    pub(crate) async fn of_workspace(&self, id: &WorkspaceId) -> Result<Shelf> {
        match self.find(id).await? {
            Some(volume_id) => self.of_volume(volume_id).await,
            None => Ok(Shelf::Empty),
        }
    }

    pub(crate) async fn of_volume(&self, volume_id: String) -> Result<Shelf> {
        let request = VolumeListFiles2Request { volume_id, path: "/".into() };
        let mut tries = Tries::new();
        loop {
            match self.look(&request).await {
                Ok(shelf) => return Ok(shelf),
                Err(status) => tries.pause_after(status).await.map_err(|status| self.control.explain(&status))?,
            }
        }
    }

    /// One try at listing a volume.
    async fn look(&self, request: &VolumeListFiles2Request) -> Result<Shelf, Status> {
        let mut replies = self.control.open(request).await?;
        let (mut has_archive, mut was_interrupted) = (false, false);
        while let Some(reply) = rpc::next(&mut replies, DEADLINE).await? {
            let has = |name| reply.entries.iter().any(|entry| entry.path.trim_start_matches('/') == name);
            has_archive |= has(ARCHIVE);
            was_interrupted |= has(INTERRUPTED);
        }
        Ok(match (has_archive, was_interrupted) {
            (false, _) => Shelf::Empty,
            (true, false) => Shelf::Parked,
            (true, true) => Shelf::Interrupted,
        })
    }

    pub(crate) async fn remove(&self, id: &WorkspaceId) -> Result<()> {
        let Some(volume_id) = self.find(id).await? else { return Ok(()) };
        self.control.call_if_there(VolumeDeleteRequest { volume_id }).await.map(drop)
    }

    /// The workspaces that have one.
    pub(crate) async fn list(&self) -> Result<Vec<WorkspaceId>> {
        let latest = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default() + CLOCK_MARGIN;
        let items = all_pages(async |before: Option<String>| {
            let created_before = before.and_then(|time| time.parse().ok()).unwrap_or(latest.as_secs_f64());
            let pagination = Some(ListPagination { max_objects: PAGE as i32, created_before });
            let request = VolumeListRequest { environment_name: self.control.environment(), pagination };
            let items = self.control.call(request).await?.items;
            let last = items.get(PAGE - 1..).and_then(|rest| rest.last()?.metadata.clone()?.creation_info);
            Ok((items, last.map(|info| info.created_at.to_string())))
        });
        Ok(items.await?.iter().filter_map(|item| item.label.strip_prefix(&self.prefix)?.parse().ok()).collect())
    }
}
