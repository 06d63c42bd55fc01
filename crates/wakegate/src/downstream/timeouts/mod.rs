//! The state machine that derives a connection's deadline from its activity. It performs no I/O.

#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::config::Timeouts;
use crate::runtime::clock::MonotonicTime;

/// How long input is discarded before a close, and how long a graceful shutdown may take.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// At shutdown, a tunnel without traffic for this long is closed. It is shorter than the interval
/// of WebSocket heartbeats.
const DRAINING_TUNNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_DISCONNECT_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The protocol that a connection currently carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Http1,
    Http2,
    Tunnel,
}

/// The progress of closing a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownState {
    Running,
    /// The connection's task has yet to start a graceful shutdown.
    DrainRequested,
    /// The connection closes after its active requests.
    Draining,
    /// The connection closes when its task is next polled.
    Aborted,
}

/// What a connection is doing, and since when.
pub struct Activity {
    pub timeouts: Timeouts,
    pub mode: Mode,
    pub shutdown_state: ShutdownState,
    /// The number of unfinished responses and request bodies.
    pub active_count: u32,
    /// An HTTP/1 response is unfinished. Its request body may outlive it.
    pub is_responding: bool,
    /// The HTTP/1 client may still be sending a request body.
    pub has_unread_body: bool,
    /// When a request last started or ended, or a response or tunnel last transferred data.
    pub last_activity_at: MonotonicTime,
    /// When the request head that is being read started.
    pub head_started_at: Option<MonotonicTime>,
    pub write_blocked_since: Option<MonotonicTime>,
    /// When the write side was shut down, or a tunnel's read side reached EOF.
    pub half_closed_since: Option<MonotonicTime>,
    /// When an idle HTTP/1 connection is to release its buffers.
    release_buffers_at: MonotonicTime,
}

impl Activity {
    /// The state of a connection that was accepted at `now`.
    pub fn new(timeouts: Timeouts, now: MonotonicTime) -> Self {
        Self {
            timeouts,
            mode: Mode::Http1,
            shutdown_state: ShutdownState::Running,
            active_count: 0,
            is_responding: false,
            has_unread_body: false,
            last_activity_at: now,
            head_started_at: Some(now),
            write_blocked_since: None,
            half_closed_since: None,
            release_buffers_at: MonotonicTime::MAX,
        }
    }

    /// Records that a complete request head was received at `now`.
    pub fn begin_request(&mut self, has_body: bool, now: MonotonicTime) {
        self.active_count += 1 + u32::from(has_body);
        self.is_responding = true;
        self.has_unread_body = has_body;
        self.last_activity_at = now;
        self.head_started_at = None;
    }

    /// Records that the connection was upgraded at `now`.
    pub fn begin_tunnel(&mut self, now: MonotonicTime) {
        self.mode = Mode::Tunnel;
        self.has_unread_body = false;
        self.last_activity_at = now;
        self.head_started_at = None;
    }

    /// Records that a graceful shutdown started at `now`.
    pub fn begin_drain(&mut self, now: MonotonicTime) {
        self.shutdown_state = ShutdownState::Draining;
        // A tunnel's idle time includes the time before the shutdown.
        if self.mode != Mode::Tunnel {
            self.last_activity_at = now;
        }
        if self.mode == Mode::Http1 {
            self.head_started_at = None;
        }
    }

    /// Whether the current request head was not complete within `timeouts.header`.
    pub fn is_head_timed_out(&self, now: MonotonicTime) -> bool {
        self.head_started_at
            .is_some_and(|started_at| started_at + self.timeouts.header.as_duration() <= now)
    }

    /// Whether an HTTP/1 connection has been idle in both directions for `retention`. If it has
    /// been idle for less, the end of `retention` becomes its next poll time.
    pub fn can_release_buffers(&mut self, retention: Duration, now: MonotonicTime) -> bool {
        let is_idle = self.active_count == 0
            && self.head_started_at.is_none()
            && self.write_blocked_since.is_none()
            && self.half_closed_since.is_none()
            && !self.has_unread_body
            && self.shutdown_state == ShutdownState::Running;
        let release_at = self.last_activity_at + retention;
        let must_wait = is_idle && release_at > now;
        self.release_buffers_at = if must_wait { release_at } else { MonotonicTime::MAX };
        is_idle && !must_wait
    }

    /// Returns when the connection's task must next be polled.
    pub fn get_next_poll_time(&self, now: MonotonicTime) -> MonotonicTime {
        let next_check_at = match (self.mode, self.active_count) {
            (Mode::Http1, 0) => self.release_buffers_at,
            (Mode::Http2, 0) => MonotonicTime::MAX,
            // Only a read detects a disconnect, and there is none while the upstream is not reading.
            (Mode::Http1 | Mode::Tunnel, _) => {
                let idle_time = now.duration_since(self.last_activity_at);
                now + MIN_DISCONNECT_CHECK_INTERVAL.max(idle_time / 4)
            }
            // A stream ends in its own task, which may not wake the connection's task.
            (Mode::Http2, _) => now + self.timeouts.keep_alive.as_duration().min(LINGER_TIMEOUT),
        };
        match self.get_active_deadline() {
            Some((deadline, _)) => deadline.min(next_check_at),
            None => next_check_at,
        }
    }

    /// Changes the shutdown state if the active deadline is at or before `now`.
    pub fn enforce_deadline(&mut self, now: MonotonicTime) {
        if let Some((deadline, next_state)) = self.get_active_deadline()
            && deadline <= now
            && self.shutdown_state != ShutdownState::Aborted
        {
            self.shutdown_state = next_state;
        }
    }

    /// Returns the deadline that applies now, and the state that the connection enters at it.
    fn get_active_deadline(&self) -> Option<(MonotonicTime, ShutdownState)> {
        use ShutdownState::{Aborted, DrainRequested, Draining};

        let is_draining = self.shutdown_state == Draining;
        if let Some(blocked_since) = self.write_blocked_since {
            return Some((blocked_since + self.timeouts.stall.as_duration(), Aborted));
        }
        if self.mode == Mode::Tunnel {
            return Some((self.get_tunnel_deadline(), Aborted));
        }
        let head_deadline =
            self.head_started_at.map(|start| start + self.timeouts.header.as_duration());
        if let Some(half_closed_since) = self.half_closed_since {
            let mut deadline = half_closed_since + LINGER_TIMEOUT;
            // An HTTP/2 connection that never had a request has no response to protect.
            if self.mode == Mode::Http2 {
                deadline = deadline.min(head_deadline.unwrap_or(MonotonicTime::MAX));
            }
            return Some((deadline, Aborted));
        }
        if self.active_count > 0 {
            return None;
        }
        if is_draining {
            let linger_deadline = self.last_activity_at + LINGER_TIMEOUT;
            return Some((
                linger_deadline.min(head_deadline.unwrap_or(MonotonicTime::MAX)),
                Aborted,
            ));
        }
        Some(match head_deadline {
            // Draining sends a GOAWAY. The same deadline then aborts the connection.
            Some(deadline) if self.mode == Mode::Http2 => (deadline, DrainRequested),
            Some(deadline) => (deadline, Aborted),
            None => {
                (self.last_activity_at + self.timeouts.keep_alive.as_duration(), DrainRequested)
            }
        })
    }

    fn get_tunnel_deadline(&self) -> MonotonicTime {
        let (idle_since, timeout) = match self.half_closed_since {
            Some(since) => (since.max(self.last_activity_at), self.timeouts.stall.as_duration()),
            None => (self.last_activity_at, self.timeouts.stream_idle.as_duration()),
        };
        if self.shutdown_state == ShutdownState::Draining {
            return idle_since + timeout.min(DRAINING_TUNNEL_IDLE_TIMEOUT);
        }
        idle_since + timeout
    }
}
