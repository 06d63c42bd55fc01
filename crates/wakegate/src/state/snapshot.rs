//! The immutable state derived from one version of the config.

use std::sync::Arc;

use ahash::AHashMap;
use http::HeaderName;

use super::pass_key::load_pass_signer;
use super::shared_state::SharedState;
use crate::activator::Function;
use crate::admission::AdmissionController;
use crate::config::{self, Config, RuleKey, WakeOn};
use crate::downstream::ConnectionConfig;
use crate::routing::{RouteMatch, Router};
use crate::telemetry::{NonBlockingWriter, RefusalCounts};
use crate::wake_pass::PassSigner;

/// Everything that a request needs. A reload builds a new snapshot and publishes it atomically.
pub struct ConfigSnapshot {
    pub config: Arc<Config>,
    pub router: Router,
    pub admission: AdmissionController,
    /// In the order of `config.functions`.
    pub functions: Vec<Arc<Function>>,
    pub shared: Arc<SharedState>,
    pub access_log: Option<Arc<NonBlockingWriter>>,
    /// The warnings about `config`.
    pub warnings: Vec<String>,
    pub connection_config: Arc<ConnectionConfig>,
    pub pass_signer: Arc<PassSigner>,
    /// The headers that rules match or verify. A trailer must not be able to supply them.
    pub checked_headers: Vec<HeaderName>,
    /// The headers that rules use as their key.
    pub key_headers: Vec<HeaderName>,
    /// Counts the refusals that no rule caused.
    default_refusal_counts: Arc<RefusalCounts>,
    refusal_counts_by_rule: AHashMap<Arc<str>, Arc<RefusalCounts>>,
}

impl ConfigSnapshot {
    /// Builds the snapshot for `config`, carrying over the buckets and functions of `previous`.
    /// `previous` keeps serving, and every fallible step precedes the first change to a function.
    pub async fn new(
        config: Config,
        shared: Arc<SharedState>,
        previous: Option<Arc<Self>>,
    ) -> anyhow::Result<Self> {
        let config = Arc::new(config);
        let connection_config = Arc::new(ConnectionConfig::new(&config)?);
        let store = shared.rate_limiter.store.as_deref();
        let pass_signer = load_pass_signer(&config, &shared.generated_pass_signer, store).await?;
        let access_log = shared.open_access_log(&config)?;
        let admission =
            build_admission_controller(config.clone(), shared.clone(), previous.clone()).await?;
        let previous_functions = previous.as_ref().map_or(&[][..], |previous| &previous.functions);
        let functions = shared.activator.prepare_functions(&config, previous_functions).await;

        let mut key_headers = Vec::new();
        let mut refusal_counts_by_rule = AHashMap::new();
        let mut checked_headers = Vec::new();
        for rule in &config.rules {
            let matched_headers = rule.matches.headers.iter().flat_map(|headers| headers.keys());
            checked_headers.extend(matched_headers.map(|header| header.as_header_name().clone()));
            checked_headers.extend(rule.auth.as_ref().map(|auth| auth.get_header_name().clone()));
            if let RuleKey::Header(header_name) = rule.get_key() {
                key_headers.push(header_name.clone());
            }
            let name = rule.name.as_arc();
            refusal_counts_by_rule.insert(name.clone(), shared.metrics.get_refusal_counts(name));
        }
        Ok(Self {
            router: Router::new(&config.functions),
            warnings: config::collect_warnings(&config),
            default_refusal_counts: shared.metrics.get_refusal_counts(""),
            config,
            admission,
            functions,
            shared,
            access_log,
            connection_config,
            pass_signer,
            checked_headers,
            key_headers,
            refusal_counts_by_rule,
        })
    }

    /// The wake policy of the function that `route` leads to.
    pub fn get_wake_on(&self, route: Option<RouteMatch>) -> WakeOn {
        route.map_or(WakeOn::Request, |route| self.config.functions[route.function].get_wake_on())
    }

    /// The counters for refusals by the rule named `rule`, or by no rule if it is `None`.
    pub fn get_refusal_counts(&self, rule: Option<&str>) -> &RefusalCounts {
        let counts = rule.and_then(|rule| self.refusal_counts_by_rule.get(rule));
        counts.unwrap_or(&self.default_refusal_counts)
    }
}

/// Uses a blocking thread, because copying the buckets of `previous` would stall the drivers.
async fn build_admission_controller(
    config: Arc<Config>,
    shared: Arc<SharedState>,
    previous: Option<Arc<ConfigSnapshot>>,
) -> Result<AdmissionController, tokio::task::JoinError> {
    tokio::task::spawn_blocking(move || {
        AdmissionController::new(
            config,
            shared.rate_limiter.clone(),
            shared.concurrency.clone(),
            previous.as_ref().map(|previous| &previous.admission),
        )
    })
    .await
}
