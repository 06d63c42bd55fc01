//! Waits for reserved tokens, and refunds them if the waiter is dropped.

use std::time::Duration;

use wakegate_limit::{Allowance, Refusal};

use crate::buckets::{Operation, Outcome, build_unavailable_refusal};
use crate::table::BucketRequest;

/// Tokens that have been subtracted but not yet handed to the caller.
struct Reservation {
    /// `None` once the caller has the tokens.
    request: Option<BucketRequest>,
    outcome: Outcome,
}

/// Reserves the tokens of `request` if they are available within `max_wait`, and waits for them.
pub async fn wait_for_tokens(
    request: BucketRequest,
    max_wait: Duration,
) -> Result<Allowance, Refusal> {
    // A command cannot be recalled once it is sent. The task receives the reply even if this future
    // is dropped, and its unclaimed output then refunds the tokens.
    let task = request.table.store.get_runtime().spawn(reserve_tokens(request.clone(), max_wait));
    let mut reservation = task.await.map_err(|_| build_unavailable_refusal())??;
    let mut outcome = reservation.outcome;
    if !outcome.wait.is_zero() {
        tokio::time::sleep(outcome.wait).await;
        outcome = request.run_operation(Operation::Read).await.unwrap_or(outcome);
    }
    reservation.request = None;
    Ok(outcome.allowance)
}

async fn reserve_tokens(
    request: BucketRequest,
    max_wait: Duration,
) -> Result<Reservation, Refusal> {
    let outcome = request.run_operation(Operation::Acquire { max_wait }).await?;
    Ok(Reservation { request: Some(request), outcome })
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Some(request) = self.request.take() else { return };
        if self.outcome.is_shared {
            let runtime = request.table.store.get_runtime().clone();
            runtime.spawn(async move { request.run_operation(Operation::Refund).await });
        } else if self.outcome.allowance != Allowance::UNLIMITED {
            request.refund_locally();
        }
    }
}
