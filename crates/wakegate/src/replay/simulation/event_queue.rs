//! A queue of future events, ordered by time and then by insertion.

use std::collections::BTreeMap;
use std::time::Duration;

/// Identifies a scheduled event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventKey {
    time: Duration,
    sequence_number: u64,
}

pub struct EventQueue<E> {
    events: BTreeMap<EventKey, E>,
    scheduled_count: u64,
}

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), scheduled_count: 0 }
    }

    pub fn schedule_event(&mut self, time: Duration, event: E) -> EventKey {
        self.scheduled_count += 1;
        let key = EventKey { time, sequence_number: self.scheduled_count };
        self.events.insert(key, event);
        key
    }

    /// Does nothing if the event with `key` has already been popped.
    pub fn cancel_event(&mut self, key: EventKey) {
        self.events.remove(&key);
    }

    pub fn get_next_time(&self) -> Option<Duration> {
        self.events.first_key_value().map(|(key, _)| key.time)
    }

    /// Removes and returns the earliest event, if its time is at most `now`.
    pub fn pop_due_event(&mut self, now: Duration) -> Option<E> {
        let first = self.events.first_entry()?;
        (first.key().time <= now).then(|| first.remove())
    }
}
