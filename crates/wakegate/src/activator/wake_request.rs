//! The attributes of a request that may trigger a start.

use std::sync::Arc;

use wakegate_limit::Refusal;
use wakegate_limit::internal::BucketKey;

use crate::admission::rate_limit::WakeBudgets;
use crate::telemetry::WakeTrigger;

/// What is charged and logged if the request triggers a start.
pub struct WakeRequest {
    pub trigger: WakeTrigger,
    pub budgets: Arc<WakeBudgets>,
    /// The client's key in `wakes.per_client`, or `None` if the client is exempt.
    pub client: Option<BucketKey>,
    /// The function's key in `wakes.per_function`.
    pub function_key: BucketKey,
}

impl WakeRequest {
    /// Fails if this node knows a budget to be exhausted. Consumes nothing.
    pub(super) fn check_budget(&self) -> Result<(), Refusal> {
        self.budgets.check_budget(self.client, self.function_key)
    }

    /// Consumes one token from both budgets, or from neither.
    pub(super) async fn consume_budget(&self) -> Result<(), Refusal> {
        self.budgets.consume_budget(self.client, self.function_key).await
    }
}
