//! The size limit of one request body.

use std::sync::Arc;

use wakegate_limit::internal::{BodyLimitCounter, LimitValue};
use wakegate_limit::{Refusal, RefusalKind};

/// The `max_body_bytes` that applies to a request.
#[derive(Clone, Debug)]
pub struct BodyLimit {
    /// 0 means unlimited.
    pub max_bytes: u64,
    /// The name of the rule that set the limit.
    pub rule: Option<Arc<str>>,
    /// Whether the limit applies to each gRPC message instead of the whole body.
    pub is_per_message: bool,
}

impl BodyLimit {
    /// Whether this limit admits a body that `other` refuses.
    pub fn is_looser_than(&self, other: &Self) -> bool {
        other.max_bytes != 0 && (self.max_bytes == 0 || other.max_bytes < self.max_bytes)
    }

    /// Refuses a body of `content_length` bytes if it exceeds the limit.
    pub fn check_length(&self, content_length: u64) -> Result<(), Refusal> {
        if !self.is_per_message && self.max_bytes > 0 && content_length > self.max_bytes {
            return Err(self.build_refusal());
        }
        Ok(())
    }

    /// A counter that enforces the limit on a streamed body, or `None` if it is unlimited.
    pub fn create_counter(&self) -> Option<BodyLimitCounter> {
        match self.max_bytes {
            0 => None,
            max_bytes if self.is_per_message => {
                Some(BodyLimitCounter::for_grpc_messages(max_bytes))
            }
            max_bytes => Some(BodyLimitCounter::for_whole_body(max_bytes)),
        }
    }

    /// The 413 for a body that exceeds the limit.
    pub fn build_refusal(&self) -> Refusal {
        let refusal = Refusal::new(RefusalKind::BodyTooLarge)
            .with_limit("max_body_bytes", LimitValue::Bytes(self.max_bytes));
        match &self.rule {
            Some(rule) => refusal.with_rule(rule.clone()),
            None => refusal,
        }
    }
}
