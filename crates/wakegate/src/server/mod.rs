//! The gateway process: startup, reload and shutdown.

mod control;
mod control_socket;
mod reload;
mod shutdown;
mod state_file_writer;
mod systemd;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::MissedTickBehavior;
use tokio_util::task::AbortOnDropHandle;

use crate::activator::Activator;
use crate::admission::ConcurrencyLimits;
use crate::admission::rate_limit::RateLimitService;
use crate::config::{Config, ListenerKind};
use crate::downstream::{Acceptor, Handler, bind_all, get_slot_limit, get_tunnel_limit};
use crate::runtime::clock::SYSTEM_CLOCK;
use crate::runtime::workers::Workers;
use crate::state::pass_key::synchronize_pass_key;
use crate::state::{ConfigSnapshot, Gateway, SharedState};
use crate::store::Store;
use crate::telemetry::Metrics;
use crate::wake_pass::{PassSigner, SigningKey};
use control::{ControlChannel, ControlCommand};
use control_socket::ControlSocket;
pub use control_socket::send_reload_request;
pub use reload::{ConfigLoader, ReloadOutcome};
use reload::{ReloadTask, log_config_summary};
use state_file_writer::StateFileWriter;

const STATS_INTERVAL: Duration = Duration::from_secs(1);
const PASS_KEY_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Serves `config` until SIGTERM or SIGINT. Each reload calls `load_config`, and
/// `build_admin_handler` creates the handler for the admin listener. `wakegate reload` connects
/// to `control_socket_path`.
pub async fn run_server<A: Handler + Clone>(
    config: Config,
    load_config: ConfigLoader,
    control_socket_path: Option<&Path>,
    build_admin_handler: impl Fn(Gateway) -> A,
) -> anyhow::Result<()> {
    let mut control = ControlChannel::from_signals()?;
    let listeners = bind_all(&config)?;
    let control_socket = control_socket_path.map(ControlSocket::bind).transpose()?;
    let workers = Workers::start(config.workers)?;
    let shared = build_shared_state(&config, &workers).await?;
    let snapshot = Arc::new(ConfigSnapshot::new(config, shared.clone(), None).await?);
    let initial_config = snapshot.config.clone();
    let gateway = Gateway::new(snapshot);
    let state_file_writer = StateFileWriter::start(gateway.clone()).await?;
    shared.rate_limiter.share_tables(&gateway.load_snapshot().admission.tables);
    log_config_summary(&gateway.load_snapshot());

    let mut acceptor = Acceptor::new(&workers);
    for listener in listeners {
        let (kind, address) = (listener.kind, listener.address);
        match kind {
            ListenerKind::Admin => {
                acceptor.serve(listener, build_admin_handler(gateway.clone()))?
            }
            _ => acceptor.serve(listener, gateway.clone())?,
        }
        match kind {
            ListenerKind::Plain => tracing::info!("listening on http://{address}"),
            ListenerKind::Tls => tracing::info!("listening on https://{address}"),
            ListenerKind::Internal => tracing::info!("internal calls on http://{address}"),
            ListenerKind::Admin => tracing::info!("status page on http://{address}"),
        }
    }
    tokio::spawn(run_stats_ticker(shared.metrics.clone(), initial_config.admin.is_some()));
    if let Some(store) = &shared.rate_limiter.store {
        tokio::spawn(run_pass_key_synchronizer(gateway.clone(), store.clone()));
    }
    systemd::notify_ready();

    let reload_task = ReloadTask::spawn(gateway.clone(), load_config, initial_config);
    let control_socket_task = control_socket.map(|socket| {
        AbortOnDropHandle::new(tokio::spawn(
            socket.serve_requests(reload_task.get_handle().clone()),
        ))
    });
    while control.receive_command().await == ControlCommand::Reload {
        reload_task.get_handle().request_reload();
    }
    drop((control_socket_task, reload_task));
    shutdown::shut_down_server(&gateway, acceptor, &state_file_writer, &mut control).await;
    Ok(())
}

/// Connects to the store of `config`, if it has one, and starts the activator.
async fn build_shared_state(
    config: &Config,
    workers: &Workers,
) -> anyhow::Result<Arc<SharedState>> {
    let store = match &config.store {
        Some(store) => Some(Arc::new(Store::connect(store, workers.get_handles()).await?)),
        None => None,
    };
    let metrics = Arc::new(Metrics::default());
    let worker_count = workers.get_handles().len();
    Ok(Arc::new(SharedState {
        activator: Activator::start(metrics.clone(), store.clone(), worker_count),
        rate_limiter: Arc::new(RateLimitService::new(SYSTEM_CLOCK.clone(), store)),
        metrics,
        active_warnings: Default::default(),
        concurrency: Arc::new(ConcurrencyLimits::new(
            get_tunnel_limit(u32::MAX),
            get_slot_limit(u32::MAX),
        )),
        generated_pass_signer: Arc::new(PassSigner::new(SigningKey::generate())),
        tarpit: Default::default(),
        request_buffers: Default::default(),
        access_log: Default::default(),
    }))
}

/// Ticks `metrics` every [`STATS_INTERVAL`]. `records_history` enables the samples for status.
async fn run_stats_ticker(metrics: Arc<Metrics>, records_history: bool) {
    let mut interval = tokio::time::interval(STATS_INTERVAL);
    interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        interval.tick().await;
        metrics.on_stats_tick(records_history);
    }
}

/// Keeps the generated signing key equal to that in `store`, which may have been unreachable at
/// startup or have lost its data since.
async fn run_pass_key_synchronizer(gateway: Gateway, store: Arc<Store>) {
    loop {
        tokio::time::sleep(PASS_KEY_SYNC_INTERVAL).await;
        let snapshot = gateway.load_snapshot();
        if snapshot.config.wakes.secret_file.is_none() && snapshot.config.uses_wake_passes() {
            synchronize_pass_key(&snapshot.shared.generated_pass_signer, &store).await;
        }
    }
}
