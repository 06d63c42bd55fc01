//! The operations on a bucket.

use std::time::Duration;

use wakegate_limit::internal::Bucket;
use wakegate_limit::{Allowance, Refusal};

/// An operation of `bucket.lua`. Its cost is a separate argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Subtracts the cost if the bucket holds it within `max_wait`.
    Acquire {
        /// Zero unless the tokens are reserved.
        max_wait: Duration,
    },
    /// Subtracts the cost whatever the balance.
    Charge,
    /// Adds the cost, up to the burst.
    Refund,
    /// Refills the bucket.
    Reset,
    /// Changes nothing.
    Read,
    /// Rewrites a bucket that was stored under other rates.
    Convert,
}

/// The result of an [`Operation`] on one bucket.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The state after the operation.
    pub allowance: Allowance,
    /// The time until reserved tokens are available.
    pub wait: Duration,
    /// Whether the store applied the operation, and not only this node.
    pub is_shared: bool,
}

impl Operation {
    /// Acquires tokens without waiting.
    pub const TRY_ACQUIRE: Self = Self::Acquire { max_wait: Duration::ZERO };

    /// Applies the operation with `cost` to `bucket` at `now_nanos`.
    pub(super) fn apply_to_bucket(
        self,
        bucket: &mut Bucket<'_>,
        cost: u32,
        now_nanos: u64,
    ) -> Result<Outcome, Refusal> {
        let mut wait = Duration::ZERO;
        match self {
            Self::Acquire { max_wait } => {
                wait = bucket.reserve_tokens(cost, max_wait, now_nanos)?
            }
            Self::Charge => bucket.charge_tokens(cost, now_nanos)?,
            Self::Refund => bucket.refund_tokens(cost),
            Self::Reset => bucket.reset_tokens(),
            Self::Read | Self::Convert => {}
        }
        Ok(Outcome { allowance: bucket.get_allowance(now_nanos), wait, is_shared: false })
    }

    pub(super) fn consumes_tokens(self) -> bool {
        matches!(self, Self::Acquire { .. } | Self::Charge)
    }

    pub(super) fn returns_tokens(self) -> bool {
        matches!(self, Self::Refund | Self::Reset)
    }

    /// Returns the first argument of `bucket.lua`.
    pub(super) fn get_name(self) -> &'static str {
        match self {
            Self::Acquire { .. } => "acquire",
            Self::Charge => "charge",
            Self::Refund => "refund",
            Self::Reset => "reset",
            Self::Read => "read",
            Self::Convert => "convert",
        }
    }
}
