//! State notifications for systemd. They have no effect unless `NOTIFY_SOCKET` is set.

use sd_notify::NotifyState;

/// Reports that startup or a reload has finished.
pub fn notify_ready() {
    notify_systemd(&[NotifyState::Ready]);
}

/// Reports that a reload has begun, with the timestamp that `Type=notify-reload` requires.
pub fn notify_reloading() {
    if let Ok(timestamp) = NotifyState::monotonic_usec_now() {
        notify_systemd(&[NotifyState::Reloading, timestamp]);
    }
}

/// Reports that shutdown has begun.
pub fn notify_stopping() {
    notify_systemd(&[NotifyState::Stopping]);
}

fn notify_systemd(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::warn!("cannot write to NOTIFY_SOCKET: {error}");
    }
}
