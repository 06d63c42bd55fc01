//! Starts functions on demand, holds their requests until they are ready, and stops idle ones.
//!
//! [`scheduler`] decides, without I/O. `dispatcher` runs it on the system clock, and each start
//! becomes an `instance` task that controls the backend through a `driver`. Requests use
//! [`Function`] and [`ActivityGuard`]; the server uses [`Activator`].

mod busy;
mod discovery;
mod dispatcher;
mod driver;
mod function;
mod grpc_health;
mod guard;
mod instance;
mod lease_cache;
mod liveness;
mod process;
mod readiness;
mod reconcile;
pub mod scheduler;
mod shared_function;
pub mod wake_policy;
mod wake_request;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::store::Store;
use crate::telemetry::Metrics;
use dispatcher::Dispatcher;
use driver::{BackendRegistry, DriverResources};
pub use function::Function;
pub use guard::ActivityGuard;
pub use process::{run_init, shim};
use scheduler::{FunctionId, Scheduler};
use shared_function::SharedFunction;
pub use wake_request::WakeRequest;

/// Owns the lifecycle of all functions, across reloads.
pub struct Activator {
    dispatcher: Arc<Dispatcher>,
    resources: Arc<DriverResources>,
    control_runtime: Handle,
    worker_count: usize,
    metrics: Arc<Metrics>,
    /// Every function in the scheduler, including retired ones.
    functions_by_id: Mutex<HashMap<FunctionId, Weak<SharedFunction>>>,
}

impl Activator {
    /// Creates an activator without functions. Its timer and instance tasks run on the current
    /// runtime. Each upstream gets `worker_count` pools.
    pub fn start(metrics: Arc<Metrics>, store: Option<Arc<Store>>, worker_count: usize) -> Self {
        let dispatcher = Arc::new(Dispatcher::default());
        tokio::spawn(dispatcher.clone().run_timer());
        let resources = DriverResources {
            store,
            backends: BackendRegistry::default(),
            shutdown: CancellationToken::new(),
        };
        Self {
            dispatcher,
            resources: Arc::new(resources),
            control_runtime: Handle::current(),
            worker_count,
            metrics,
            functions_by_id: Mutex::default(),
        }
    }

    /// Refuses all waiting requests and disables starts. Awake functions continue to serve.
    pub fn close(&self) {
        self.dispatcher.dispatch_event(Scheduler::close);
    }

    /// Stops every `command` and waits for its exit. `start`/`stop` backends are left running.
    pub async fn stop_all(&self) {
        self.resources.shutdown.cancel();
        self.dispatcher.stop_all().await;
    }
}
