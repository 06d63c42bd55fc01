//! The sans-I/O state machine that detects idle and unresponsive HTTP/2 connections.
//!
//! Time is counted in ticks of [`TICK_INTERVAL`], so requests do not read a clock.
//!
//! An unresponsive connection takes no new request, but its streams are left to their own
//! timeouts: a server whose event loop is blocked answers no PING, and may still respond.

use std::time::Duration;

pub const TICK_INTERVAL: Duration = Duration::from_millis(500);
/// A PING is sent when nothing has been read for 0.5 to 1 s after a request.
const PING_AFTER_TICKS: u32 = 2;
/// The connection is unresponsive one tick later, until anything is read.
const UNRESPONSIVE_AFTER_TICKS: u32 = 3;
/// The connection is closed after 10 s without a stream.
const IDLE_TIMEOUT_TICKS: u32 = 20;
/// gRPC servers close the connection at the third PING without a response in between.
const MAX_PINGS_PER_RESPONSE: u32 = 2;

#[derive(Default)]
pub struct Liveness {
    /// Ticks since the first request after the last read. `None` if there is no such request.
    unanswered_tick_count: Option<u32>,
    /// Consecutive ticks without a stream.
    idle_tick_count: u32,
    /// PINGs since the last response head.
    ping_count: u32,
}

/// What the connection's task must do after a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LivenessAction {
    None,
    SendPing,
    /// The idle timeout has expired.
    CloseIdle,
}

impl Liveness {
    pub fn on_request(&mut self) {
        self.unanswered_tick_count.get_or_insert(0);
        self.idle_tick_count = 0;
    }

    /// Records that bytes were read from the connection.
    pub fn on_read(&mut self) {
        self.unanswered_tick_count = None;
    }

    pub fn on_response(&mut self) {
        self.ping_count = 0;
    }

    /// Advances time by one tick, at which the connection has `stream_count` streams.
    pub fn on_tick(&mut self, stream_count: usize) -> LivenessAction {
        self.idle_tick_count =
            if stream_count == 0 { self.idle_tick_count.saturating_add(1) } else { 0 };
        self.unanswered_tick_count =
            self.unanswered_tick_count.map(|count| count.saturating_add(1));
        if self.unanswered_tick_count == Some(PING_AFTER_TICKS)
            && self.ping_count < MAX_PINGS_PER_RESPONSE
        {
            self.ping_count += 1;
            return LivenessAction::SendPing;
        }
        if self.idle_tick_count >= IDLE_TIMEOUT_TICKS {
            return LivenessAction::CloseIdle;
        }
        LivenessAction::None
    }

    pub fn is_responsive(&self) -> bool {
        self.unanswered_tick_count.is_none_or(|count| count < UNRESPONSIVE_AFTER_TICKS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `tick_count` ticks, and returns the actions other than `None`.
    fn run_ticks(
        liveness: &mut Liveness,
        tick_count: u32,
        stream_count: usize,
    ) -> Vec<LivenessAction> {
        let actions = (0..tick_count).map(|_| liveness.on_tick(stream_count));
        actions.filter(|&action| action != LivenessAction::None).collect()
    }

    #[test]
    fn unanswered_request_causes_one_ping_and_unresponsiveness_until_a_read() {
        let mut liveness = Liveness::default();
        liveness.on_request();
        assert_eq!(run_ticks(&mut liveness, PING_AFTER_TICKS, 1), [LivenessAction::SendPing]);
        assert!(liveness.is_responsive());
        assert_eq!(run_ticks(&mut liveness, 100, 1), []);
        assert!(!liveness.is_responsive());
        liveness.on_read();
        assert!(liveness.is_responsive());
    }

    #[test]
    fn silent_stream_is_neither_pinged_nor_closed() {
        let mut liveness = Liveness::default();
        liveness.on_request();
        liveness.on_read();
        assert_eq!(run_ticks(&mut liveness, 1000, 1), []);
    }

    #[test]
    fn pings_are_limited_until_the_next_response() {
        let mut liveness = Liveness::default();
        let count_pings = |liveness: &mut Liveness| {
            liveness.on_read();
            liveness.on_request();
            run_ticks(liveness, PING_AFTER_TICKS, 1).len()
        };
        assert_eq!([(); 4].map(|()| count_pings(&mut liveness)), [1, 1, 0, 0]);
        liveness.on_response();
        assert_eq!(count_pings(&mut liveness), 1);
    }

    #[test]
    fn request_between_two_ticks_restarts_the_idle_timeout() {
        let mut liveness = Liveness::default();
        assert_eq!(run_ticks(&mut liveness, IDLE_TIMEOUT_TICKS - 1, 0), []);
        liveness.on_request();
        liveness.on_read();
        assert_eq!(run_ticks(&mut liveness, IDLE_TIMEOUT_TICKS - 1, 0), []);
        assert_eq!(liveness.on_tick(0), LivenessAction::CloseIdle);
    }
}
