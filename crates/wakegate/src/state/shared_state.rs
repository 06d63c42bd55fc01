//! The state that survives reloads.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use parking_lot::Mutex;

use crate::activator::Activator;
use crate::admission::rate_limit::RateLimitService;
use crate::admission::{ConcurrencyLimits, RequestBufferPool, Tarpit};
use crate::config::Config;
use crate::telemetry::{Metrics, NonBlockingWriter, access_log};
use crate::wake_pass::PassSigner;

/// The operation that a warning in status is about. Each has at most one warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WarningTopic {
    StateFileLoad,
    Reload,
    StateFileSave,
}

/// Created once at startup, and referenced by every snapshot.
pub struct SharedState {
    pub metrics: Arc<Metrics>,
    pub rate_limiter: Arc<RateLimitService>,
    /// The problem with the latest operation of each topic, if it had one.
    pub active_warnings: Mutex<BTreeMap<WarningTopic, String>>,
    pub activator: Activator,
    pub concurrency: Arc<ConcurrencyLimits>,
    /// Signs wake passes unless `wakes.secret_file` is set.
    pub generated_pass_signer: Arc<PassSigner>,
    pub tarpit: Tarpit,
    pub request_buffers: RequestBufferPool,
    /// Set by the first config that has an `access_log`.
    pub access_log: OnceLock<Arc<NonBlockingWriter>>,
}

impl SharedState {
    /// Opens or reopens the `access_log` of `config` and returns its writer, or `None` if the key
    /// is not set. After an error, the writer keeps its previous file.
    pub fn open_access_log(
        &self,
        config: &Config,
    ) -> anyhow::Result<Option<Arc<NonBlockingWriter>>> {
        let Some(path) = &config.access_log else { return Ok(None) };
        let file = access_log::open_log_file(path)
            .with_context(|| format!("cannot open the access log {}", path.display()))?;
        if let Some(writer) = self.access_log.get() {
            writer.redirect(file);
        } else {
            let _ = self.access_log.set(NonBlockingWriter::start(file)?);
        }
        Ok(self.access_log.get().cloned())
    }

    /// Replaces the warning about `topic` with `warning`. `None` clears it.
    pub fn set_warning(&self, topic: WarningTopic, warning: Option<String>) {
        let mut active_warnings = self.active_warnings.lock();
        match warning {
            Some(warning) => active_warnings.insert(topic, warning),
            None => active_warnings.remove(&topic),
        };
    }
}
