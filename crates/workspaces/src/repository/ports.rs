//! Keeps tasks that share a machine's network off one another's ports.
//!
//! A lease is a link in the user's state folder that leads to a workspace's record. It holds across runs,
//! repositories and dead runners, for as long as that record exists.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfan_core::{AnyWorkspace, Command, Context, Hint, Provider, Result, Workspace, random_token, user_state_dir};
use sandfan_runner::{Opened, TaskContext};

use crate::records::{WorkspaceRecord, Workspaces, record_of};

const BLOCK: u16 = 10;
/// Above the ports that servers are usually given, and below those that the system hands out.
const FIRST: u16 = 11_000;
const BLOCKS: u16 = 2100;
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// Prints the machine's TCP sockets, where it has such a list.
const LIST_SOCKETS: &str = "cat /proc/net/tcp /proc/net/tcp6 2>/dev/null; :";

/// Takes all of `leases` for `holder`, or none.
fn take(folder: &Path, leases: &[String], holder: &Path) -> io::Result<bool> {
    fs::create_dir_all(folder)?;
    let lock = File::open(folder)?;
    lock.lock()?;
    let is_anothers =
        |name: &String| folder.join(name).read_link().is_ok_and(|other| other != holder && other.exists());
    let is_free = !leases.iter().any(is_anothers);
    let sign = |name: &String| {
        fs::remove_file(folder.join(name)).ok();
        std::os::unix::fs::symlink(holder, folder.join(name))
    };
    let signed = if is_free { leases.iter().try_for_each(sign) } else { Ok(()) };
    // A child that another thread has forked shares the descriptor for a moment, so closing is not enough.
    lock.unlock().and(signed).map(|()| is_free)
}

fn is_free_here(port: u16) -> bool {
    let addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
    let mut errors = addresses.iter().filter_map(|address| TcpListener::bind(address).err());
    !errors.any(|error| error.kind() == io::ErrorKind::AddrInUse)
}

/// The ports that are in use on a workspace's machine.
async fn used_in(workspace: &AnyWorkspace) -> HashSet<u16> {
    let listing = workspace.exec(&Command::shell(LIST_SOCKETS)).await;
    let listing = listing.map(|output| output.stdout_text().into_owned()).unwrap_or_default();
    let port = |line: &str| u16::from_str_radix(line.split_whitespace().nth(1)?.rsplit_once(':')?.1, 16).ok();
    listing.lines().filter_map(port).collect()
}

fn lease_folder(workspaces: &Workspaces) -> PathBuf {
    user_state_dir().unwrap_or_else(|_| workspaces.repo.state_dir()).join("ports")
}

async fn take_leases(workspaces: &Workspaces, names: Vec<String>, record: &WorkspaceRecord) -> Result<bool> {
    let folder = lease_folder(workspaces);
    let holder = workspaces.path(&record.id);
    // A home that cannot be written to still leaves the repository's runs in order.
    let spare = workspaces.repo.state_dir().join("ports");
    let taken =
        tokio::task::spawn_blocking(move || take(&folder, &names, &holder).or_else(|_| take(&spare, &names, &holder)));
    async { taken.await? }.await.context(|| "cannot reserve ports")
}

/// The leases for the task's `ports`, if it shares them with other tasks.
async fn declared_leases(task: &TaskContext) -> Result<Vec<String>> {
    let named = task.provider()?;
    let ports = &task.spec().resources.ports;
    if ports.is_empty() || named.isolates() {
        return Ok(Vec::new());
    }
    let provider = &named.provider;
    let machine = if provider.is_local() { "here".into() } else { provider.account().await?.unwrap_or_default() };
    Ok(ports.iter().map(|port| format!("{machine}-{port}")).collect())
}

/// Waits for the ports that the task declares, and finds it ten more. They are leased to the first of its workspaces
/// that shares a machine's network.
pub(super) async fn reserve(task: &TaskContext, opened: &mut Opened) -> Result<()> {
    let workspaces = &Workspaces::of(task);
    let records = workspaces.with_remote(&record_of(task)?.id)?;
    let with_provider = |record: WorkspaceRecord| Some((task.settings().provider(&record.provider).ok()?, record));
    let Some((named, mut record)) = records.into_iter().filter_map(with_provider).find(|(named, _)| !named.isolates())
    else {
        return Ok(());
    };
    let declared = declared_leases(task).await?;
    let mut has_said = false;
    // A job that is running has its ports, whatever the leases say.
    while !declared.is_empty()
        && !take_leases(workspaces, declared.clone(), &record).await?
        && !task.attempt().has_job()
    {
        if !has_said {
            let text = "it waits for another task that has the same `ports`, whose runner may have died";
            task.advise(text, Some(Hint::Gc));
            has_said = true;
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    let first = match record.first_port {
        Some(first) => first,
        None => {
            let used = if named.provider.is_local() { None } else { Some(used_in(opened.for_commands()).await) };
            let first = lease_block(workspaces, &record, used).await?;
            record.first_port = Some(first);
            workspaces.write(&record).ok();
            first
        }
    };
    let variables =
        [("PORT", first.to_string().into()), ("SANDFAN_PORTS", format!("{first}-{}", first + BLOCK - 1).into())];
    opened.variables.extend(variables.clone());
    opened.remote_variables.extend(variables);
    Ok(())
}

/// Returns the first port of a free block. `used` is the ports in use on a machine that is not this one.
async fn lease_block(workspaces: &Workspaces, record: &WorkspaceRecord, used: Option<HashSet<u16>>) -> Result<u16> {
    let is_free = |port| used.as_ref().map_or_else(|| is_free_here(port), |used| !used.contains(&port));
    // Other users' tasks have no lease here, and are unlikely to start at the same block.
    let start = u16::from_str_radix(&random_token(2), 16).unwrap_or_default() % BLOCKS;
    loop {
        for block in (start..BLOCKS).chain(0..start) {
            let first = FIRST + block * BLOCK;
            if (first..first + BLOCK).all(is_free) && take_leases(workspaces, vec![first.to_string()], record).await? {
                return Ok(first);
            }
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// A workspace that is kept gives its declared ports up. Any other's leases lapse when it is destroyed.
pub(super) async fn release(workspaces: &Workspaces, task: &TaskContext, kept: &AnyWorkspace) {
    let declared = declared_leases(task).await.unwrap_or_default();
    if declared.is_empty() {
        return;
    }
    // A server that `prepare` started would still hold them.
    kept.jobs().kill_all().await.ok();
    for lease in declared.iter().map(|name| lease_folder(workspaces).join(name)) {
        if lease.read_link().is_ok_and(|holder| holder == workspaces.path(kept.id())) {
            fs::remove_file(lease).ok();
        }
    }
}
