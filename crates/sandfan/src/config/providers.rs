//! Builds providers from their tables, `kind` first, so that every other key keeps its position.

use std::collections::BTreeMap;
use std::path::Path;

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{AnyProvider, Error, Labels, Result};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::deserializer::Value;
use super::document::as_value;
use super::sources::{NOWHERE, Sources};
use super::values::Parsed;
use crate::{Kind, ProviderContext, Registry};

#[derive(Debug)]
pub(super) struct Configured {
    /// A kind that needs settings and has no table is an error only if it is used.
    pub(super) provider: Result<AnyProvider>,
    pub(super) max_parallel: Option<usize>,
    /// Where its table is first written, over all sources, if it has one.
    pub(super) position: Option<usize>,
    /// The keys that are not from the user's own config, as TOML. A plan file may be gone by the time
    /// that someone needs to reach its workspaces.
    pub(super) project_keys: Option<String>,
}

pub(super) fn build(
    tables: Option<Spanned<DeValue<'_>>>,
    registry: &Registry,
    project: &Path,
    sources: &Sources,
) -> Result<BTreeMap<String, Configured>> {
    let mut providers = BTreeMap::new();
    let tables = match tables {
        Some(tables) => as_table(tables, sources)?.into_inner(),
        None => DeTable::new(),
    };
    for (name, table) in tables {
        let name = Spanned::new(name.span(), name.into_inner().into_owned());
        let configured = from_table(&name, as_table(table, sources)?, registry, project, sources)?;
        providers.insert(name.into_inner(), configured);
    }
    for (&name, kind) in &registry.kinds {
        if !providers.contains_key(name) {
            let no_table = Spanned::new(NOWHERE, DeTable::new());
            let provider = instantiate(kind, no_table, ProviderContext { name, project }, sources)
                .map_err(|error| Error::invalid(format!("`{name}` needs a [providers.{name}] table: {error}")));
            let configured = Configured { provider, max_parallel: None, position: None, project_keys: None };
            providers.insert(name.into(), configured);
        }
    }
    Ok(providers)
}

fn as_table<'a>(value: Spanned<DeValue<'a>>, sources: &Sources) -> Result<Spanned<DeTable<'a>>> {
    let span = value.span();
    match value.into_inner() {
        DeValue::Table(table) => Ok(Spanned::new(span, table)),
        _ => Err(sources.error(span, "expected a table for each provider, as in [providers.box]")),
    }
}

fn from_table(
    name: &Spanned<String>,
    mut table: Spanned<DeTable<'_>>,
    registry: &Registry,
    project: &Path,
    sources: &Sources,
) -> Result<Configured> {
    if !Labels::is_valid(name.get_ref()) {
        return Err(sources.error(name.span(), format!("this is not a safe name for a provider: {}", Labels::RULE)));
    }
    let position = table.get_ref().keys().map(|key| key.span().start).chain([name.span().start]).min();
    let project_keys = project_keys(name.get_ref(), &table, sources)?;
    let named_kind: Option<Spanned<String>> = take(&mut table, "kind", sources)?;
    let kind_name = named_kind.as_ref().unwrap_or(name);
    let Some(kind) = registry.kinds.get(kind_name.get_ref().as_str()) else {
        let hint = suggest(kind_name.get_ref(), registry.kinds.keys().copied());
        let advice = if named_kind.is_some() { "" } else { " (a table with no `kind` takes its name for one)" };
        let message = format!("unknown kind of provider `{}`{advice}; {hint}", one_line(kind_name.get_ref(), 70));
        return Err(sources.error(kind_name.span(), message));
    };
    let max_parallel: Option<Parsed<usize>> = take(&mut table, "max_parallel", sources)?;
    let mut user_keys = table.get_ref().keys().filter(|key| kind.user_keys.contains(&key.get_ref().as_ref()));
    if let Some(key) = user_keys.find(|key| !sources.is_users(key.span())) {
        let message = "may be set only in your own sandfan/config.toml, never by a file in a repository";
        return Err(sources.error(key.span(), format!("`{}` {message}", key.get_ref())));
    }
    let provider = Ok(instantiate(kind, table, ProviderContext { name: name.get_ref(), project }, sources)?);
    Ok(Configured { provider, max_parallel: max_parallel.map(|count| count.0), position, project_keys })
}

/// Removes and reads one of the keys that every kind has.
fn take<T: DeserializeOwned>(table: &mut Spanned<DeTable<'_>>, key: &str, sources: &Sources) -> Result<Option<T>> {
    table.get_mut().remove(key).map(|value| sources.read(value)).transpose()
}

fn project_keys(name: &str, table: &Spanned<DeTable<'_>>, sources: &Sources) -> Result<Option<String>> {
    let keys = table.get_ref().clone().into_iter().filter(|(key, _)| !sources.is_users(key.span()));
    let keys: toml::Table = sources.read(as_value(Spanned::new(table.span(), keys.collect())))?;
    Ok((!keys.is_empty()).then(|| format!("providers.{name:?} = {}\n", toml::Value::Table(keys))))
}

fn instantiate(
    kind: &Kind,
    table: Spanned<DeTable<'_>>,
    context: ProviderContext<'_>,
    sources: &Sources,
) -> Result<AnyProvider> {
    let span = table.span();
    let built = (kind.build)(Value(as_value(table)), context).map_err(|mut mistake| {
        if let Some((_, known)) = &mut mistake.unknown_key {
            known.extend(["kind", "max_parallel"]);
        }
        sources.locate(mistake, span.clone())
    })?;
    built.map_err(|error| sources.error(span, error.message()))
}
