//! Measures the burst that a sequence of requests needs at a given rate.

use super::gcra::Decision;
use super::gcra::Rate;

/// A GCRA bucket that records its peak usage. Pass the same [`Rate`] to every call; its burst is
/// the largest that can be measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct BurstMeter {
    tat: u64,
    max_ticks_to_full: u64,
}

impl BurstMeter {
    /// Acquires a token for a request at `now_nanos`.
    #[inline]
    pub fn record_request(&mut self, rate: &Rate, now_nanos: u64) {
        if let (tat, Decision::Allowed(ticks_to_full)) = rate.decide_at(self.tat, 1, now_nanos) {
            self.tat = tat;
            self.max_ticks_to_full = self.max_ticks_to_full.max(ticks_to_full);
        }
    }

    /// Returns the smallest burst with which `rate` admits every recorded request.
    pub fn get_required_burst(&self, rate: &Rate) -> u64 {
        self.max_ticks_to_full.div_ceil(rate.emission_interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn required_burst_is_the_peak_of_consumed_tokens_rounded_up() {
        let rate = Rate::new(1, 1, 100).expect("count and period are not 0");
        let mut meter = BurstMeter::default();
        for now_millis in [0, 0, 0, 1500, 1500, 60_000] {
            meter.record_request(&rate, now_millis * 1_000_000);
        }
        assert_eq!(meter.get_required_burst(&rate), 4);
    }
}
