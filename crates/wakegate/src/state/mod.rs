//! The state that the pipeline, the admin listener and the server share.

pub mod pass_key;
mod shared_state;
mod snapshot;

use std::sync::Arc;

use arc_swap::ArcSwap;

pub use shared_state::{SharedState, WarningTopic};
pub use snapshot::ConfigSnapshot;

/// A handle to the current [`ConfigSnapshot`]. Clones share it.
#[derive(Clone)]
pub struct Gateway {
    current: Arc<ArcSwap<ConfigSnapshot>>,
}

impl Gateway {
    /// Creates a handle with `snapshot` as the current one.
    pub fn new(snapshot: Arc<ConfigSnapshot>) -> Self {
        snapshot.shared.activator.commit_functions(&snapshot.config, &snapshot.functions, &[]);
        Self { current: Arc::new(ArcSwap::new(snapshot)) }
    }

    /// The current snapshot. A request keeps the one that it started with.
    pub fn load_snapshot(&self) -> Arc<ConfigSnapshot> {
        self.current.load_full()
    }

    /// Makes `snapshot` the current one for all later requests, and only then retires the
    /// functions that it does not contain.
    pub fn publish_snapshot(&self, snapshot: Arc<ConfigSnapshot>) {
        let previous = self.current.swap(snapshot.clone());
        let activator = &snapshot.shared.activator;
        activator.commit_functions(&snapshot.config, &snapshot.functions, &previous.functions);
    }
}
