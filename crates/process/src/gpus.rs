//! A machine's GPUs, each lent to one workspace at a time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use sandfan_core::{Command, Context, Error, ErrorKind, Progress, Result, Spec, WorkspaceId, digest, user_state_dir};
use tokio::sync::{Mutex, Notify};

use crate::Launcher;

/// How often to look for a GPU that another process has given back.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The GPUs that a provider may hand out.
///
/// A loan is a file in the user's state folder, so all their processes on this host respect it. It
/// holds for as long as its workspace exists, or its [`GpuLoan`] does.
#[derive(Debug)]
pub struct GpuSlots {
    devices: Vec<u32>,
    machine: String,
    line: Mutex<()>,
    returned: Notify,
}

/// Holds GPUs for a workspace that is being created. Drop it once that exists, or has failed.
#[derive(Debug, Default)]
pub struct GpuLoan {
    /// Their numbers.
    pub devices: Vec<u32>,
    _locks: Vec<File>,
}

impl GpuSlots {
    /// Lends out `devices` of the machine that the text `machine` stands for. It does no I/O.
    pub fn new(devices: &[u32], machine: impl AsRef<[u8]>) -> Self {
        let devices = BTreeSet::from_iter(devices.iter().copied()).into_iter().collect();
        Self { devices, machine: digest(machine, 8), line: Mutex::default(), returned: Notify::new() }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }

    /// Refuses a spec that would wait for ever.
    pub fn validate(&self, spec: &Spec) -> Result<()> {
        let (count, present) = (self.wanted(spec), self.devices.len());
        if count > present {
            let message = format!("{count} GPUs are asked for, and the provider's `gpus` has {present}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    fn wanted(&self, spec: &Spec) -> usize {
        match &spec.get_resources().gpu {
            Some(gpu) if !self.is_empty() => gpu.count.get() as usize,
            _ => 0,
        }
    }

    fn path(&self, name: impl ToString) -> Result<PathBuf> {
        Ok(user_state_dir()?.join("gpus").join(&self.machine).join(name.to_string()))
    }

    /// Waits in line for the GPUs that `spec` asks for. `exists` says whether the workspace of an
    /// earlier loan is still there, given its id and the `note` that was stored with it.
    pub async fn borrow<F>(
        &self,
        spec: &Spec,
        note: &[u8],
        exists: impl Fn(WorkspaceId, Vec<u8>) -> F,
    ) -> Result<GpuLoan>
    where
        F: Future<Output = Result<bool>>,
    {
        if self.wanted(spec) == 0 {
            return Ok(GpuLoan::default());
        }
        let wait = async {
            spec.report(Progress::Step("waiting for a GPU".into()));
            let _first = self.line.lock().await;
            loop {
                let returned = self.returned.notified();
                if let Some(loan) = self.try_borrow(spec, note, &exists).await? {
                    return Ok(loan);
                }
                tokio::time::timeout(LOOK_EVERY, returned).await.ok();
            }
        };
        spec.get_cancel().unless(wait).await
    }

    /// Takes all that are wanted or none, so that two who wait cannot block each other.
    async fn try_borrow<F>(
        &self,
        spec: &Spec,
        note: &[u8],
        exists: &impl Fn(WorkspaceId, Vec<u8>) -> F,
    ) -> Result<Option<GpuLoan>>
    where
        F: Future<Output = Result<bool>>,
    {
        let id = spec.get_id();
        let mut free = Vec::new();
        let mut devices = self.devices.clone();
        // A repeated create gets the GPUs that its workspace has.
        let held = self.held_by(id);
        devices.sort_by_key(|device| !held.contains(device));
        for device in devices {
            let path = self.path(device)?;
            let Some(file) = lock(&path).context(|| format!("cannot lock {}", path.display()))? else { continue };
            let is_taken = match read(&path) {
                Some((holder, note)) if holder != *id => exists(holder, note).await?,
                _ => false,
            };
            if !is_taken {
                free.push((device, file));
            }
            if free.len() == self.wanted(spec) {
                let (devices, locks): (Vec<_>, Vec<_>) = free.into_iter().unzip();
                let sign = |mut file: &File| {
                    file.set_len(0).and_then(|()| file.write_all(&[format!("1 {id}\n").as_bytes(), note].concat()))
                };
                locks.iter().try_for_each(sign).context(|| format!("cannot write {}", path.display()))?;
                return Ok(Some(GpuLoan { devices, _locks: locks }));
            }
        }
        Ok(None)
    }

    fn held_by(&self, id: &WorkspaceId) -> Vec<u32> {
        let is_held =
            |device: &u32| self.path(device).ok().and_then(|path| read(&path)).is_some_and(|(holder, _)| holder == *id);
        self.devices.iter().copied().filter(is_held).collect()
    }

    /// Shows a workspace's commands its own GPUs, and no others. It changes nothing if there are no slots.
    pub fn confine(&self, launcher: Launcher) -> Result<Launcher> {
        if self.is_empty() {
            return Ok(launcher);
        }
        let visible: Vec<_> = self.held_by(launcher.id()).iter().map(u32::to_string).collect();
        // This order is the one that `nvidia-smi` shows.
        launcher.with_env("CUDA_VISIBLE_DEVICES", visible.join(","))?.with_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    }

    /// Says that a workspace has been removed, so those who wait need not wait for their next look.
    pub fn give_back(&self) {
        self.returned.notify_waiters();
    }
}

/// `None` if a workspace is being created on that GPU.
fn lock(path: &std::path::Path) -> io::Result<Option<File>> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file = File::options().append(true).create(true).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}

/// A loan's file has the line `VERSION ID`, and then the note.
fn read(path: &std::path::Path) -> Option<(WorkspaceId, Vec<u8>)> {
    let bytes = fs::read(path).ok()?;
    let end = bytes.iter().position(|&byte| byte == b'\n')?;
    Some((str::from_utf8(&bytes[..end]).ok()?.split(' ').nth(1)?.parse().ok()?, bytes[end + 1..].into()))
}

fn words(text: &str) -> BTreeSet<String> {
    text.split(|char: char| !char.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

impl Launcher {
    /// Fails unless the workspace's GPUs are of the type that `spec` names, as far as `nvidia-smi` can tell.
    pub async fn check_gpu_type(&self, spec: &Spec) -> Result<()> {
        let Some(model) = spec.get_resources().gpu.as_ref().and_then(|gpu| gpu.model.as_ref()) else { return Ok(()) };
        let ask =
            r#"nvidia-smi --query-gpu=name --format=csv,noheader ${CUDA_VISIBLE_DEVICES:+-i "$CUDA_VISIBLE_DEVICES"}"#;
        let output = self.exec(&Command::shell(ask)).await?;
        if !output.status.success() {
            spec.report(Progress::Warning(format!("`nvidia-smi` does not work here, so the GPU may not be a {model}")));
        } else if let Some(other) = output.stdout_text().lines().find(|name| !words(model).is_subset(&words(name))) {
            let other = sandfan_core::text::one_line(other, 70);
            let message = format!("the GPU is a {other}, not a {model}: ask for a count alone, to take any");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}
