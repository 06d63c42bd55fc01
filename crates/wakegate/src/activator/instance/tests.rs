//! Drivers that panic, which no real backend can be made to do.

use super::*;
use crate::activator::scheduler::LifecycleState;
use crate::activator::{Activator, Function};
use crate::config::Config;

const CONFIG: &str =
    "[[function]]\nname = 'app'\nupstream = 'http://127.0.0.1:1'\nidle_timeout = '1ms'";

/// Adopts `address` and panics in `stop`. Without an `address`, it panics in `adopt`.
struct PanickingDriver {
    address: Option<UpstreamAddress>,
}

impl Driver for PanickingDriver {
    async fn adopt(&mut self) -> Option<UpstreamAddress> {
        Some(self.address.take().expect("injected panic in adopt"))
    }

    async fn start(&mut self) -> Result<UpstreamAddress, StartError> {
        unreachable!("an adopted instance is not started")
    }

    async fn wait_until_ready(
        &mut self,
        _upstream: &Upstream,
        _last_failure: &mut ProbeFailure,
    ) -> Result<(), StartError> {
        unreachable!("an adopted instance is already ready")
    }

    async fn stop(&mut self, _reason: StopReason) {
        panic!("injected panic in stop");
    }
}

/// Runs an instance until its driver panics, and returns its function.
async fn run_until_panic(is_adopted: bool) -> Arc<Function> {
    let file = tempfile::NamedTempFile::new().expect("cannot create the config file");
    std::fs::write(&file, CONFIG).expect("cannot write the config file");
    let config = Config::load(file.path(), |_| {}).expect("invalid config");
    let activator = Activator::start(Arc::default(), None, 1);
    let function = activator.prepare_functions(&config, &[]).await.remove(0);

    let id = function.id.expect("the function has an idle_timeout");
    let stop_receiver = function.shared.dispatcher.begin_adoption(id);
    let instance = Instance::new(id, function.shared.clone(), stop_receiver);
    let address = config.functions[0].get_backend().get_upstream().cloned();
    let driver = PanickingDriver { address: if is_adopted { address } else { None } };
    let (completion_sender, _) = oneshot::channel();
    let task =
        tokio::spawn(instance.run_lifecycle(driver, InstanceCause::Adoption(completion_sender)));
    assert!(task.await.is_err_and(|error| error.is_panic()));
    let shutdown = tokio::time::timeout(Duration::from_secs(20), activator.stop_all());
    shutdown.await.expect("the instance is still registered");
    function
}

#[tokio::test]
async fn panic_during_a_stop_leaves_the_function_asleep() {
    let function = run_until_panic(true).await;
    assert_eq!(function.get_status(), Some((LifecycleState::Asleep, 0, 0)));
}

#[tokio::test]
async fn panic_during_startup_counts_as_a_failed_start() {
    let function = run_until_panic(false).await;
    assert_eq!(function.get_status(), Some((LifecycleState::BackingOff, 0, 0)));
}
