//! Config reloads. They run in their own task, so that a slow one does not delay shutdown.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::systemd;
use crate::config::{self, Config};
use crate::runtime::clock::SYSTEM_CLOCK;
use crate::state::{ConfigSnapshot, Gateway, WarningTopic};

/// Reads and validates the config. It is called on a blocking thread.
pub type ConfigLoader = Arc<dyn Fn() -> anyhow::Result<Config> + Send + Sync>;

/// The result of one reload.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReloadOutcome {
    /// The new config is active. `warning` names the changed keys that need a restart.
    Applied { warning: Option<String> },
    /// The previous config remains active.
    Rejected { error: String },
}

/// The task that performs reloads, one at a time. Dropping this cancels the reload in progress.
pub struct ReloadTask {
    handle: ReloadHandle,
    _task: AbortOnDropHandle<()>,
}

/// Requests reloads from a [`ReloadTask`].
#[derive(Clone)]
pub struct ReloadHandle {
    sender: mpsc::Sender<oneshot::Sender<ReloadOutcome>>,
}

impl ReloadTask {
    /// Spawns the task. `initial_config` has the values of the settings that need a restart.
    pub fn spawn(gateway: Gateway, load_config: ConfigLoader, initial_config: Arc<Config>) -> Self {
        let (sender, mut receiver) = mpsc::channel::<oneshot::Sender<_>>(1);
        let task = tokio::spawn(async move {
            while let Some(outcome_sender) = receiver.recv().await {
                let outcome = reload_config(&gateway, &load_config, &initial_config).await;
                let _ = outcome_sender.send(outcome);
            }
        });
        Self { handle: ReloadHandle { sender }, _task: AbortOnDropHandle::new(task) }
    }

    pub fn get_handle(&self) -> &ReloadHandle {
        &self.handle
    }
}

impl ReloadHandle {
    /// Schedules a reload. Requests during a reload are coalesced into one more.
    pub fn request_reload(&self) {
        let (outcome_sender, _) = oneshot::channel();
        let _ = self.sender.try_send(outcome_sender);
    }

    /// Returns the outcome of a reload that begins after this call, or `None` at shutdown.
    pub async fn reload_and_wait(&self) -> Option<ReloadOutcome> {
        let (outcome_sender, outcome_receiver) = oneshot::channel();
        self.sender.send(outcome_sender).await.ok()?;
        outcome_receiver.await.ok()
    }
}

/// Logs the limits and the warnings of `snapshot`.
pub fn log_config_summary(snapshot: &ConfigSnapshot) {
    for line in config::describe_limits(&snapshot.config) {
        tracing::info!("{line}");
    }
    for warning in &snapshot.warnings {
        tracing::warn!("{warning}");
    }
}

/// Performs one reload, and reports its outcome to status, the log and systemd.
async fn reload_config(
    gateway: &Gateway,
    load_config: &ConfigLoader,
    initial_config: &Config,
) -> ReloadOutcome {
    systemd::notify_reloading();
    let previous = gateway.load_snapshot();
    let shared = &previous.shared;
    let outcome = match apply_config(gateway, load_config.clone(), initial_config).await {
        Ok(restart_only_keys) => {
            let warning = (!restart_only_keys.is_empty())
                .then(|| format!("a change to {} needs a restart", restart_only_keys.join(", ")));
            shared.set_warning(WarningTopic::Reload, warning.clone());
            if let Some(warning) = &warning {
                tracing::warn!("{warning}");
            }
            tracing::info!("reloaded");
            ReloadOutcome::Applied { warning }
        }
        Err(error) => {
            // Log rotation also sends SIGHUP, and must work while the config is invalid.
            let _ = shared.open_access_log(&previous.config);
            let warning = format!("reload failed; the previous config remains active: {error:#}");
            shared.set_warning(WarningTopic::Reload, Some(warning.clone()));
            for line in warning.lines() {
                tracing::error!("{line}");
            }
            ReloadOutcome::Rejected { error: format!("{error:#}") }
        }
    };
    systemd::notify_ready();
    outcome
}

/// Loads the config and publishes its snapshot. Returns the changed keys that need a restart.
async fn apply_config(
    gateway: &Gateway,
    load_config: ConfigLoader,
    initial_config: &Config,
) -> anyhow::Result<Vec<&'static str>> {
    let previous = gateway.load_snapshot();
    let mut config = spawn_blocking(move || load_config()).await??;
    validate_reachability(&config, initial_config)?;
    let restart_only_keys =
        retain_restart_only_settings(&mut config, &previous.config, initial_config);
    let snapshot =
        ConfigSnapshot::new(config, previous.shared.clone(), Some(previous.clone())).await?;
    let snapshot = Arc::new(snapshot);
    gateway.publish_snapshot(snapshot.clone());
    log_config_summary(&snapshot);
    // Requests consumed tokens from the previous tables while those were being copied.
    spawn_blocking(move || {
        snapshot.admission.tables.migrate_from(&previous.admission.tables, &SYSTEM_CLOCK);
        snapshot.shared.rate_limiter.share_tables(&snapshot.admission.tables);
    })
    .await?;
    Ok(restart_only_keys)
}

/// Fails if no request could reach a function of `config`, as when an editor or a deploy has
/// truncated the file. The open listeners are those of `initial_config`.
fn validate_reachability(config: &Config, initial_config: &Config) -> anyhow::Result<()> {
    anyhow::ensure!(!config.functions.is_empty(), "the new config has no [[function]]");
    let is_public =
        |function: &config::Function| !function.routes.is_empty() || function.is_invocable();
    anyhow::ensure!(
        initial_config.internal_listen.is_some() || config.functions.iter().any(is_public),
        "no function in the new config is reachable: each has no routes and invoke = false"
    );
    Ok(())
}

/// Returns the keys that need a restart and differ between `desired` and `initial`. Copies the TLS
/// and admin settings from `previous` if `desired` has none for a listener that stays open.
fn retain_restart_only_settings(
    desired: &mut Config,
    previous: &Config,
    initial: &Config,
) -> Vec<&'static str> {
    let get_tls_listen = |config: &Config| config.tls.as_ref().map(|tls| tls.listen.clone());
    let get_admin_listen = |config: &Config| config.admin.as_ref().map(|admin| admin.listen);
    let is_admin_listen_changed = get_admin_listen(desired) != get_admin_listen(initial);
    let changes = [
        ("listen", desired.listen != initial.listen),
        ("internal_listen", desired.internal_listen != initial.internal_listen),
        ("workers", desired.workers != initial.workers),
        ("tls.listen", get_tls_listen(desired) != get_tls_listen(initial)),
        ("admin.listen", is_admin_listen_changed),
        ("[store]", desired.store != initial.store),
    ];
    if desired.tls.is_none() {
        desired.tls.clone_from(&previous.tls);
    }
    if is_admin_listen_changed {
        desired.admin.clone_from(&previous.admin);
    }
    changes.into_iter().filter(|(_, is_changed)| *is_changed).map(|(key, _)| key).collect()
}
