//! Graceful shutdown.

use tokio::time::timeout;

use super::control::ControlChannel;
use super::state_file_writer::StateFileWriter;
use super::systemd;
use crate::downstream::Acceptor;
use crate::state::Gateway;

/// Drains the connections of `acceptor`, saves the state file, stops the functions and flushes the
/// logs. Each further `Shutdown` on `control` skips one of the two waits.
pub async fn shut_down_server(
    gateway: &Gateway,
    mut acceptor: Acceptor,
    state_file_writer: &StateFileWriter,
    control: &mut ControlChannel,
) {
    tracing::info!("shutting down");
    systemd::notify_stopping();
    let snapshot = gateway.load_snapshot();
    let shared = &snapshot.shared;
    shared.activator.close();

    let shutdown_timeout = snapshot.config.timeouts.shutdown;
    tokio::select! {
        result = timeout(shutdown_timeout.as_duration(), acceptor.drain()) => if result.is_err() {
            tracing::warn!(
                "timeouts.shutdown={shutdown_timeout} expired; aborting the remaining connections"
            );
        },
        () = control.wait_for_shutdown() => {}
    }
    acceptor.abort_connections().await;
    state_file_writer.save_now().await;
    tokio::select! {
        () = shared.activator.stop_all() => {}
        // Each shim kills its process group when the gateway exits.
        () = control.wait_for_shutdown() => {}
    }
    shared.metrics.on_stats_tick(false);
    if let Some(writer) = shared.access_log.get() {
        writer.flush();
    }
}
