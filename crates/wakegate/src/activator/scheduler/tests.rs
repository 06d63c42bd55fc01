//! Single transitions. `tests/gateway/scheduler.rs` checks the invariants under random events.

use super::*;

const TIMEOUTS: LifecycleTimeouts = LifecycleTimeouts {
    wake_timeout: Duration::from_secs(8),
    idle_timeout: Some(Duration::from_secs(60)),
    stop_grace: Duration::from_secs(3),
};
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
const START_TIME: Duration = Duration::ZERO;

/// Starts `function` at `now`, and returns the token of the request that triggered the start.
fn wake_function(
    scheduler: &mut Scheduler<()>,
    function: FunctionId,
    now: Duration,
) -> RequestToken {
    scheduler.enqueue_waiter(function, (), now);
    assert_eq!(scheduler.poll_action(), Some(Action::Start { function, trigger: () }));
    scheduler.on_ready(function, now);
    match scheduler.poll_action() {
        Some(Action::Admit { token, .. }) => token,
        action => panic!("expected Admit, got {action:?}"),
    }
}

/// Fails a start of `function` at `now`, and returns the backoff.
fn fail_start(scheduler: &mut Scheduler<()>, function: FunctionId, now: Duration) -> Duration {
    scheduler.enqueue_waiter(function, (), now);
    assert_eq!(scheduler.poll_action(), Some(Action::Start { function, trigger: () }));
    scheduler.on_start_failed(function, now);
    scheduler.on_stopped(function, now);
    assert_eq!(scheduler.get_state(function, now), LifecycleState::BackingOff);
    match scheduler.poll_action() {
        Some(Action::Refuse { refusal, .. }) => refusal.retry_after().expect("no retry_after"),
        action => panic!("expected Refuse, got {action:?}"),
    }
}

#[test]
fn backoff_doubles_up_to_a_minute_and_resets_after_a_successful_start() {
    let mut scheduler = Scheduler::default();
    let function = scheduler.add_function(TIMEOUTS, None);
    let mut now = START_TIME;
    for expected_seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
        let backoff = fail_start(&mut scheduler, function, now);
        assert_eq!(backoff, Duration::from_secs(expected_seconds));
        now += backoff;
    }

    let token = wake_function(&mut scheduler, function, now);
    scheduler.on_crashed(function, token.generation, now);
    assert!(matches!(scheduler.poll_action(), Some(Action::Stop { .. })));
    scheduler.on_stopped(function, now);
    assert_eq!(fail_start(&mut scheduler, function, now), INITIAL_BACKOFF);
}

#[test]
fn asleep_functions_have_no_deadline() {
    let mut scheduler = Scheduler::<()>::default();
    for _ in 0..1000 {
        scheduler.add_function(TIMEOUTS, None);
    }
    scheduler.tick(START_TIME);
    assert_eq!(scheduler.get_next_deadline(), None);
}

#[test]
fn request_excluded_from_activity_does_not_restart_the_idle_timer() {
    let mut scheduler = Scheduler::default();
    let function = scheduler.add_function(TIMEOUTS, None);
    let mut token = wake_function(&mut scheduler, function, START_TIME);
    token.counts_as_activity = false;
    scheduler.end_request(token, Duration::from_secs(30));
    assert_eq!(scheduler.get_next_deadline(), TIMEOUTS.idle_timeout);
}

#[test]
fn replacement_waits_for_a_predecessor_that_is_not_retired_yet() {
    let mut scheduler = Scheduler::default();
    let predecessor = scheduler.add_function(TIMEOUTS, None);
    wake_function(&mut scheduler, predecessor, START_TIME);
    let function = scheduler.add_function(TIMEOUTS, Some(predecessor));
    scheduler.enqueue_waiter(function, (), START_TIME);
    assert_eq!(scheduler.poll_action(), None);

    scheduler.retire_function(predecessor, DRAIN_TIMEOUT, START_TIME);
    scheduler.tick(Duration::from_secs(2));
    assert_eq!(scheduler.poll_action(), Some(Action::Start { function, trigger: () }));
}

#[test]
fn removing_an_intermediate_version_preserves_the_handover() {
    let mut scheduler = Scheduler::default();
    let first = scheduler.add_function(TIMEOUTS, None);
    wake_function(&mut scheduler, first, START_TIME);
    let second = scheduler.add_function(TIMEOUTS, Some(first));
    let third = scheduler.add_function(TIMEOUTS, Some(second));
    scheduler.retire_function(first, DRAIN_TIMEOUT, START_TIME);
    scheduler.remove_function(second);
    scheduler.enqueue_waiter(third, (), START_TIME);
    assert_eq!(scheduler.poll_action(), None);
}

#[test]
fn requests_that_begin_after_a_probe_are_not_pre_probe_requests() {
    let mut scheduler = Scheduler::default();
    let function = scheduler.add_function(TIMEOUTS, None);
    let earlier_token = wake_function(&mut scheduler, function, START_TIME);
    scheduler.begin_probe(function);
    assert!(scheduler.try_begin_request(function, false).is_some());
    assert!(scheduler.has_pre_probe_requests(function));

    scheduler.end_request(earlier_token, START_TIME);
    assert!(!scheduler.has_pre_probe_requests(function));
}

#[test]
fn deferred_stop_is_retried_without_restarting_the_idle_timer() {
    let mut scheduler = Scheduler::default();
    let function = scheduler.add_function(TIMEOUTS, None);
    let token = wake_function(&mut scheduler, function, START_TIME);
    scheduler.end_request(token, START_TIME);
    let stop_time = Duration::from_secs(60);
    scheduler.tick(stop_time);
    scheduler.on_stop_deferred(function, stop_time);
    assert_eq!(scheduler.get_next_deadline(), Some(stop_time + STOP_RETRY_DELAY));
}

#[test]
fn only_successive_early_crashes_begin_a_backoff() {
    let mut scheduler = Scheduler::default();
    let function = scheduler.add_function(TIMEOUTS, None);
    let mut now = START_TIME;
    for (uptime_seconds, backoff_seconds) in [(0, 0), (0, 1), (9, 2), (0, 4), (10, 0), (0, 0)] {
        let token = wake_function(&mut scheduler, function, now);
        now += Duration::from_secs(uptime_seconds);
        scheduler.on_crashed(function, token.generation, now);
        assert!(matches!(scheduler.poll_action(), Some(Action::Stop { .. })));
        scheduler.on_stopped(function, now);
        let backoff = scheduler.functions[function].retry_at.saturating_sub(now);
        assert_eq!(backoff, Duration::from_secs(backoff_seconds));
        now += backoff;
    }
}

#[test]
fn busy_function_is_checked_again_and_stopped_once_it_is_not_busy() {
    let mut scheduler = Scheduler::default();
    let function = scheduler.add_function(TIMEOUTS, None);
    scheduler.enable_busy_checks(function);
    let token = wake_function(&mut scheduler, function, START_TIME);
    scheduler.end_request(token, START_TIME);
    let report = BusyReport { reason: BusyReason::Cpu, recheck_delay: Duration::from_secs(7) };
    for (seconds, report) in [(60, Some(report)), (67, None)] {
        let now = Duration::from_secs(seconds);
        assert_eq!(scheduler.get_next_deadline(), Some(now));
        scheduler.tick(now);
        assert_eq!(scheduler.poll_action(), Some(Action::CheckBusy { function }));
        assert_eq!(scheduler.get_state(function, now), LifecycleState::Awake);
        scheduler.on_busy_checked(function, report, now);
    }
    assert_eq!(scheduler.poll_action(), Some(Action::Stop { function, reason: StopReason::Idle }));
}
