//! The progress of one admitted request, shared by its request body, its response body and the
//! preemptor.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use wakegate_limit::internal::LimitValue;
use wakegate_limit::{Refusal, RefusalKind};

use crate::admission::preemption::{Preemptible, RegistrationId, STALL_THRESHOLD};
use crate::admission::{ConcurrencyLimits, RequestPermits};
use crate::downstream::{RequestAbortHandle, get_allowed_wait};
use crate::runtime::clock::MonotonicTime;

/// How far a request and its response have been transferred, and who is being waited for.
pub struct RequestProgress {
    state: Mutex<ProgressState>,
}

#[derive(Default)]
struct ProgressState {
    /// `None` once the request has ended or been preempted.
    slot: Option<(RequestPermits, RequestAbortHandle)>,
    received_bytes: u64,
    /// When the last frame was transferred in either direction.
    last_activity_at: MonotonicTime,
    upload: StallTimer,
    download: StallTimer,
    /// The size of the response frame that the client has not accepted yet.
    pending_response_bytes: usize,
    response_phase: ResponsePhase,
    is_grpc: bool,
    failure: Option<Refusal>,
    upload_waker: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ResponsePhase {
    #[default]
    AwaitingHead,
    Streaming,
    /// The response is complete, but the request body may not be.
    Complete,
}

/// Measures how far a client is behind the minimum transfer rate. Transferring faster earns no
/// credit, and a trickle of bytes does not reset it.
#[derive(Default)]
struct StallTimer {
    /// Excludes the current wait.
    stall_time: Duration,
    waiting_since: Option<MonotonicTime>,
}

/// The state of a request body that is waiting for its client.
pub struct UploadWait {
    pub waiting_since: MonotonicTime,
    pub last_activity_at: MonotonicTime,
    pub received_bytes: u64,
    /// Whether the client may be waiting for the function too: the request is a gRPC stream, or
    /// the response has started.
    pub is_bidirectional: bool,
}

/// Holds a request's slots and keeps it preemptible. Dropping this releases the slots.
pub struct SlotGuard {
    progress: Arc<RequestProgress>,
    registration: Option<(Arc<ConcurrencyLimits>, RegistrationId)>,
}

impl SlotGuard {
    /// Takes over `permits`, which are from `concurrency`. Preemption uses `abort_handle` if the
    /// response has started.
    pub fn new(
        permits: RequestPermits,
        concurrency: &Arc<ConcurrencyLimits>,
        abort_handle: RequestAbortHandle,
        is_grpc: bool,
    ) -> Self {
        let owner = permits.owner;
        let state =
            ProgressState { slot: Some((permits, abort_handle)), is_grpc, ..Default::default() };
        let progress = Arc::new(RequestProgress { state: Mutex::new(state) });
        let registration = owner.map(|owner| {
            (concurrency.clone(), concurrency.preemptor.register_request(owner, progress.clone()))
        });
        Self { progress, registration }
    }

    pub fn get_progress(&self) -> &Arc<RequestProgress> {
        &self.progress
    }

    /// Records the response head. If the connection `is_upgraded`, the request keeps only its
    /// tunnel, and is no longer preemptible.
    pub fn record_response_head(&mut self, is_upgraded: bool) {
        let now = MonotonicTime::now();
        let mut state = self.progress.state.lock();
        if let Some((permits, _)) = &mut state.slot {
            permits.release_unused_permit(is_upgraded);
        }
        state.response_phase = ResponsePhase::Streaming;
        state.last_activity_at = now;
        state.download.begin_wait(now);
        drop(state);
        if is_upgraded {
            self.unregister_request();
        }
    }

    fn unregister_request(&mut self) {
        let Some((concurrency, id)) = self.registration.take() else { return };
        let now = MonotonicTime::now();
        let state = self.progress.state.lock();
        let stall_time = state.upload.get_total(now).max(state.download.get_total(now));
        // The preemptor locks its registry before it locks a request.
        drop(state);
        concurrency.preemptor.unregister_request(id, stall_time, now);
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.unregister_request();
        let slot = self.progress.state.lock().slot.take();
        drop(slot);
    }
}

impl RequestProgress {
    pub fn get_received_bytes(&self) -> u64 {
        self.state.lock().received_bytes
    }

    /// Why the request body failed or the request was preempted.
    pub fn get_failure(&self) -> Option<Refusal> {
        self.state.lock().failure.clone()
    }

    pub fn get_last_activity_at(&self) -> MonotonicTime {
        self.state.lock().last_activity_at
    }

    /// When the upstream last received request data, or `now` while it is waiting for more.
    pub fn get_response_timeout_start(&self, now: MonotonicTime) -> MonotonicTime {
        let state = self.state.lock();
        if state.upload.waiting_since.is_some() { now } else { state.last_activity_at }
    }

    /// Records that the request body has no data at `now`. Preemption wakes `waker`.
    pub fn begin_upload_wait(
        &self,
        now: MonotonicTime,
        waker: &Waker,
    ) -> Result<UploadWait, Refusal> {
        let mut state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        state.upload_waker = Some(waker.clone());
        Ok(UploadWait {
            waiting_since: state.upload.begin_wait(now),
            last_activity_at: state.last_activity_at,
            received_bytes: state.received_bytes,
            is_bidirectional: state.is_grpc || state.response_phase != ResponsePhase::AwaitingHead,
        })
    }

    /// Records that a request frame of `byte_count` bytes arrived at `now`, and returns how long
    /// the client was waited for.
    pub fn record_upload_frame(
        &self,
        byte_count: usize,
        now: MonotonicTime,
    ) -> Result<Duration, Refusal> {
        let mut state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        state.received_bytes += byte_count as u64;
        state.last_activity_at = now;
        Ok(state.upload.end_wait(byte_count, now))
    }

    /// Records that the request body is no longer being read, so the client is not to blame for
    /// the time until it is.
    pub fn pause_upload(&self) {
        self.state.lock().upload.end_wait(0, MonotonicTime::now());
    }

    /// Records that the request body failed with `refusal`, unless it has failed before.
    pub fn record_failure(&self, refusal: &Refusal) {
        self.state.lock().failure.get_or_insert_with(|| refusal.clone());
    }

    /// Records that the client accepted the previous response frame at `now`. `next_frame_bytes`
    /// is the size of the frame that it is given next, or `None` if the upstream has none yet.
    pub fn record_response_poll(&self, next_frame_bytes: Option<usize>, now: MonotonicTime) {
        let state = &mut *self.state.lock();
        state.download.end_wait(std::mem::take(&mut state.pending_response_bytes), now);
        let Some(byte_count) = next_frame_bytes else { return };
        state.pending_response_bytes = byte_count;
        state.download.begin_wait(now);
        state.last_activity_at = now;
        // A client that is receiving data may send nothing meanwhile.
        if state.upload.waiting_since.is_some() {
            state.upload.end_wait(byte_count, now);
            state.upload.begin_wait(now);
        }
    }

    /// Records that the response is complete while the request body is still being forwarded.
    pub fn record_response_end(&self) {
        let mut state = self.state.lock();
        state.response_phase = ResponsePhase::Complete;
        state.download = StallTimer::default();
    }
}

impl Preemptible for RequestProgress {
    fn get_stall_time(&self, now: MonotonicTime) -> Option<Duration> {
        let state = self.state.lock();
        let (_, abort_handle) = state.slot.as_ref()?;
        // An established gRPC stream is idle between messages by design.
        let is_idle_stream = state.is_grpc && state.response_phase == ResponsePhase::Streaming;
        let upload_stall = if is_idle_stream { None } else { state.upload.get_current(now) };
        // A slow link takes seconds to accept one frame, so the transport must confirm the stall.
        let download_stall = state.download.get_current(now).map(|stall_time| {
            abort_handle.get_send_lag(now).map_or(stall_time, |lag| lag.min(stall_time))
        });
        upload_stall.max(download_stall)
    }

    fn cancel_request(&self) {
        let mut state = self.state.lock();
        let Some((permits, abort_handle)) = state.slot.take() else { return };
        let limit_name = "stall time while every slot is in use";
        let refusal = Refusal::new(RefusalKind::RequestTimeout)
            .with_limit(limit_name, LimitValue::Duration(STALL_THRESHOLD));
        state.failure.get_or_insert(refusal);
        let upload_waker = state.upload_waker.take();
        let is_response_streaming = state.response_phase == ResponsePhase::Streaming;
        drop(state);
        drop(permits);
        if is_response_streaming {
            abort_handle.abort();
        }
        if let Some(waker) = upload_waker {
            waker.wake();
        }
    }
}

impl StallTimer {
    /// Starts a wait at `now` unless one is in progress, and returns when the wait started.
    fn begin_wait(&mut self, now: MonotonicTime) -> MonotonicTime {
        *self.waiting_since.get_or_insert(now)
    }

    /// Ends the wait at `now` with the transfer of `byte_count` bytes, and returns its duration.
    fn end_wait(&mut self, byte_count: usize, now: MonotonicTime) -> Duration {
        let wait =
            self.waiting_since.take().map_or(Duration::ZERO, |start| now.duration_since(start));
        self.stall_time =
            (self.stall_time + wait).saturating_sub(get_allowed_wait(byte_count as u64));
        wait
    }

    /// The stall time at `now`, if a wait is in progress.
    fn get_current(&self, now: MonotonicTime) -> Option<Duration> {
        Some(self.stall_time + now.duration_since(self.waiting_since?))
    }

    fn get_total(&self, now: MonotonicTime) -> Duration {
        self.get_current(now).unwrap_or(self.stall_time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stall time of a client that transfers each of `frame_sizes` after a wait of 500 ms.
    fn measure_stall_time(frame_sizes: &[usize]) -> Duration {
        let mut timer = StallTimer::default();
        let mut now = MonotonicTime::default();
        for &byte_count in frame_sizes {
            timer.begin_wait(now);
            now = now + Duration::from_millis(500);
            timer.end_wait(byte_count, now);
        }
        timer.get_total(now)
    }

    #[test]
    fn client_at_the_minimum_rate_is_not_stalled() {
        assert_eq!(measure_stall_time(&[520; 10]), Duration::ZERO);
    }

    #[test]
    fn trickle_accumulates_stall_time() {
        assert!(measure_stall_time(&[1; 3]) > STALL_THRESHOLD);
    }

    #[test]
    fn large_first_frame_earns_no_credit() {
        assert!(measure_stall_time(&[1 << 20, 1, 1, 1]) > STALL_THRESHOLD);
    }
}
