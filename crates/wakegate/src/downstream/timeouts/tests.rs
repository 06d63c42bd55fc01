use super::ShutdownState::{Aborted, DrainRequested};
use super::*;

fn build_time(seconds: u64) -> MonotonicTime {
    MonotonicTime::default() + Duration::from_secs(seconds)
}

/// A connection that was accepted at time 0, with a distinct value for each timeout.
fn build_activity(mode: Mode) -> Activity {
    let timeouts = "header = '10s'\nkeep_alive = '20s'\nstall = '30s'\nstream_idle = '40s'";
    let timeouts = toml::from_str(timeouts).expect("the timeouts are valid");
    Activity { mode, ..Activity::new(timeouts, build_time(0)) }
}

/// An HTTP/1 connection whose only request ended at `seconds`.
fn build_idle_activity(seconds: u64) -> Activity {
    let mut activity = build_activity(Mode::Http1);
    activity.begin_request(false, build_time(seconds));
    activity.active_count = 0;
    activity
}

#[test]
fn incomplete_http1_head_is_aborted_at_the_header_timeout() {
    assert_eq!(build_activity(Mode::Http1).get_active_deadline(), Some((build_time(10), Aborted)));
}

#[test]
fn http2_connection_without_a_request_does_not_linger_after_the_header_timeout() {
    let mut activity = build_activity(Mode::Http2);
    activity.enforce_deadline(build_time(10));
    assert_eq!(activity.shutdown_state, DrainRequested);
    activity.begin_drain(build_time(10));
    assert_eq!(activity.get_active_deadline(), Some((build_time(10), Aborted)));
    activity.half_closed_since = Some(build_time(10));
    assert_eq!(activity.get_active_deadline(), Some((build_time(10), Aborted)));
}

#[test]
fn active_request_has_no_connection_deadline() {
    let mut activity = build_activity(Mode::Http1);
    activity.begin_request(true, build_time(1));
    assert_eq!(activity.get_active_deadline(), None);
}

#[test]
fn blocked_write_is_aborted_at_the_stall_timeout() {
    let mut activity = build_activity(Mode::Http1);
    activity.begin_request(false, build_time(1));
    activity.write_blocked_since = Some(build_time(2));
    assert_eq!(activity.get_active_deadline(), Some((build_time(32), Aborted)));
}

#[test]
fn idle_connection_drains_at_the_keep_alive_timeout_and_then_lingers() {
    let mut activity = build_idle_activity(1);
    assert_eq!(activity.get_active_deadline(), Some((build_time(21), DrainRequested)));
    activity.begin_drain(build_time(21));
    assert_eq!(activity.get_active_deadline(), Some((build_time(26), Aborted)));
}

#[test]
fn draining_tunnel_is_aborted_one_second_after_its_last_traffic() {
    let mut activity = build_activity(Mode::Http1);
    activity.begin_tunnel(build_time(1));
    assert_eq!(activity.get_active_deadline(), Some((build_time(41), Aborted)));
    activity.begin_drain(build_time(9));
    assert_eq!(activity.get_active_deadline(), Some((build_time(2), Aborted)));
    activity.last_activity_at = build_time(9);
    assert_eq!(activity.get_active_deadline(), Some((build_time(10), Aborted)));
}

#[test]
fn buffers_are_released_after_the_retention_period() {
    let mut activity = build_idle_activity(1);
    let retention = Duration::from_secs(2);
    assert!(!activity.can_release_buffers(retention, build_time(2)));
    assert_eq!(activity.get_next_poll_time(build_time(2)), build_time(3));
    assert!(activity.can_release_buffers(retention, build_time(3)));
}

#[test]
fn buffers_are_retained_while_a_head_is_incomplete() {
    let mut activity = build_idle_activity(1);
    activity.head_started_at = Some(build_time(2));
    assert!(!activity.can_release_buffers(Duration::ZERO, build_time(3)));
}
