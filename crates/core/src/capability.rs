use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Something that only some providers can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Capability {
    /// Commands cannot see the host's files or another workspace's.
    Isolation,
    /// [`Spec::gpu`](crate::Spec::gpu) is honoured.
    Gpu,
    /// [`Spec::cpus`](crate::Spec::cpus) and [`Spec::memory`](crate::Spec::memory) are enforced.
    Limits,
    /// [`Workspace::pty`](crate::Workspace::pty) is available.
    Pty,
    /// [`Workspace::ports`](crate::Workspace::ports) is available.
    Ports,
    /// The URLs of ports work from other machines too.
    PreviewUrl,
    /// [`Spec::network`](crate::Spec::network) is enforced.
    NetworkPolicy,
    /// A workspace never expires: it lasts until it is destroyed.
    Persistent,
    /// A workspace can be saved as the starting point of new ones.
    Snapshot,
    /// A workspace can be rolled back to an earlier state.
    Checkpoint,
    /// A workspace can be put to sleep with its processes, and costs no compute until it is used again.
    Pause,
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The set of things that a provider can do. Whatever is not in it is refused, never ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Capabilities(BTreeSet<Capability>);

impl Capabilities {
    /// Whether `capability` is in the set.
    pub fn has(&self, capability: Capability) -> bool {
        self.0.contains(&capability)
    }

    /// The members, in a fixed order.
    pub fn iter(&self) -> impl Iterator<Item = Capability> + '_ {
        self.0.iter().copied()
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Capability>>(members: I) -> Self {
        Self(members.into_iter().collect())
    }
}

impl<const N: usize> From<[Capability; N]> for Capabilities {
    fn from(members: [Capability; N]) -> Self {
        Self(members.into())
    }
}
