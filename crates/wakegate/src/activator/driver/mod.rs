//! Drivers: the part of an instance's lifecycle that depends on its [`Backend`].
//!
//! [`Backend`]: crate::config::Backend

mod backend_registry;
mod command;
mod context;
mod external;
mod start_stop;
mod stop_command;

use std::future::{pending, ready};
use std::io;

use rustix::process::Pid;
use wakegate_limit::Refusal;

pub use backend_registry::BackendRegistry;
pub use command::CommandDriver;
pub use context::{DriverContext, DriverResources};
pub use external::ExternalDriver;
pub use start_stop::StartStopDriver;

use super::process::CommandError;
use super::readiness::ProbeFailure;
use super::scheduler::StopReason;
use crate::config::{ConfigDuration, UpstreamAddress};
use crate::upstream::Upstream;

/// Why a start failed. The text appears in the log and in status, never in a response.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("`command` could not be spawned: {0}")]
    Spawn(#[from] io::Error),
    #[error("process exited before readiness: {0}")]
    ExitedBeforeReady(String),
    #[error("`start` {0}")]
    StartCommand(#[from] CommandError),
    #[error(
        "not ready within wake_timeout={0}: `start` did not exit; it must leave the service running in the background"
    )]
    StartTimeout(ConfigDuration),
    #[error("not ready within wake_timeout={0}: `command` was not executed")]
    SpawnTimeout(ConfigDuration),
    #[error(
        "not ready within wake_timeout={timeout} at {address}: the last probe, {probe}, {failure}"
    )]
    ReadinessTimeout {
        timeout: ConfigDuration,
        address: UpstreamAddress,
        probe: String,
        failure: ProbeFailure,
    },
    #[error("start cancelled: {}", .0.as_str())]
    Cancelled(StopReason),
}

/// A driver's response to a stop request for a ready instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopDecision {
    /// Proceed to [`Driver::stop`].
    Stop,
    /// The instance stays awake, and the scheduler requests the stop again later.
    Defer,
    /// The gateway releases the instance and leaves it running.
    Detach,
}

/// Controls one instance of a function. Methods are called on the control runtime, in the order
/// of their declaration; an adopted instance skips from `adopt` or `prepare_start` to
/// `wait_for_exit`.
///
/// A stop request drops a pending `prepare_start`, `start`, `wait_until_ready` or `wait_for_exit`,
/// so those must record in `self` whatever needs cleaning up.
pub trait Driver: Send + 'static {
    /// Called at startup and on reload, in place of `prepare_start`. Returns the address of an
    /// instance that is already running. `None` leaves the function asleep.
    fn adopt(&mut self) -> impl Future<Output = Option<UpstreamAddress>> + Send {
        ready(None)
    }

    /// Like `adopt`, for a backend that has been detected while its function was asleep. It need not
    /// be ready.
    fn adopt_discovered(&mut self) -> impl Future<Output = Option<UpstreamAddress>> + Send {
        ready(None)
    }

    /// Called before the wake budgets are charged. Returns the address of an instance that another
    /// node runs, which is adopted at no charge, or `None` to proceed to `start`. An error refuses
    /// the request that triggered the wake.
    fn prepare_start(
        &mut self,
    ) -> impl Future<Output = Result<Option<UpstreamAddress>, Refusal>> + Send {
        ready(Ok(None))
    }

    /// Reverts `prepare_start`. Called last, if `start` will not be called.
    fn cancel_start(&mut self) -> impl Future<Output = ()> + Send {
        ready(())
    }

    /// Starts the instance, and returns the address at which it will listen. After an error here
    /// or in `wait_until_ready`, the next call is `stop`.
    fn start(&mut self) -> impl Future<Output = Result<UpstreamAddress, StartError>> + Send;

    /// Waits until `upstream` can serve requests. Stores each failed probe in `last_failure`.
    fn wait_until_ready(
        &mut self,
        upstream: &Upstream,
        last_failure: &mut ProbeFailure,
    ) -> impl Future<Output = Result<(), StartError>> + Send;

    /// The local process group of the instance, if it is known. The liveness probe inspects it.
    fn get_process_group(&self) -> Option<Pid> {
        None
    }

    /// The process of which all processes of the instance are descendants, if there is one.
    fn get_root_process(&self) -> Option<Pid> {
        None
    }

    /// Polled while the instance is awake. Returns the exit status as text if it exits by itself.
    fn wait_for_exit(&mut self) -> impl Future<Output = String> + Send {
        pending()
    }

    /// Decides whether a ready instance is stopped for `reason`. Must not defer a stop for
    /// [`StopReason::Crashed`] or [`StopReason::Shutdown`].
    fn prepare_stop(&mut self, _reason: StopReason) -> impl Future<Output = StopDecision> + Send {
        ready(StopDecision::Stop)
    }

    /// Stops the instance, within a bounded time. It counts toward `max_awake` until this returns.
    fn stop(&mut self, reason: StopReason) -> impl Future<Output = ()> + Send;

    /// Called after `stop`, when the function is asleep. `superseded` completes once the function
    /// has a newer instance.
    fn clean_up(
        &mut self,
        _superseded: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = ()> + Send {
        ready(())
    }
}
