//! The warnings that Modal puts in its replies for the user.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use sandfan_core::text::one_line;
use tonic::metadata::MetadataMap;

/// Beyond this many, warnings are no longer remembered.
const MAX_REMEMBERED: usize = 1000;

/// A warning may come with every one of a run's thousands of calls.
static SHOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Logs those in a reply's headers or trailers, each once.
pub(crate) fn show(metadata: &MetadataMap) {
    for warning in metadata.get_all("x-modal-warning") {
        let text = one_line(Vec::from_iter(percent_encoding::percent_decode(warning.as_encoded_bytes())), 500);
        let mut shown = SHOWN.lock();
        if !shown.contains(&text) {
            tracing::warn!("Modal says: {text}");
            if shown.len() < MAX_REMEMBERED {
                shown.insert(text);
            }
        }
    }
}
