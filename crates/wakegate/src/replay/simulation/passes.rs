//! Selects the wake pass of each request, and records where the log did not show it.

use crate::config::{Config, WakeOn};
use crate::replay::input::{LogEntry, TextFields};
use crate::replay::sessions::{InferredPass, select_pass_kind};
use crate::wake_pass::PassKind;

/// Counts how the passes of one simulation were selected.
pub struct PassSelector {
    /// In config order.
    functions: Vec<InferenceCounts>,
    /// The requests whose pass is from `"browser"` and is replayed under `"click"`.
    upgraded_count: u64,
}

/// The requests to one function whose pass the log does not show.
#[derive(Clone, Default)]
struct InferenceCounts {
    requests: u64,
    session_requests: u64,
    page_loads: u64,
    crawler_page_loads: u64,
}

impl PassSelector {
    pub fn new(function_count: usize) -> Self {
        Self { functions: vec![InferenceCounts::default(); function_count], upgraded_count: 0 }
    }

    /// The pass of `entry`, whose fields are `text`, at the function `index` with `wake_on`.
    /// `inferred` applies unless the gateway logged the pass.
    pub fn select_pass(
        &mut self,
        entry: &LogEntry,
        text: &TextFields<'_>,
        index: usize,
        wake_on: WakeOn,
        inferred: InferredPass,
    ) -> Option<PassKind> {
        if wake_on == WakeOn::Request {
            return None;
        }
        if let Some(logged) = entry.native.as_ref().and_then(|native| native.pass) {
            // No visitor was shown a button, so the logged kinds would never wake the function.
            if wake_on == WakeOn::Click && !logged.was_click_required && logged.kind.is_some() {
                self.upgraded_count += 1;
                return logged.kind.max(Some(select_pass_kind(text.user_agent)));
            }
            return logged.kind;
        }
        let counts = &mut self.functions[index];
        let is_crawler = inferred.kind == Some(PassKind::Browser);
        counts.requests += 1;
        counts.session_requests += u64::from(inferred.kind.is_some());
        counts.page_loads += u64::from(inferred.is_page_load);
        counts.crawler_page_loads += u64::from(inferred.is_page_load && is_crawler);
        inferred.kind
    }

    /// Whether any pass was inferred.
    pub fn is_estimate(&self) -> bool {
        self.upgraded_count > 0 || self.has_page_load()
    }

    /// Whether passes had to be inferred, and no page load was found to infer them from.
    pub fn lacks_page_loads(&self) -> bool {
        !self.has_page_load() && self.sum_counts(|counts| counts.requests) > 0
    }

    pub fn has_page_load(&self) -> bool {
        self.functions.iter().any(|counts| counts.page_loads > 0)
    }

    /// Describes each estimate. `config` has the functions' names.
    pub fn build_notes(&self, config: &Config) -> Vec<String> {
        let mut notes = Vec::new();
        if self.upgraded_count > 0 {
            notes.push(format!(
                "the results under wake_on = \"click\" are an estimate: {} lines have a pass from \
                 \"browser\", and all but self-declared crawlers were assumed to press the button",
                self.upgraded_count
            ));
        }
        if !self.has_page_load() {
            return notes;
        }
        notes.push(format!(
            "the results that depend on wake passes are an estimate: the log shows no cookies, so \
             {} of {} requests were attributed to browser sessions, from {} page loads ({} by \
             self-declared crawlers); a visit that fetches no asset can be missed",
            self.sum_counts(|counts| counts.session_requests),
            self.sum_counts(|counts| counts.requests),
            self.sum_counts(|counts| counts.page_loads),
            self.sum_counts(|counts| counts.crawler_page_loads),
        ));
        for (function, counts) in config.functions.iter().zip(&self.functions) {
            if counts.requests > 0 && counts.page_loads == 0 {
                notes.push(format!(
                    "no page load was found for {}, so its estimate is too low if it had visitors",
                    function.get_id()
                ));
            }
        }
        notes
    }

    fn sum_counts(&self, get_count: impl Fn(&InferenceCounts) -> u64) -> u64 {
        self.functions.iter().map(get_count).sum()
    }
}
