//! The driver for an upstream with an `idle_timeout`, which another system starts and stops.

use std::sync::Arc;

use super::{Driver, DriverContext, StartError};
use crate::activator::readiness::{self, ProbeFailure};
use crate::activator::scheduler::StopReason;
use crate::config::UpstreamAddress;
use crate::upstream::Upstream;

/// Starts and stops nothing. The gateway only tracks the state, to apply rules and wake budgets.
pub struct ExternalDriver {
    context: Arc<DriverContext>,
    address: UpstreamAddress,
}

impl ExternalDriver {
    pub fn new(context: Arc<DriverContext>, address: UpstreamAddress) -> Self {
        Self { context, address }
    }
}

impl Driver for ExternalDriver {
    async fn start(&mut self) -> Result<UpstreamAddress, StartError> {
        Ok(self.address.clone())
    }

    async fn wait_until_ready(
        &mut self,
        upstream: &Upstream,
        last_failure: &mut ProbeFailure,
    ) -> Result<(), StartError> {
        let config = self.context.load_config();
        if config.ready_path.is_some() {
            readiness::wait_until_ready(upstream, &config, last_failure).await;
        }
        Ok(())
    }

    async fn stop(&mut self, _reason: StopReason) {}
}
