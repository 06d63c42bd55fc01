//! The system clock, and replacements for it in tests and simulations.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper bound of every time and burst window (146 years), so that their sums cannot overflow.
pub(crate) const MAX_NANOS: u64 = 1 << 62;

/// A replacement for the system's monotonic clock.
pub trait Clock: Send + Sync + 'static {
    /// Returns the time since an arbitrary fixed epoch. If the value decreases, the limiter uses
    /// the highest value seen.
    fn now(&self) -> Duration;
}

/// A clock that changes only through [`Self::advance`] and [`Self::set`]. Clones share one time.
///
/// ```
/// use std::time::Duration;
/// use wakegate_limit::{ClientLimiter, Config, ManualClock};
///
/// let clock = ManualClock::new();
/// let config = Config { rate_per_min: 1, ..Config::default() };
/// let limiter = ClientLimiter::builder(&config).clock(clock.clone()).build().unwrap();
/// let client = "192.0.2.1".parse().unwrap();
///
/// assert!(limiter.throttle(client).is_ok());
/// assert!(limiter.throttle(client).is_err());
/// clock.advance(Duration::from_secs(60));
/// assert!(limiter.throttle(client).is_ok());
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock {
    now_nanos: Arc<AtomicU64>,
}

impl ManualClock {
    /// Creates a clock at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Advances the clock by `duration`.
    pub fn advance(&self, duration: Duration) {
        let add_duration = |now| Some(MAX_NANOS.min(now + duration_to_nanos(duration)));
        let _ = self.now_nanos.fetch_update(Relaxed, Relaxed, add_duration);
    }

    /// Sets the clock to `now`.
    pub fn set(&self, now: Duration) {
        self.now_nanos.store(duration_to_nanos(now), Relaxed);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.now_nanos.load(Relaxed))
    }
}

/// tokio's clock, which follows `tokio::time::pause` and `advance`. Use it in tests.
#[cfg(feature = "tokio")]
#[derive(Clone, Copy, Debug)]
pub struct TokioClock {
    epoch: tokio::time::Instant,
}

#[cfg(feature = "tokio")]
impl TokioClock {
    /// Creates a clock at zero. Call it within the runtime whose time it follows.
    pub fn new() -> Self {
        Self { epoch: tokio::time::Instant::now() }
    }
}

#[cfg(feature = "tokio")]
impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(feature = "tokio")]
impl Clock for TokioClock {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }
}

/// The clock that a [`BucketTable`](crate::internal::BucketTable) reads.
#[derive(Clone)]
pub struct TimeSource {
    kind: ClockKind,
    coarse_resolution: u64,
}

#[derive(Clone)]
enum ClockKind {
    System,
    Fixed(u64),
    Custom(Arc<MonotonicClamp<dyn Clock>>),
}

/// Makes `clock` monotonic by returning the highest value read so far.
struct MonotonicClamp<C: ?Sized> {
    latest_nanos: AtomicU64,
    clock: C,
}

impl TimeSource {
    /// Uses the system's monotonic clock.
    pub fn from_system_clock() -> Self {
        Self { kind: ClockKind::System, coarse_resolution: system::get_coarse_resolution() }
    }

    /// Uses `clock`, clamped so that it never decreases.
    pub fn from_clock(clock: impl Clock) -> Self {
        let clamp = MonotonicClamp { latest_nanos: AtomicU64::new(0), clock };
        Self { kind: ClockKind::Custom(Arc::new(clamp)), coarse_resolution: 0 }
    }

    /// Returns a source fixed at the current time, so that several decisions use the same time.
    pub fn snapshot_time(&self) -> Self {
        Self { kind: ClockKind::Fixed(self.now_precise_nanos()), coarse_resolution: 0 }
    }

    /// Returns the precise time.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.now_precise_nanos())
    }

    /// Returns the precise time in nanoseconds.
    #[inline(never)]
    pub fn now_precise_nanos(&self) -> u64 {
        match &self.kind {
            ClockKind::System => system::now_precise_nanos(),
            ClockKind::Fixed(now) => *now,
            ClockKind::Custom(clamp) => {
                let now = duration_to_nanos(clamp.clock.now());
                clamp.latest_nanos.fetch_max(now, Relaxed).max(now)
            }
        }
    }

    /// Returns the time of the last kernel tick in nanoseconds, at a fifth of the precise clock's
    /// cost.
    #[inline]
    pub fn now_coarse_nanos(&self) -> u64 {
        match self.kind {
            ClockKind::System => system::now_coarse_nanos(),
            _ => self.now_precise_nanos(),
        }
    }

    /// Returns the usual maximum lag of [`Self::now_coarse_nanos`], in nanoseconds.
    #[inline]
    pub(crate) fn get_coarse_resolution(&self) -> u64 {
        self.coarse_resolution
    }
}

impl fmt::Debug for TimeSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("TimeSource").field(&self.now()).finish()
    }
}

/// Converts `duration` to nanoseconds, saturating at [`MAX_NANOS`].
pub(crate) fn duration_to_nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(MAX_NANOS.into()) as u64
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

    pub fn now_precise_nanos() -> u64 {
        timespec_to_nanos(clock_gettime(ClockId::Monotonic))
    }

    #[inline]
    pub fn now_coarse_nanos() -> u64 {
        timespec_to_nanos(clock_gettime(ClockId::MonotonicCoarse))
    }

    pub fn get_coarse_resolution() -> u64 {
        timespec_to_nanos(clock_getres(ClockId::MonotonicCoarse))
    }

    #[inline]
    fn timespec_to_nanos(time: Timespec) -> u64 {
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::{sync::LazyLock, time::Instant};

    pub use now_precise_nanos as now_coarse_nanos;

    pub fn now_precise_nanos() -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        super::duration_to_nanos(START.elapsed())
    }

    pub fn get_coarse_resolution() -> u64 {
        0
    }
}
