//! Measures the time that a function spends on requests that are not activity.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Added for each request, for the work that a server does after its response: logging, and
/// closing the connection.
const REQUEST_OVERHEAD: Duration = Duration::from_millis(2);

/// The sum of the durations of such requests. Concurrent requests each count.
#[derive(Default)]
pub struct ServingMeter {
    state: Mutex<MeterState>,
}

#[derive(Default)]
struct MeterState {
    in_flight_count: u32,
    total: Duration,
    updated_at: Option<Instant>,
}

impl ServingMeter {
    pub fn begin_request(&self) {
        let mut state = self.state.lock();
        state.update_total();
        state.in_flight_count += 1;
    }

    pub fn end_request(&self) {
        let mut state = self.state.lock();
        state.update_total();
        state.in_flight_count -= 1;
        state.total += REQUEST_OVERHEAD;
    }

    /// Adds `duration` for a request that was not known to be excluded when it began.
    pub fn add_time(&self, duration: Duration) {
        self.state.lock().total += duration;
    }

    /// The total so far, including that of the requests in flight.
    pub fn get_total(&self) -> Duration {
        let mut state = self.state.lock();
        state.update_total();
        state.total
    }
}

impl MeterState {
    fn update_total(&mut self) {
        let now = Instant::now();
        if let Some(updated_at) = self.updated_at.replace(now) {
            self.total += (now - updated_at) * self.in_flight_count;
        }
    }
}
