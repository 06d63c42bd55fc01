//! The state that a connection's task, I/O object and requests share, and its timer.
//!
//! Requests only record timestamps. The timer is reset when it fires or when a deadline moves
//! earlier, so a typical request never accesses it.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::TcpStream;

use super::registry::{ConnectionGuard, RegisteredConnection};
use super::timeouts::{Activity, Mode, ShutdownState};
use crate::config::Timeouts;
use crate::runtime::CoalescingStream;
use crate::runtime::DeadlineTimer;
use crate::runtime::clock::MonotonicTime;

/// Memory usage is reported to the registry in multiples of this, so that a small request does not
/// take the registry's lock.
const MEMORY_REPORT_GRANULARITY: usize = 32 << 10;

/// One downstream connection.
pub struct ConnectionState {
    fields: Mutex<ConnectionFields>,
    pub(super) stream: CoalescingStream,
    pub(super) guard: ConnectionGuard,
}

/// The mutable part of [`ConnectionState`].
pub(super) struct ConnectionFields {
    pub activity: Activity,
    /// The number of requests that hold a slot.
    pub admitted_count: u32,
    /// The handler has answered 101, so the connection is or is about to become a tunnel.
    pub is_upgraded: bool,
    /// hyper may still have bytes of an HTTP/1 response from the handler to write.
    pub has_unflushed_response: bool,
    /// The HTTP/1 response body is not polled until hyper has flushed its write buffer.
    pub is_response_body_paused: bool,
    /// See [`ConnectionState::enable_reset_on_close`].
    pub resets_on_close: bool,
    /// The sum of the connection's memory charges.
    memory_bytes: usize,
    task_waker: Option<Waker>,
}

impl ConnectionState {
    /// Creates the state for `stream`, and registers it in the entry of `guard`.
    pub(super) fn new(
        stream: CoalescingStream,
        guard: ConnectionGuard,
        timeouts: Timeouts,
    ) -> Arc<Self> {
        let fields = Mutex::new(ConnectionFields {
            activity: Activity::new(timeouts, MonotonicTime::now()),
            admitted_count: 0,
            is_upgraded: false,
            has_unflushed_response: false,
            is_response_body_paused: false,
            resets_on_close: false,
            memory_bytes: 0,
            task_waker: None,
        });
        let connection = Arc::new(Self { fields, stream, guard });
        connection.guard.register_connection(&connection);
        connection
    }

    /// Runs `copy`, which transfers the data of an upgraded connection, until it completes or the
    /// tunnel times out.
    pub async fn run_tunnel(&self, copy: impl Future) {
        self.lock().activity.begin_tunnel(MonotonicTime::now());
        self.run_with_timeouts(pin!(copy), Some(|_| {})).await;
    }

    /// Makes every close except a graceful one send a TCP reset. An HTTP/1.0 client would take a
    /// FIN for the end of a truncated body.
    pub fn enable_reset_on_close(&self) {
        let result = self.stream.with_tcp_stream(TcpStream::set_zero_linger);
        self.lock().resets_on_close = result.is_ok();
    }

    /// Polls `future` until it completes, or returns `None` when the connection is aborted.
    /// `graceful_shutdown` is called when the connection starts draining; if it is `None`, draining
    /// aborts the connection.
    pub(super) async fn run_with_timeouts<F: Future>(
        &self,
        mut future: Pin<&mut F>,
        graceful_shutdown: Option<fn(Pin<&mut F>)>,
    ) -> Option<F::Output> {
        let mut timer = DeadlineTimer::default();
        let mut next_poll_at = MonotonicTime::MAX;
        std::future::poll_fn(|cx| {
            loop {
                if let Poll::Ready(output) = future.as_mut().poll(cx) {
                    return Poll::Ready(Some(output));
                }
                let now = MonotonicTime::now();
                let mut fields = self.lock();
                fields.set_task_waker(cx);
                let activity = &mut fields.activity;
                if next_poll_at <= now {
                    next_poll_at = MonotonicTime::MAX;
                    activity.enforce_deadline(now);
                    if self.is_peer_closed(activity) {
                        return Poll::Ready(None);
                    }
                }
                match (activity.shutdown_state, graceful_shutdown) {
                    (ShutdownState::Aborted, _) | (ShutdownState::DrainRequested, None) => {
                        return Poll::Ready(None);
                    }
                    (ShutdownState::DrainRequested, Some(graceful_shutdown)) => {
                        activity.begin_drain(now);
                        drop(fields);
                        graceful_shutdown(future.as_mut());
                    }
                    (ShutdownState::Running | ShutdownState::Draining, _) => {
                        next_poll_at = next_poll_at.min(activity.get_next_poll_time(now));
                        drop(fields);
                        ready!(timer.poll_until(next_poll_at, cx));
                    }
                }
            }
        })
        .await
    }

    /// Replaces a memory charge of `previous_bytes` with one of `current_bytes`. If that exceeds a
    /// budget, connections are aborted, possibly this one.
    pub(super) fn replace_memory_charge(&self, previous_bytes: usize, current_bytes: usize) {
        let round_down = |byte_count| byte_count - byte_count % MEMORY_REPORT_GRANULARITY;
        let mut fields = self.lock();
        let reported_bytes = round_down(fields.memory_bytes);
        fields.memory_bytes = fields.memory_bytes - previous_bytes + current_bytes;
        let rounded_bytes = round_down(fields.memory_bytes);
        drop(fields);
        if rounded_bytes != reported_bytes {
            self.guard.report_memory(rounded_bytes);
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, ConnectionFields> {
        self.fields.lock()
    }

    /// Checks for a disconnect without reading from the socket.
    fn is_peer_closed(&self, activity: &Activity) -> bool {
        #[cfg(target_os = "linux")]
        let read_closed = PollFlags::RDHUP;
        #[cfg(not(target_os = "linux"))]
        let read_closed = PollFlags::HUP;
        let events = match activity.mode {
            Mode::Http2 => return false,
            Mode::Http1 if activity.is_responding => read_closed | PollFlags::ERR,
            // The data before a FIN must still be forwarded, so only a reset counts.
            Mode::Http1 | Mode::Tunnel => PollFlags::ERR,
        };
        self.stream.with_tcp_stream(|stream| {
            let mut descriptors = [PollFd::new(stream, events)];
            poll(&mut descriptors, Some(&Timespec::default())).is_ok()
                && descriptors[0].revents().intersects(events)
        })
    }
}

impl RegisteredConnection for ConnectionState {
    fn get_evictable_since(&self) -> Option<MonotonicTime> {
        let fields = self.lock();
        let is_evictable = fields.admitted_count == 0
            && !fields.is_upgraded
            && fields.activity.shutdown_state != ShutdownState::Aborted;
        is_evictable.then_some(fields.activity.last_activity_at)
    }

    fn drain(&self) {
        let mut fields = self.lock();
        if fields.activity.shutdown_state == ShutdownState::Running {
            fields.set_shutdown_state(ShutdownState::DrainRequested);
        }
    }

    fn abort(&self) {
        self.lock().set_shutdown_state(ShutdownState::Aborted);
    }
}

impl ConnectionFields {
    fn set_shutdown_state(&mut self, shutdown_state: ShutdownState) {
        self.activity.shutdown_state = shutdown_state;
        if let Some(waker) = &self.task_waker {
            waker.wake_by_ref();
        }
    }

    fn set_task_waker(&mut self, cx: &Context<'_>) {
        if !self.task_waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            self.task_waker = Some(cx.waker().clone());
        }
    }
}
