//! What is stored of a run, in `sandfan/runs/RUN/` in the repository's git directory.

pub(crate) mod attempt;
pub(crate) mod event;
pub(crate) mod inbox;
pub(crate) mod journal;
pub(crate) mod recorder;
pub(crate) mod runs;
pub(crate) mod state;
pub(crate) mod wait;
