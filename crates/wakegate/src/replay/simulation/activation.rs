//! Drives the scheduler in virtual time. Starts and requests last as long as the log says, and
//! stops are instantaneous.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use slab::Slab;
use wakegate_limit::{ManualClock, Refusal, RefusalKind};

use super::event_queue::{EventKey, EventQueue};
use super::request::AdmittedRequest;
use crate::activator::scheduler::{Action, LifecycleState, RequestToken, Scheduler, WaiterId};
use crate::admission::{AdmissionController, Admitted, RequestPermits};
use crate::config::Config;
use crate::replay::input::convert_seconds;
use crate::replay::report::SimulatedWake;
use crate::replay::report_builder::ReportBuilder;
use crate::telemetry::{LifecycleEvent, LifecycleEventKind};

/// In every method, `index` is both a function's index in the config and its scheduler id.
pub struct SimulatedActivator {
    pub report: ReportBuilder,
    admission: Arc<AdmissionController>,
    /// The rate limiters' clock, which equals `now`.
    clock: ManualClock,
    now: Duration,
    /// A caller is a key of `waiters`.
    scheduler: Scheduler<usize>,
    waiters: Slab<Waiter>,
    events: EventQueue<Event>,
    functions: Vec<FunctionState>,
    index_by_id: HashMap<String, usize>,
}

/// A request that waits for a wake.
struct Waiter {
    request: AdmittedRequest,
    /// Reported if this request triggers a successful start.
    wake: SimulatedWake,
}

#[derive(Default)]
struct FunctionState {
    /// The duration of the last successful live start. It is assumed for a start that the log does
    /// not have.
    start_duration: Duration,
    pending_start: Option<PendingStart>,
}

struct PendingStart {
    wake: SimulatedWake,
    end_event: EventKey,
}

enum Event {
    RequestEnded { permits: Box<RequestPermits>, token: Option<RequestToken> },
    StartEnded { index: usize, is_success: bool },
    WaitAbandoned { index: usize, waiter_id: WaiterId },
    WaitingPageSent(Box<Admitted>),
}

impl SimulatedActivator {
    /// `clock` is the clock of `admission`'s rate limiters.
    pub fn new(
        config: &Config,
        admission: Arc<AdmissionController>,
        clock: ManualClock,
        report: ReportBuilder,
    ) -> Self {
        let mut scheduler = Scheduler::default();
        scheduler.set_capacity(config.wakes.max_awake, config.wakes.min_idle.as_duration());
        let mut index_by_id = HashMap::new();
        for function in &config.functions {
            index_by_id.insert(function.get_id(), scheduler.add_function(function.into(), None));
        }
        Self {
            report,
            admission,
            clock,
            now: Duration::ZERO,
            scheduler,
            waiters: Slab::new(),
            events: EventQueue::new(),
            functions: config.functions.iter().map(|_| FunctionState::default()).collect(),
            index_by_id,
        }
    }

    /// Runs the events and scheduler deadlines up to `time`, and sets the clock to it.
    pub fn advance_to(&mut self, time: Duration) {
        while let Some(deadline) = self.get_next_deadline()
            && deadline <= time
        {
            self.set_time(deadline);
            match self.events.pop_due_event(self.now) {
                Some(event) => self.handle_event(event),
                None => self.scheduler.tick(self.now),
            }
            self.apply_actions();
        }
        self.set_time(time);
    }

    /// Runs until every waiter and every start has an outcome, and returns the report.
    pub fn finish(mut self) -> ReportBuilder {
        while (!self.waiters.is_empty()
            || self.functions.iter().any(|function| function.pending_start.is_some()))
            && let Some(deadline) = self.get_next_deadline()
        {
            self.advance_to(deadline);
        }
        self.report
    }

    /// Begins a request if the function `index` is awake.
    pub fn try_begin_request(&mut self, index: usize, is_no_wake: bool) -> Option<RequestToken> {
        self.scheduler.try_begin_request(index, is_no_wake)
    }

    /// Counts `request`, and holds its permits and `token` for its service duration. `token` is
    /// `None` for a function that never sleeps.
    pub fn serve_request(&mut self, request: AdmittedRequest, mut token: Option<RequestToken>) {
        let AdmittedRequest { summary, mut permits, behavior, .. } = request;
        self.report.record_outcome(&summary, behavior.failure.as_ref());
        permits.release_unused_permit(behavior.is_upgraded);
        if let Some(token) = &mut token {
            token.counts_as_activity = behavior.counts_as_activity;
        }
        if behavior.service_duration.is_zero() {
            self.end_request(permits, token);
            self.apply_actions();
        } else {
            let event = Event::RequestEnded { permits: Box::new(permits), token };
            self.events.schedule_event(self.now + behavior.service_duration, event);
        }
    }

    /// Makes `request` wait for the function `index`, unless a wake budget refuses it.
    /// `build_wake` describes it as a trigger.
    pub fn wake_function(
        &mut self,
        index: usize,
        request: AdmittedRequest,
        build_wake: impl FnOnce(&AdmittedRequest) -> SimulatedWake,
    ) {
        if self.scheduler.would_trigger_start(index, self.now) {
            let function_key = self.admission.function_keys[index].function;
            let budgets = &self.admission.wake_budgets;
            if let Err(refusal) = budgets.check_budget(request.client.get_limit_key(), function_key)
            {
                self.report.record_outcome(&request.summary, Some(&refusal));
                return;
            }
        }
        let is_wake_abandoned = request.behavior.is_wake_abandoned;
        let wait_end = self.now + request.behavior.wake_wait.unwrap_or_default();
        let wake = build_wake(&request);
        let caller = self.waiters.insert(Waiter { request, wake });
        let waiter_id = self.scheduler.enqueue_waiter(index, caller, self.now);
        if is_wake_abandoned {
            self.events.schedule_event(wait_end, Event::WaitAbandoned { index, waiter_id });
        }
        self.apply_actions();
    }

    /// Gives `admitted` the credit for its reload after `delay`, when it gets the waiting page.
    pub fn schedule_waiting_page(&mut self, admitted: Admitted, delay: Duration) {
        self.events.schedule_event(self.now + delay, Event::WaitingPageSent(Box::new(admitted)));
    }

    pub fn is_waking(&self, index: usize) -> bool {
        self.scheduler.get_state(index, self.now) == LifecycleState::Waking
    }

    /// Stops the function `index` as crashed, if it is awake.
    pub fn crash_function(&mut self, index: usize) {
        self.scheduler.on_crashed(index, self.scheduler.get_generation(index), self.now);
        self.apply_actions();
    }

    /// Applies `event`, a start that begins now or a crash, to the simulated function.
    pub fn apply_live_event(&mut self, event: &LifecycleEvent) {
        let Some(&index) = self.index_by_id.get(&event.function) else { return };
        if event.kind == LifecycleEventKind::Crashed {
            self.crash_function(index);
            return;
        }
        let duration = convert_seconds(event.duration_ms / 1000.0).unwrap_or_default();
        let is_success = event.kind == LifecycleEventKind::Started;
        let function = &mut self.functions[index];
        if is_success {
            function.start_duration = duration;
        }
        // The measured outcome replaces the estimate from the trigger's line.
        if let Some(start) = &mut function.pending_start {
            self.events.cancel_event(start.end_event);
            let end_event = Event::StartEnded { index, is_success };
            start.end_event = self.events.schedule_event(self.now + duration, end_event);
        }
    }

    fn get_next_deadline(&self) -> Option<Duration> {
        match (self.events.get_next_time(), self.scheduler.get_next_deadline()) {
            (Some(event_time), Some(deadline)) => Some(event_time.min(deadline)),
            (event_time, deadline) => event_time.or(deadline),
        }
    }

    fn set_time(&mut self, time: Duration) {
        self.now = self.now.max(time);
        self.clock.set(self.now);
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::RequestEnded { permits, token } => self.end_request(*permits, token),
            Event::StartEnded { index, is_success: true } => {
                if let Some(start) = self.functions[index].pending_start.take() {
                    self.report.record_wake(index, start.wake);
                }
                self.scheduler.on_ready(index, self.now);
            }
            Event::StartEnded { index, is_success: false } => {
                self.scheduler.on_start_failed(index, self.now);
                self.stop_function(index);
            }
            Event::WaitingPageSent(admitted) => self.admission.record_waiting_page(&admitted),
            Event::WaitAbandoned { index, waiter_id } => {
                if let Some(caller) = self.scheduler.cancel_waiter(index, waiter_id) {
                    self.remove_waiter(caller, None);
                }
            }
        }
    }

    fn end_request(&mut self, permits: RequestPermits, token: Option<RequestToken>) {
        drop(permits);
        if let Some(token) = token {
            self.scheduler.end_request(token, self.now);
        }
    }

    fn apply_actions(&mut self) {
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Start { function, trigger } => self.start_function(function, trigger),
                Action::Stop { function, .. } => self.stop_function(function),
                Action::CheckBusy { .. } => unreachable!("replay does not enable busy checks"),
                Action::Admit { caller, token } => {
                    let waiter = self.waiters.remove(caller);
                    self.serve_request(waiter.request, Some(token));
                }
                Action::Refuse { caller, refusal } => self.remove_waiter(caller, Some(&refusal)),
            }
        }
    }

    /// Ends the request of `caller` without serving it.
    fn remove_waiter(&mut self, caller: usize, refusal: Option<&Refusal>) {
        let waiter = self.waiters.remove(caller);
        self.report.record_outcome(&waiter.request.summary, refusal);
    }

    /// Charges the wake budgets of the waiter `trigger`, and starts the function `index`.
    fn start_function(&mut self, index: usize, trigger: usize) {
        let Waiter { request, wake } = &mut self.waiters[trigger];
        let function_key = self.admission.function_keys[index].function;
        let budgets = &self.admission.wake_budgets;
        let charge = budgets.consume_budget(request.client.get_limit_key(), function_key);
        if let Err(refusal) = resolve_immediately(charge) {
            self.scheduler.on_start_rejected(index, refusal, self.now);
            return;
        }
        self.report.record_start(index, self.now);

        // The trigger's wait estimates the start. An abandoned wait is only a lower bound.
        let behavior = &request.behavior;
        let is_success = !behavior.has_failure(RefusalKind::WakeFailed);
        let function = &mut self.functions[index];
        let duration = match behavior.wake_wait {
            Some(wait) if behavior.is_wake_abandoned => wait.max(function.start_duration),
            // The live start began later, and must still be pending when its event arrives.
            Some(wait) if behavior.has_found_crash => wait + behavior.service_duration,
            Some(wait) => wait,
            None => function.start_duration,
        };
        if is_success {
            function.start_duration = duration;
        }
        let end_event = self
            .events
            .schedule_event(self.now + duration, Event::StartEnded { index, is_success });
        function.pending_start = Some(PendingStart { wake: std::mem::take(wake), end_event });
    }

    fn stop_function(&mut self, index: usize) {
        if let Some(start) = self.functions[index].pending_start.take() {
            self.events.cancel_event(start.end_event);
        }
        self.report.record_stop(index, self.now);
        self.scheduler.on_stopped(index, self.now);
    }
}

/// Returns the output of `future`, an admission decision.
pub fn resolve_immediately<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("a decision is pending only with a store, and replay has none")
}
