//! Which provider a task runs on, and where it goes if that one fails it.

use itertools::Itertools;
use sandfan_core::{Capability, Error, ErrorKind, Provider, Resources, Source, Spec};

use crate::settings::{NamedProvider, Settings};
use crate::spec::TaskSpec;

/// An error, with the task's setting that is at fault.
pub(crate) type Fault = (&'static str, Error);

pub(crate) fn unsupported(key: &'static str, message: String) -> Fault {
    (key, Error::new(ErrorKind::Unsupported, message))
}

/// The providers of one task.
#[derive(Debug, Default)]
pub struct Route<'a> {
    /// The first choice, then each fallback.
    pub providers: Vec<&'a NamedProvider>,
    /// Why the first is first.
    pub why: String,
    /// Why each fallback that is left out is.
    pub passed_over: Vec<String>,
}

impl Settings {
    /// Chooses the task's providers. An error comes with the name of the setting that is at fault.
    pub fn route(&self, task: &TaskSpec) -> Result<Route<'_>, Fault> {
        let (first, why) = self.first_choice(task)?;
        self.admit(first, task)?;
        let mut route = Route { providers: vec![first], why, passed_over: Vec::new() };
        for name in &task.resilience.fallback {
            let named = self.provider(name).map_err(|error| ("fallback", error))?;
            if route.providers.iter().any(|known| known.name == *name) {
                continue;
            }
            // Each is held to all before it, so that no step down the list is to less isolation.
            let has_less_isolation = !named.isolates() && route.providers.iter().any(|known| known.isolates());
            let mut pass_over =
                |why: &str| route.passed_over.push(format!("`{name}` is not used as a fallback: {why}"));
            match self.admit(named, task) {
                Err((_, error)) => pass_over(error.message()),
                Ok(()) if has_less_isolation => pass_over("it has less isolation"),
                Ok(()) => route.providers.push(named),
            }
        }
        Ok(route)
    }

    pub(crate) fn first_choice(&self, task: &TaskSpec) -> Result<(&NamedProvider, String), Fault> {
        if let Some(name) = &task.provider {
            return Ok((self.provider(name).map_err(|error| ("provider", error))?, "it is named".into()));
        }
        let default = self.providers.first().ok_or(("provider", Error::invalid("the runner has no provider")))?;
        let gpu = task.resources.gpu.is_some().then_some(&Capability::Gpu);
        let needs = task.resilience.requires.iter().chain(gpu).sorted().dedup();
        let needs = needs.map(|need| format!("`{need}`")).join(" and ");
        if needs.is_empty() {
            return Ok((default, "it is the default".into()));
        }
        let others: Vec<_> = match &self.candidates {
            Some(names) => names.iter().filter_map(|name| self.provider(name).ok()).collect(),
            None => self.providers.iter().collect(),
        };
        let mut refusals = Vec::new();
        for named in [default].into_iter().chain(others.into_iter().filter(|named| named.name != default.name)) {
            match self.admit(named, task) {
                Ok(()) => return Ok((named, format!("it is the first with {needs}"))),
                Err((_, error)) => refusals.push(error.message().to_owned()),
            }
        }
        let key = if task.resilience.requires.is_empty() { "gpu" } else { "requires" };
        Err(unsupported(key, format!("{}; add a [providers.NAME] table for one that will do", refusals.join("; "))))
    }

    /// Whether the provider may be used, and can do what the task asks.
    fn admit(&self, NamedProvider { name, provider, .. }: &NamedProvider, task: &TaskSpec) -> Result<(), Fault> {
        if self.local_only && !provider.is_local() {
            let message = format!("`{name}` takes code off this machine, which `local_only` forbids");
            return Err(unsupported("provider", message));
        }
        if let Some(need) = task.resilience.requires.iter().find(|need| !provider.capabilities().has(**need)) {
            return Err(unsupported("requires", format!("`{name}` lacks `{need}`")));
        }
        let validate = |key, spec: Spec| {
            let refusal = |error: Error| (key, Error::new(error.kind(), format!("on `{name}`, {}", error.message())));
            provider.validate(&spec).map_err(refusal)
        };
        // The resources are added one at a time, to find the one that is refused.
        let mut resources = Resources::default();
        let mut add = |key, set: &dyn Fn(&mut Resources)| {
            set(&mut resources);
            validate(key, Spec::new(Source::Empty).resources(resources.clone()))
        };
        let wanted = &task.resources;
        add("cpus", &|resources| resources.cpus = wanted.cpus)?;
        add("memory", &|resources| resources.memory = wanted.memory)?;
        add("gpu", &|resources| resources.gpu = wanted.gpu.clone())?;
        add("network", &|resources| resources.network = wanted.network)?;
        add("ports", &|resources| resources.ports = wanted.ports.clone())?;
        match task.lifetime() {
            Some(lifetime) => validate("timeout", Spec::new(Source::Empty).lifetime(lifetime)),
            None => Ok(()),
        }
    }
}
