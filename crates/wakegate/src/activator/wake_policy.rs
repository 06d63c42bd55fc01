//! Whether a request wakes its function, and whether it keeps the function awake. No I/O: the live
//! gateway and `replay` both call these functions.

use wakegate_limit::RefusalKind;

use crate::admission::{Admitted, WakePermission};
use crate::config::{Function, Protocol};
use crate::routing::RuleIndex;

/// What to do with an admitted request whose function is not awake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeDecision {
    /// Answer with the `asleep` response or refusal of the `wake = false` rule `rule`.
    StayAsleep { rule: RuleIndex },
    /// Answer with the waiting page if the request is a navigation, and with `asleep` otherwise.
    RequirePass,
    /// Answer the CORS preflight without the function.
    AnswerPreflight,
    /// Wait for the function. If that triggers a start, the wake budgets apply.
    Wake {
        /// Whether a body of undeclared length is checked against its limit before the wake.
        buffers_body: bool,
        /// The dry-run rule that would have prevented the wake.
        dry_run_rule: Option<RuleIndex>,
    },
}

/// Whether `admitted` is barred from waking its function and from counting as activity.
pub fn is_no_wake_request(admitted: &Admitted) -> bool {
    admitted.no_wake_rule.is_some()
        || admitted.is_auth_preflight
        || admitted.wake_permission == WakePermission::None
}

/// Decides what the request `admitted` does while `function` is not awake.
pub fn decide_wake(admitted: &Admitted, function: &Function) -> WakeDecision {
    if admitted.is_auth_preflight {
        return WakeDecision::AnswerPreflight;
    }
    if let Some(rule) = admitted.no_wake_rule {
        return WakeDecision::StayAsleep { rule };
    }
    if admitted.wake_permission != WakePermission::Wake {
        return WakeDecision::RequirePass;
    }
    WakeDecision::Wake {
        // An HTTP/2 function serves streams, which may not end before they are answered.
        buffers_body: function.protocol == Protocol::Http1 && admitted.body_limit.max_bytes > 0,
        dry_run_rule: admitted.dry_run_no_wake_rule,
    }
}

/// Whether a request that reached an awake function and ended with `refusal` restarts the idle
/// timeout.
///
/// A 504 does, because the function may still be working on the request. Instead it triggers a
/// liveness probe.
pub fn counts_as_activity(refusal: Option<RefusalKind>) -> bool {
    matches!(refusal, None | Some(RefusalKind::GatewayTimeout))
}
