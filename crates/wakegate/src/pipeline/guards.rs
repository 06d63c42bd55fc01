//! What a request holds from its response head until it ends.

use wakegate_limit::RefusalKind;

use super::context::RequestContext;
use super::progress::SlotGuard;
use crate::activator::ActivityGuard;
use crate::activator::wake_policy::counts_as_activity;

/// Dropping this releases the slots, lets the function become idle, and logs the request.
pub struct RequestGuards {
    pub slot: SlotGuard,
    pub activity: ActivityGuard,
    pub context: Box<RequestContext>,
}

impl Drop for RequestGuards {
    fn drop(&mut self) {
        let Some(refusal) = self.slot.get_progress().get_failure() else { return };
        // After the response head, this is a client that cancels its upload or its stream.
        if refusal.kind() == RefusalKind::BadRequest {
            return;
        }
        if !counts_as_activity(Some(refusal.kind())) {
            self.activity.exclude_from_activity();
        }
        self.context.record_late_refusal(refusal);
    }
}
