//! The system clock of the running gateway. Code that `replay` shares takes the time as a parameter.

use std::sync::LazyLock;
use std::time::Duration;

use wakegate_limit::internal::TimeSource;

/// The monotonic clock of all timeouts and rate limits.
pub static SYSTEM_CLOCK: LazyLock<TimeSource> = LazyLock::new(TimeSource::from_system_clock);

/// A reading of the monotonic system clock. It is half the size of [`std::time::Instant`], and
/// cheaper to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MonotonicTime(u64);

impl MonotonicTime {
    /// A deadline that is never reached.
    pub const MAX: Self = Self(u64::MAX);

    /// The time at the last kernel tick, which is at most 10 ms ago. Use it for timeouts.
    #[inline]
    pub fn now() -> Self {
        Self(SYSTEM_CLOCK.now_coarse_nanos())
    }

    /// The current time. Use it for measurements.
    #[inline]
    pub fn now_precise() -> Self {
        Self(SYSTEM_CLOCK.now_precise_nanos())
    }

    /// The time from `earlier` to `self`, or zero if `earlier` is later.
    #[inline]
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// Nanoseconds since the clock's origin, for storage in an atomic.
    #[inline]
    pub fn as_nanos(self) -> u64 {
        self.0
    }

    /// The inverse of [`Self::as_nanos`].
    #[inline]
    pub fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }
}

impl std::ops::Add<Duration> for MonotonicTime {
    type Output = Self;

    /// Saturates at [`Self::MAX`].
    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addition_saturates_at_max() {
        assert_eq!(MonotonicTime::from_nanos(1) + Duration::MAX, MonotonicTime::MAX);
    }

    #[test]
    fn duration_since_is_the_inverse_of_addition() {
        let start = MonotonicTime::from_nanos(5);
        let duration = Duration::from_millis(7);
        assert_eq!((start + duration).duration_since(start), duration);
    }

    #[test]
    fn duration_since_a_later_time_is_zero() {
        assert_eq!(MonotonicTime::from_nanos(5).duration_since(MonotonicTime::MAX), Duration::ZERO);
    }
}
