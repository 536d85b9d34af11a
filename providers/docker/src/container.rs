//! Makes, finds and removes our containers.
//!
//! A container is named `ID.new` until its code is in, and `ID` from then on, so a listing tells
//! which are ready. It is ours only if its label and its name agree: a label alone is inherited by
//! whatever anyone starts from a snapshot.

use std::collections::HashMap;
use std::time::Duration;

use backon::Retryable;
use bollard::Docker;
use bollard::models::{
    ContainerCreateBody, ContainerSummary, ContainerSummaryStateEnum as State, DeviceRequest, HostConfig, Mount,
    MountType, MountVolumeOptions, PortBinding,
};
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, CreateContainerOptions, ListContainersOptions, RemoveContainerOptions,
    RenameContainerOptions, UploadToContainerOptions,
};
use sandfan_core::{
    Context, Error, ErrorKind, Labels, Network, Progress, Result, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus,
};
use sandfan_process::{Layout, Script, Shell};

use crate::devcontainer::SetUp;
use crate::errors::{Purpose, answer, failed, status};
use crate::platform::Platform;
use crate::transport::Exec;
use crate::{DockerConfig, states};

pub(crate) const WORK: &str = "/workspace";
pub(crate) const SPARE_HOME: &str = "/sandfan/home";
const ID_LABEL: &str = "sandfan.workspace";
const AGENT_LABEL: &str = "sandfan.agent";
const NAME_LABEL: &str = "sandfan.name";

pub(crate) fn layout() -> Layout {
    Layout::new(WORK, "/sandfan/state")
}

/// What a provider starts its containers from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blueprint {
    pub(crate) image: String,
    pub(crate) platform: Option<Platform>,
    pub(crate) user: Option<String>,
    pub(crate) env: Vec<String>,
    /// What a dev container does once its code is in.
    pub(crate) set_up: Option<SetUp>,
    /// The GPUs that were lent to this container, if the provider lends them.
    pub(crate) gpus: Vec<u32>,
}

/// A container of ours.
pub(crate) struct Found {
    pub(crate) container: String,
    pub(crate) info: WorkspaceInfo,
}

fn recognise(summary: ContainerSummary) -> Option<Found> {
    let labels = summary.labels?;
    let id: WorkspaceId = labels.get(ID_LABEL)?.parse().ok()?;
    let is_named = |name: String| summary.names.iter().flatten().any(|known| *known == name);
    let status = match summary.state {
        _ if is_named(format!("/{id}.new")) => WorkspaceStatus::Incomplete,
        _ if !is_named(format!("/{id}")) => return None,
        Some(State::RUNNING) => WorkspaceStatus::Ready,
        Some(State::REMOVING | State::DEAD) => WorkspaceStatus::Incomplete,
        _ => WorkspaceStatus::Stopped,
    };
    let label = |key| labels.get(key).filter(|text| Labels::is_valid(text)).cloned();
    let info = WorkspaceInfo::new(id, Labels::new(label(AGENT_LABEL), label(NAME_LABEL)), WORK.into(), status);
    Some(Found { container: summary.id?, info })
}

/// All of ours, or those with one id.
pub(crate) async fn find(client: &Docker, id: Option<&WorkspaceId>) -> Result<Vec<Found>> {
    let label = id.map_or(ID_LABEL.into(), |id| format!("{ID_LABEL}={id}"));
    let options = ListContainersOptions {
        all: true,
        filters: Some([("label".into(), vec![label])].into()),
        ..Default::default()
    };
    Ok(states::list(client, options).await.to("list containers")?.into_iter().filter_map(recognise).collect())
}

fn describe(config: &DockerConfig, blueprint: &Blueprint, spec: &Spec) -> ContainerCreateBody {
    let resources = spec.get_resources();
    let names = spec.get_labels();
    // Every label is set, so that none is inherited from a snapshot.
    let labels = [
        (ID_LABEL, Some(spec.get_id().as_str())),
        (AGENT_LABEL, names.agent.as_deref()),
        (NAME_LABEL, names.name.as_deref()),
    ];
    let labels: HashMap<_, _> =
        labels.map(|(key, value)| (key.to_owned(), value.unwrap_or_default().to_owned())).into();
    // A commit leaves volumes out, which keeps job output and scratch files out of snapshots.
    let run_folder = Mount {
        typ: Some(MountType::VOLUME),
        target: Some(layout().run().to_string_lossy().into()),
        volume_options: Some(MountVolumeOptions { labels: Some(labels.clone()), ..Default::default() }),
        ..Default::default()
    };
    let gpus = resources.gpu.iter().map(|gpu| DeviceRequest {
        count: blueprint.gpus.is_empty().then(|| gpu.count.get().into()),
        device_ids: (!blueprint.gpus.is_empty()).then(|| blueprint.gpus.iter().map(u32::to_string).collect()),
        capabilities: Some(vec![vec!["gpu".into()]]),
        ..Default::default()
    });
    let ports = || resources.ports.iter().map(|port| format!("{port}/tcp"));
    let on_loopback = || Some(vec![PortBinding { host_ip: Some("127.0.0.1".into()), host_port: None }]);
    let memory = resources.memory.map(|bytes| bytes.try_into().unwrap_or(i64::MAX));
    let host_config = HostConfig {
        init: Some(true),
        mounts: Some(vec![run_folder]),
        cap_drop: Some(vec!["NET_RAW".into(), "MKNOD".into()]),
        security_opt: (!config.allow_sudo).then(|| vec!["no-new-privileges".into()]),
        pids_limit: Some(config.pids.into()),
        nano_cpus: resources.cpus.map(|cores| ((cores * 1e9) as i64).max(1)),
        memory,
        memory_swap: memory,
        device_requests: Some(gpus.collect()),
        network_mode: (resources.network == Network::None).then(|| "none".into()),
        port_bindings: Some(ports().map(|port| (port, on_loopback())).collect()),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(blueprint.image.clone()),
        user: blueprint.user.clone(),
        env: Some(blueprint.env.clone()),
        entrypoint: Some(["/bin/sh", "-c", "while :; do sleep 86400; done"].map(Into::into).into()),
        labels: Some(labels),
        exposed_ports: Some(ports().collect()),
        host_config: Some(host_config),
        ..Default::default()
    }
}

/// Creates and starts a container with our folders in it. If that fails, [`remove`] the spec's id.
pub(crate) async fn start(
    client: &Docker,
    config: &DockerConfig,
    blueprint: &Blueprint,
    spec: &Spec,
) -> Result<(Exec, Shell)> {
    let options = CreateContainerOptions {
        name: Some(format!("{}.new", spec.get_id())),
        platform: Platform::parameter(blueprint.platform.as_ref()),
    };
    let body = describe(config, blueprint, spec);
    let mut tries = 0;
    let created = loop {
        match client.create_container(Some(options.clone()), body.clone()).await {
            // The daemon is still carrying out the create of a process that was killed.
            Err(error) if status(&error) == Some(409) && tries < 50 => tries += 1,
            created => break created.to("create a container")?,
        }
        tokio::time::sleep(Duration::from_millis(50) * tries).await;
        remove(client, spec.get_id()).await?;
    };
    for warning in created.warnings {
        // With no cgroup for a limit, the daemon drops it and only says so here.
        if warning.contains("discarded") && !warning.contains("PIDs") {
            let message = format!("this daemon cannot enforce the limits: {warning}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        spec.report(Progress::Warning(warning));
    }
    let container = created.id;
    let exec = Exec { client: client.clone(), container: container.clone() };
    let shell = Shell::new(exec.clone());
    let started = async {
        client.start_container(&container, None).await.map_err(|error| match answer(&error) {
            Some(said) if said.contains("device driver") => Error::new(
                ErrorKind::Unsupported,
                "this daemon has no GPU to give: install the NVIDIA Container Toolkit",
            ),
            _ => failed("start the container", error),
        })?;
        hand_over(client, &container, &shell).await
    };
    let Err(error): Result<()> = started.await else { return Ok((exec, shell)) };
    let options = ContainerArchiveInfoOptions { path: "/bin/sh".into() };
    let shell_file = client.get_container_archive_info(&container, Some(options)).await;
    if shell_file.is_err_and(|missing| status(&missing) == Some(404)) {
        let fix = format!("choose one with a shell and git, such as {}", DockerConfig::DEFAULT_IMAGE);
        return Err(Error::new(ErrorKind::Unsupported, format!("the image {} has no /bin/sh: {fix}", blueprint.image)));
    }
    Err(error)
}

/// Makes our folders, as the container's user's. The daemon does it from an archive, since a root
/// command in a container that is not root's gets no capabilities on some engines.
async fn hand_over(client: &Docker, container: &str, shell: &Shell) -> Result<()> {
    let ids = shell.run(&Script::new("id -u; id -g")).await?;
    let ids: Vec<u32> = String::from_utf8_lossy(&ids).split_whitespace().filter_map(|id| id.parse().ok()).collect();
    let [user, group] = ids[..] else { return Err(Error::other("`id` in the image gives no user and group")) };
    let layout = layout();
    let mut tar = tar::Builder::new(Vec::new());
    for folder in [layout.work(), SPARE_HOME.as_ref(), layout.state(), &layout.run()] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Directory);
        header.set_size(0);
        header.set_mode(0o755);
        header.set_uid(user.into());
        header.set_gid(group.into());
        tar.append_data(&mut header, folder.strip_prefix("/").unwrap_or(folder), std::io::empty())
            .context(|| "cannot make an archive")?;
    }
    let archive = bollard::body_full(tar.into_inner().context(|| "cannot make an archive")?.into());
    let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
    client.upload_to_container(container, Some(options), archive).await.to("make the workspace's folders")
}

pub(crate) async fn mark_ready(client: &Docker, container: &str, id: &WorkspaceId) -> Result<()> {
    client.rename_container(container, RenameContainerOptions { name: id.to_string() }).await.to("name the container")
}

/// Returns once no container has this id, whoever is removing it.
pub(crate) async fn remove(client: &Docker, id: &WorkspaceId) -> Result<()> {
    for Found { container, .. } in find(client, Some(id)).await? {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let remove = || client.remove_container(&container, Some(options.clone()));
        let pauses = (1..50).map(|tries| Duration::from_millis(50) * tries);
        remove.retry(pauses).when(|error| status(error) == Some(409)).await.if_there("remove the container")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use sandfan_core::Source;

    use super::*;

    #[test]
    fn lent_gpus_are_asked_for_by_number_and_others_by_count() {
        let request = |gpus: &[u32]| {
            let (spec, blueprint) = (
                Spec::new(Source::Empty).gpu("2".parse().unwrap()),
                Blueprint { gpus: gpus.into(), ..Default::default() },
            );
            let request = describe(&DockerConfig::default(), &blueprint, &spec).host_config?.device_requests?.pop()?;
            Some((request.count, request.device_ids))
        };
        assert_eq!(request(&[]), Some((Some(2), None)));
        assert_eq!(request(&[1, 3]), Some((None, Some(vec!["1".into(), "3".into()]))));
    }
}
