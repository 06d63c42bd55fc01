//! Notices a `start`/`stop` backend that runs while its function is asleep: one that something
//! else has started, whose node has been killed, or that has survived its `stop`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::instance::{Instance, InstanceCause};
use super::scheduler::FunctionId;
use super::shared_function::SharedFunction;

/// The poll interval is half of `idle_timeout`, clamped to this range.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);

/// Polls the backend of `function`, whose scheduler id is `id`, until the function is dropped.
pub(super) async fn run_discovery(function: Weak<SharedFunction>, id: FunctionId) {
    while let Some(config) = function.upgrade().map(|function| function.context.load_config()) {
        let idle_timeout = config.get_idle_timeout().unwrap_or(Duration::MAX);
        sleep((idle_timeout / 2).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        if let Some(function) = function.upgrade() {
            adopt_if_running(function, id).await;
        }
    }
}

async fn adopt_if_running(function: Arc<SharedFunction>, id: FunctionId) {
    let context = &function.context;
    let config = context.load_config();
    let Some(address) = config.get_backend().get_upstream() else { return };
    if !config.adopt
        || !function.dispatcher.dispatch_event(|scheduler, now| scheduler.can_adopt(id, now))
        || context.is_backend_claimed().await
        || !context.detect_backend(address).await
    {
        return;
    }
    if let Some(stop_receiver) = function.dispatcher.try_begin_adoption(id) {
        Instance::new(id, function, stop_receiver).spawn_task(InstanceCause::Discovery);
    }
}
