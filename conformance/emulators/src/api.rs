use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;
use serde_json::Value;

use crate::call::{Answer, Call, Reply};

/// A sandbox, as whoever runs the emulator sees it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Sandbox {
    /// The vendor's id or name for it.
    pub id: String,
    /// The vendor's word for its state.
    pub state: String,
    /// The request that created it.
    pub request: Value,
}

/// One vendor's wire protocol.
#[async_trait]
pub(crate) trait Api: Send + Sync + 'static {
    fn environment(&self) -> BTreeMap<&'static str, String>;

    async fn answer(self: Arc<Self>, call: Call) -> Answer;

    /// The vendor's way to say that requests come too fast.
    fn rate_limited(&self, call: &Call) -> Reply;

    /// Does what has become due by the service's clock.
    fn tick(&self);

    fn sandboxes(&self) -> Vec<Sandbox>;

    fn vanish(&self, id: &str);
}
