//! Refusal counters, by rule and refusal kind.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use wakegate_limit::RefusalKind;

/// The counters of one rule, or of the refusals that no rule caused. Indexed by [`RefusalKind`].
#[derive(Default)]
pub struct RefusalCounts {
    enforced: [AtomicU64; RefusalKind::ALL.len()],
    dry_run: [AtomicU64; RefusalKind::ALL.len()],
}

/// The value of one counter, as status and replay report it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusalCount {
    pub reason: String,
    pub rule: Option<String>,
    pub dry_run: bool,
    pub count: u64,
}

impl RefusalCounts {
    pub(super) fn increment_count(&self, kind: RefusalKind, dry_run: bool) {
        let counters = if dry_run { &self.dry_run } else { &self.enforced };
        counters[kind as usize].fetch_add(1, Relaxed);
    }

    /// Returns the non-zero counters, labelled with `rule`. If `rule` is `None`, enforced counters
    /// are included at zero too, so that Prometheus's `increase()` detects their first increment.
    pub(super) fn collect_counts(&self, rule: Option<&str>) -> Vec<RefusalCount> {
        let mut counts = Vec::new();
        for (counters, dry_run) in [(&self.enforced, false), (&self.dry_run, true)] {
            for (kind, counter) in RefusalKind::ALL.iter().zip(counters) {
                let count = counter.load(Relaxed);
                if count > 0 || (rule.is_none() && !dry_run) {
                    let reason = kind.name().into();
                    counts.push(RefusalCount {
                        reason,
                        rule: rule.map(Into::into),
                        dry_run,
                        count,
                    });
                }
            }
        }
        counts
    }
}
