//! A timer that is reset lazily.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep_until};

use super::clock::MonotonicTime;

/// A timer for a deadline that is usually postponed, such as an idle timeout.
///
/// It allocates on the first poll. The underlying `Sleep` is reset only when it fires or the
/// deadline moves earlier, so postponing the deadline does not lock the runtime's timer wheel.
#[derive(Default)]
pub struct DeadlineTimer {
    sleep: Option<Pin<Box<Sleep>>>,
    /// The deadline that `sleep` was last set to.
    armed_deadline: MonotonicTime,
}

impl DeadlineTimer {
    /// Returns `Ready` once [`MonotonicTime::now`] has reached `deadline`.
    pub fn poll_until(&mut self, deadline: MonotonicTime, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let now = MonotonicTime::now();
            if deadline <= now {
                return Poll::Ready(());
            }
            let get_expiry = || Instant::now() + deadline.duration_since(now);
            let sleep = self.sleep.get_or_insert_with(|| {
                self.armed_deadline = deadline;
                Box::pin(sleep_until(get_expiry()))
            });
            if deadline < self.armed_deadline || sleep.is_elapsed() {
                self.armed_deadline = deadline;
                sleep.as_mut().reset(get_expiry());
            }
            ready!(sleep.as_mut().poll(cx));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::Waker;
    use std::time::Duration;

    use super::*;

    fn poll_once(timer: &mut DeadlineTimer, deadline: MonotonicTime) -> Poll<()> {
        timer.poll_until(deadline, &mut Context::from_waker(Waker::noop()))
    }

    /// Waits for `deadline` on another task, which only the timer can wake.
    async fn wait_for_deadline(mut timer: DeadlineTimer, deadline: MonotonicTime) {
        let task = tokio::spawn(poll_fn(move |cx| timer.poll_until(deadline, cx)));
        tokio::time::timeout(Duration::from_secs(20), task).await.unwrap().unwrap();
    }

    #[test]
    fn past_deadline_is_ready_without_a_runtime() {
        assert!(poll_once(&mut DeadlineTimer::default(), MonotonicTime::now()).is_ready());
    }

    #[tokio::test]
    async fn timer_fires_at_a_deadline_that_moved_earlier() {
        let mut timer = DeadlineTimer::default();
        assert!(poll_once(&mut timer, MonotonicTime::MAX).is_pending());
        let deadline = MonotonicTime::now() + Duration::from_millis(20);
        wait_for_deadline(timer, deadline).await;
        assert!(MonotonicTime::now() >= deadline);
    }

    #[tokio::test]
    async fn timer_does_not_fire_before_a_postponed_deadline() {
        let mut timer = DeadlineTimer::default();
        let _ = poll_once(&mut timer, MonotonicTime::now() + Duration::from_millis(10));
        let deadline = MonotonicTime::now() + Duration::from_millis(60);
        wait_for_deadline(timer, deadline).await;
        assert!(MonotonicTime::now() >= deadline);
    }
}
