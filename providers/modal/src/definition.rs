//! From a spec to the definition of a sandbox.

use std::time::Duration;

use sandfan_cloud::settings::{AllowList, SHORTEN, seconds};
use sandfan_core::text::suggest;
use sandfan_core::{Error, ErrorKind, Gpu, Network, Result, Spec, format_duration};

use crate::ModalConfig;
use crate::wire::*;

const GPUS: &[&str] = &[
    "T4",
    "L4",
    "A10",
    "A10G",
    "L40S",
    "A100",
    "A100-40GB",
    "A100-80GB",
    "RTX-PRO-6000",
    "H100",
    "H100!",
    "H200",
    "B200",
    "B200+",
    "B300",
];
/// For a request with no type. It is the cheapest.
const ANY_GPU: &str = "T4";
const MAX_GPUS: u32 = 8;
pub(crate) const MAX_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// What all of a provider's sandboxes have in common, by id.
#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) app_id: String,
    pub(crate) secret_ids: Vec<String>,
    pub(crate) volume_mounts: Vec<VolumeMount>,
}

pub(crate) fn lifetime(config: &ModalConfig, spec: &Spec) -> Duration {
    spec.get_lifetime().unwrap_or(config.lifetime)
}

pub(crate) fn gpu_type(gpu: &Gpu) -> String {
    gpu.model.as_deref().unwrap_or(ANY_GPU).to_uppercase()
}

pub(crate) fn validate(config: &ModalConfig, spec: &Spec) -> Result<()> {
    let refuse = |message| Err(Error::new(ErrorKind::Unsupported, message));
    if lifetime(config, spec) > MAX_LIFETIME {
        let needed = format_duration(lifetime(config, spec));
        return refuse(format!("a sandbox lasts 24h at most, and this one must last {needed}: {SHORTEN}"));
    }
    let Some(gpu) = &spec.get_resources().gpu else { return Ok(()) };
    let name = gpu_type(gpu);
    let known = GPUS.iter().copied().chain(config.extra_gpus.iter().map(String::as_str));
    if !known.clone().any(|known| known.eq_ignore_ascii_case(&name)) {
        let hint = suggest(&name, known);
        return refuse(format!("Modal has no GPU `{name}`; {hint} (a new type goes in the provider's `extra_gpus`)"));
    }
    match gpu.count.get() {
        ..=MAX_GPUS => Ok(()),
        count => refuse(format!("{count} GPUs are asked for, and a sandbox has {MAX_GPUS} at most")),
    }
}

pub(crate) fn define(config: &ModalConfig, shared: &Shared, image_id: String, spec: &Spec) -> Sandbox {
    let wanted = spec.get_resources();
    let memory_mb = wanted.memory.map_or(0, |bytes| bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX));
    let milli_cpu = wanted.cpus.map_or(0, |cores| (cores * 1000.0).ceil() as u32);
    let gpu_config = wanted.gpu.as_ref().map(|gpu| GPUConfig { count: gpu.count.get(), gpu_type: gpu_type(gpu) });
    let (access, allowed) = match wanted.network {
        Network::All if config.allow.is_empty() => (NetworkAccessType::Open, AllowList::default()),
        Network::All => (NetworkAccessType::Allowlist, AllowList::new(&config.allow)),
        _ if wanted.ports.is_empty() => (NetworkAccessType::Blocked, AllowList::default()),
        // Blocking would close the ports too.
        _ => (NetworkAccessType::Allowlist, AllowList::default()),
    };
    let resources = Resources { memory_mb, milli_cpu, gpu_config, memory_mb_max: memory_mb, milli_cpu_max: milli_cpu };
    let ports = wanted.ports.iter().map(|&port| PortSpec { port: port.into() }).collect();
    Sandbox {
        entrypoint_args: ["/bin/sh", "-c", "while :; do sleep 86400; done"].map(Into::into).into(),
        image_id,
        secret_ids: shared.secret_ids.clone(),
        resources: Some(resources),
        timeout_secs: seconds(lifetime(config, spec).saturating_add(config.queue_allowance).min(MAX_LIFETIME)),
        volume_mounts: shared.volume_mounts.clone(),
        scheduler_placement: config.region.clone().map(|region| SchedulerPlacement { regions: vec![region] }),
        open_ports: Some(PortSpecs { ports }),
        network_access: Some(NetworkAccess {
            network_access_type: access.into(),
            allowed_cidrs: allowed.blocks,
            allowed_domains: allowed.domains,
        }),
        name: Some(spec.get_id().to_string()),
    }
}
