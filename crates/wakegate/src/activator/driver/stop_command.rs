//! Runs `stop` until the backend has gone.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::DriverContext;
use crate::activator::process::run_command;
use crate::activator::readiness::{self, PROBE_TIMEOUT};
use crate::config::{Backend, UpstreamAddress};

/// Added to `stop_grace` for the `stop` command, because tools such as docker have their own grace.
const STOP_TIMEOUT_MARGIN: Duration = Duration::from_secs(5);
/// The delay before each retry of a failed `stop`.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs the `stop` of `context`, retries it if it fails, and waits for a bounded time until the
/// backend at `address` no longer responds. A shutdown of the gateway ends the waits.
pub(super) async fn stop_backend(context: &DriverContext, address: &UpstreamAddress) {
    let options = context.build_spawn_options();
    let config = &*options.config;
    let function = &*options.function_name;
    let Backend::StartStop { stop: stop_argv, .. } = config.get_backend() else { return };
    let stop_timeout = config.stop_grace.as_duration() + STOP_TIMEOUT_MARGIN;
    let shutdown = &context.resources.shutdown;
    let mut retry_delays = RETRY_DELAYS.into_iter();
    while let Err(error) = run_command(stop_argv, &options, stop_timeout).await {
        tracing::warn!(function, "the backend may still be running: `stop` {error}");
        let Some(retry_delay) = retry_delays.next() else { return };
        if config.adopt && !readiness::is_listening(&context.create_probe_upstream(address)).await {
            return;
        }
        if shutdown.run_until_cancelled(sleep(retry_delay)).await.is_none() {
            return;
        }
    }
    // A probe would start a socket-activated backend again.
    if !config.adopt {
        return;
    }
    let exit = wait_for_backend_exit(context, address, stop_timeout);
    if shutdown.run_until_cancelled(exit).await == Some(false) {
        let seconds = stop_timeout.as_secs();
        tracing::warn!(function, "the backend still responds {seconds}s after `stop`");
    }
}

/// Returns true once the backend at `address` does not respond, or false after `exit_timeout`.
async fn wait_for_backend_exit(
    context: &DriverContext,
    address: &UpstreamAddress,
    exit_timeout: Duration,
) -> bool {
    let config = context.load_config();
    let upstream = context.create_probe_upstream(address);
    let deadline = Instant::now() + exit_timeout;
    while Instant::now() < deadline {
        let result = timeout(PROBE_TIMEOUT, readiness::send_probe(&upstream, &config)).await;
        let Ok(Ok(status)) = result.map(|result| result.map(|response| response.status())) else {
            return true;
        };
        if readiness::is_proxy_error(status) {
            context.record_proxy_response();
            return true;
        }
        sleep(EXIT_POLL_INTERVAL).await;
    }
    false
}
