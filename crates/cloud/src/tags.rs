use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandfan_core::{Labels, Spec, WorkspaceId, WorkspaceInfo, WorkspaceStatus};
use sandfan_process::Layout;
use serde::{Deserialize, Serialize};

const ID: &str = "sandfan.workspace";
const AGENT: &str = "sandfan.agent";
const NAME: &str = "sandfan.name";
const FOLDER: &str = "sandfan.folder";

/// The vendor's labels on a machine, which say whose it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Option<BTreeMap<String, String>>")]
pub struct Tags(BTreeMap<String, String>);

impl Tags {
    /// The pair that finds the machine of `id`, or with `None` all of ours. Its value is their format's version.
    pub fn filter(id: Option<&WorkspaceId>) -> (&'static str, &str) {
        id.map_or(("sandfan", "1"), |id| (ID, id.as_str()))
    }

    /// The labels for a new machine.
    pub fn new(spec: &Spec) -> Self {
        let Labels { agent, name, .. } = spec.get_labels();
        let optional = [(AGENT, agent), (NAME, name)].map(|(key, value)| Some((key, value.as_deref()?)));
        let pairs =
            [Self::filter(None), Self::filter(Some(spec.get_id()))].into_iter().chain(optional.into_iter().flatten());
        pairs.fold(Self::default(), |tags, (key, value)| tags.with(key, value))
    }

    /// Adds a label.
    #[must_use]
    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }

    /// Records the folder that holds the workspace, so that it is found whatever the config says later.
    #[must_use]
    pub fn in_folder(self, folder: &Path) -> Self {
        self.with(FOLDER, &folder.to_string_lossy())
    }

    /// A label's value.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// Every label.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The workspace that the machine is for, if it is ours.
    pub fn id(&self) -> Option<WorkspaceId> {
        self.get(ID)?.parse().ok()
    }

    /// Where the workspace is: in the recorded folder, or else in `usual`.
    pub fn layout(&self, usual: impl AsRef<Path>) -> Layout {
        let folder = self.get(FOLDER).map(PathBuf::from).filter(|folder| folder.is_absolute());
        let folder = folder.as_deref().unwrap_or(usual.as_ref());
        Layout::new(folder.join("work"), folder.join("state"))
    }

    /// The machine as a listing shows it, if it is ours.
    pub fn info(&self, usual: impl AsRef<Path>, status: WorkspaceStatus) -> Option<WorkspaceInfo> {
        let label = |key| self.get(key).filter(|text| Labels::is_valid(text)).map(Into::into);
        Some(WorkspaceInfo::new(
            self.id()?,
            Labels::new(label(AGENT), label(NAME)),
            self.layout(usual).work().into(),
            status,
        ))
    }
}

impl From<Option<BTreeMap<String, String>>> for Tags {
    fn from(labels: Option<BTreeMap<String, String>>) -> Self {
        Self(labels.unwrap_or_default())
    }
}
