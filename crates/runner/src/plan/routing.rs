//! Which provider a task runs on, and where it goes if that one fails it.

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Capability, Error, ErrorKind, Provider, Resources, Source, Spec};

use crate::plan::check::Fault;
use crate::runner::Pool;
use crate::{Runner, Task};

#[derive(Default)]
pub(crate) struct Route<'a> {
    /// The first choice, then each fallback.
    pub(crate) pools: Vec<&'a Pool>,
    pub(crate) why: String,
    /// Why each fallback that is left out is.
    pub(crate) passed_over: Vec<String>,
}

impl Pool {
    pub(crate) fn isolates(&self) -> bool {
        self.provider.capabilities().has(Capability::Isolation)
    }
}

impl Task {
    fn needs(&self) -> Vec<Capability> {
        let gpu = self.resources.gpu.as_ref().map(|_| Capability::Gpu);
        let mut needs = Vec::from_iter(self.resilience.requires.iter().copied().chain(gpu));
        needs.sort();
        needs.dedup();
        needs
    }
}

impl Runner {
    pub(crate) fn pool_of(&self, task: &Task) -> Option<&Pool> {
        self.first_choice(task).ok().map(|(pool, _)| pool)
    }

    pub(crate) fn route(&self, task: &Task) -> Result<Route<'_>, Fault> {
        let (first, why) = self.first_choice(task)?;
        self.admit(first, task)?;
        let mut route = Route { pools: vec![first], why, passed_over: Vec::new() };
        for name in &task.resilience.fallback {
            let pool = self.named("fallback", name)?;
            let refusal = match self.admit(pool, task) {
                _ if route.pools.iter().any(|known| known.name == *name) => continue,
                Err((_, error)) => error.message().into(),
                // Each is held to all before it, so that no step down the list is to less isolation.
                Ok(()) if !pool.isolates() && route.pools.iter().any(|known| known.isolates()) => {
                    "it has less isolation".to_owned()
                }
                Ok(()) => {
                    route.pools.push(pool);
                    continue;
                }
            };
            route.passed_over.push(format!("`{name}` is not used as a fallback: {refusal}"));
        }
        Ok(route)
    }

    fn named(&self, key: &'static str, name: &str) -> Result<&Pool, Fault> {
        self.pool(name).ok_or_else(|| {
            let hint = suggest(name, self.pools.iter().map(|pool| pool.name.as_str()));
            (key, Error::invalid(format!("there is no provider `{}`; {hint}", one_line(name, 70))))
        })
    }

    fn first_choice(&self, task: &Task) -> Result<(&Pool, String), Fault> {
        let needs = task.needs();
        let usual = match (&task.provider, self.pools.first()) {
            (Some(name), _) => return Ok((self.named("provider", name)?, "it is named".into())),
            (None, Some(usual)) if !needs.is_empty() => usual,
            (None, Some(usual)) => return Ok((usual, "it is the default".into())),
            (None, None) => return Err(("provider", Error::invalid("the runner has no provider"))),
        };
        let others: Vec<_> = match &self.candidates {
            Some(names) => names.iter().filter_map(|name| self.pool(name)).collect(),
            None => self.pools.iter().collect(),
        };
        let needs = Vec::from_iter(needs.iter().map(|need| format!("`{need}`"))).join(" and ");
        let mut refusals = Vec::new();
        for pool in [usual].into_iter().chain(others.into_iter().filter(|pool| pool.name != usual.name)) {
            match self.admit(pool, task) {
                Ok(()) => return Ok((pool, format!("it is the first with {needs}"))),
                Err((_, error)) => refusals.push(error.message().to_owned()),
            }
        }
        let message = format!("{}; add a [providers.NAME] table for one that will do", refusals.join("; "));
        let key = if task.resilience.requires.is_empty() { "gpu" } else { "requires" };
        Err((key, Error::new(ErrorKind::Unsupported, message)))
    }

    /// Whether the provider may be used, and can do what the task asks.
    fn admit(&self, pool: &Pool, task: &Task) -> Result<(), Fault> {
        let unsupported = |key, message| Err((key, Error::new(ErrorKind::Unsupported, message)));
        if self.local_only && !pool.provider.is_local() {
            return unsupported(
                "provider",
                format!("`{}` takes code off this machine, which `local_only` forbids", pool.name),
            );
        }
        if let Some(need) = task.resilience.requires.iter().find(|need| !pool.provider.capabilities().has(**need)) {
            return unsupported("requires", format!("`{}` lacks `{need}`", pool.name));
        }
        let Resources { cpus, memory, gpu, network, ports, .. } = task.resources.clone();
        let mut resources = Resources::default();
        let refused =
            |key, error: Error| (key, Error::new(error.kind(), format!("on `{}`, {}", pool.name, error.message())));
        let mut admit = |key, add: &dyn Fn(&mut Resources)| {
            add(&mut resources);
            pool.provider
                .validate(&Spec::new(Source::Empty).resources(resources.clone()))
                .map_err(|error| refused(key, error))
        };
        admit("cpus", &|resources| resources.cpus = cpus)?;
        admit("memory", &|resources| resources.memory = memory)?;
        admit("gpu", &|resources| resources.gpu = gpu.clone())?;
        admit("network", &|resources| resources.network = network)?;
        admit("ports", &|resources| resources.ports = ports.clone())?;
        let Some(lifetime) = task.lifetime() else { return Ok(()) };
        pool.provider.validate(&Spec::new(Source::Empty).lifetime(lifetime)).map_err(|error| refused("timeout", error))
    }
}
