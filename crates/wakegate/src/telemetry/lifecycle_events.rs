//! The starts and crashes that the access log has yet to report.
//!
//! `replay` cannot infer them from requests: a start can outlast every request that waits for it,
//! and a crash can happen with no request in flight. They are attached to the next line, so that
//! the log stays one line per request.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A full queue drops its oldest event. It fills only if the access log is disabled or idle.
const MAX_QUEUED_EVENTS: usize = 64;
/// Bounds the length of a line.
const MAX_EVENTS_PER_LINE: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LifecycleEvent {
    /// When the start began, or when the crash was detected.
    pub time: Timestamp,
    pub function: String,
    #[serde(rename = "event")]
    pub kind: LifecycleEventKind,
    /// The duration of the start, or 0 for a crash.
    pub duration_ms: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LifecycleEventKind {
    Started,
    StartFailed,
    /// The function exited, stopped listening or stopped responding while it was awake.
    Crashed,
}

#[derive(Default)]
pub struct LifecycleEventQueue {
    events: Mutex<VecDeque<LifecycleEvent>>,
    /// Lets a request skip the lock. Written only while `events` is locked.
    has_events: AtomicBool,
}

impl LifecycleEventQueue {
    /// Queues an event of `function` that lasted for `duration` and has just ended.
    pub fn push_event(&self, function: &str, kind: LifecycleEventKind, duration: Duration) {
        let event = LifecycleEvent {
            time: Timestamp::now() - duration,
            function: function.into(),
            kind,
            duration_ms: duration.as_micros() as f64 / 1000.0,
        };
        let mut events = self.events.lock();
        if events.len() == MAX_QUEUED_EVENTS {
            events.pop_front();
        }
        events.push_back(event);
        self.has_events.store(true, Relaxed);
    }

    /// Removes and returns the oldest events, for one access log line.
    pub fn take_events(&self) -> Vec<LifecycleEvent> {
        if !self.has_events.load(Relaxed) {
            return Vec::new();
        }
        let mut events = self.events.lock();
        let count = events.len().min(MAX_EVENTS_PER_LINE);
        self.has_events.store(events.len() > count, Relaxed);
        events.drain(..count).collect()
    }
}
