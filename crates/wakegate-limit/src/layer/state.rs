//! The per-request state shared by the service, the response future and the bodies.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::body_limit::BodyLimitCounter;
use crate::concurrency::{KeyedPermit, Permit};
use crate::rate::allowance::Allowance;
use crate::refusal::{Refusal, RefusalCallback, ResponseFormat};

/// The slot of an upgrade request. It is in the request's extensions if a concurrency limit is set.
///
/// Retain a clone for the lifetime of the tunnel. Dropping the last clone releases the slot.
#[derive(Clone, Debug)]
pub struct Slot {
    _permits: Arc<(Option<Permit>, Option<KeyedPermit>)>,
}

impl Slot {
    pub(super) fn new(global_permit: Option<Permit>, client_permit: Option<KeyedPermit>) -> Self {
        Self { _permits: Arc::new((global_permit, client_permit)) }
    }
}

/// The slot that a response holds. Only an upgrade request and a per-client slot allocate.
#[derive(Debug)]
pub(super) enum ResponsePermit {
    None,
    Owned { _permit: Permit },
    Shared { _slot: Slot },
}

/// The state of a request that passed every check.
pub(super) struct Admitted {
    pub permit: ResponsePermit,
    /// Set if the size hint of the body does not rule out exceeding `max_body_bytes`.
    pub body_limit: Option<Arc<BodyLimitState>>,
    /// Set if the response must carry `RateLimit` headers.
    pub allowance: Option<Box<Allowance>>,
}

/// Signals from the request body to the response future and body that `max_body_bytes` was exceeded.
#[derive(Debug)]
pub(super) struct BodyLimitState {
    max_body_bytes: u64,
    /// The limit applies to each gRPC message.
    is_per_message: bool,
    pub format: ResponseFormat,
    is_exceeded: AtomicBool,
    on_refusal: RefusalCallback,
}

impl BodyLimitState {
    pub fn new(
        max_body_bytes: u64,
        is_per_message: bool,
        format: ResponseFormat,
        on_refusal: RefusalCallback,
    ) -> Self {
        Self {
            max_body_bytes,
            is_per_message,
            format,
            is_exceeded: AtomicBool::new(false),
            on_refusal,
        }
    }

    pub fn build_counter(&self) -> BodyLimitCounter {
        if self.is_per_message {
            BodyLimitCounter::for_grpc_messages(self.max_body_bytes)
        } else {
            BodyLimitCounter::for_whole_body(self.max_body_bytes)
        }
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Acquire)
    }

    /// Records that the limit was exceeded, and invokes the refusal callback.
    pub fn mark_exceeded(&self) {
        self.is_exceeded.store(true, Release);
        self.on_refusal.invoke(&self.build_refusal());
    }

    pub fn build_refusal(&self) -> Refusal {
        Refusal::from_oversized_body(self.max_body_bytes)
    }
}
