//! The scheduler's invariants under random requests, failures, reloads, adoptions and shutdowns,
//! on virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use wakegate::activator::scheduler::{
    Action, BusyReason, BusyReport, FunctionId, LifecycleTimeouts, RequestToken, Scheduler,
    StopReason, WaiterId,
};
use wakegate_limit::RefusalKind;

const FUNCTION_COUNT: usize = 5;
const WAKE_TIMEOUT: Duration = Duration::from_secs(8);
const STOP_GRACE: Duration = Duration::from_secs(3);
const MAX_EXIT_MILLIS: u64 = 6000;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

type CallerId = u32;

#[derive(Clone, Copy, Debug)]
enum Event {
    Request,
    Disconnect {
        function: FunctionId,
        caller: CallerId,
        waiter: WaiterId,
    },
    RequestEnded(RequestToken),
    /// Ignored if the instance with this generation is no longer starting.
    StartEnded(FunctionId, u64, StartResult),
    Crashed(FunctionId, u64),
    BusyChecked(FunctionId),
    Stopped(FunctionId),
    StopDeferred(FunctionId),
    /// Begins a reload that replaces one function.
    PrepareReload,
    CommitReload {
        index: usize,
        replacement: FunctionId,
    },
    Close,
    StopAll,
}

#[derive(Clone, Copy, Debug)]
enum StartResult {
    Ready,
    Failed,
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum InstanceState {
    Starting,
    Ready,
    Exiting,
}

/// The model of one version of a function.
#[derive(Default)]
struct FunctionModel {
    instance: Option<InstanceState>,
    retired_at: Option<Duration>,
    /// The earlier versions that have not been removed.
    predecessors: Vec<FunctionId>,
}

/// The scheduler's environment: clients, drivers and the server.
struct Simulation {
    scheduler: Scheduler<CallerId>,
    rng: fastrand::Rng,
    now: Duration,
    /// Keyed by due time and sequence number.
    events: BTreeMap<(Duration, u32), Event>,
    sequence_number: u32,
    max_awake: usize,
    functions: BTreeMap<FunctionId, FunctionModel>,
    /// The functions of the published config.
    routed_functions: Vec<FunctionId>,
    is_reloading: bool,
    is_closed: bool,
    is_stopping_all: bool,
    /// Each with its start time.
    in_flight_requests: Vec<(RequestToken, Duration)>,
    /// Each with the time at which it was enqueued.
    waiters: BTreeMap<CallerId, Duration>,
    outcomes: Vec<&'static str>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut simulation = Self {
            scheduler: Scheduler::default(),
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            events: BTreeMap::new(),
            sequence_number: 0,
            max_awake: 0,
            functions: BTreeMap::new(),
            routed_functions: Vec::new(),
            is_reloading: false,
            is_closed: false,
            is_stopping_all: false,
            in_flight_requests: Vec::new(),
            waiters: BTreeMap::new(),
            outcomes: Vec::new(),
        };
        simulation.randomize_capacity();
        for _ in 0..FUNCTION_COUNT {
            let function = simulation.add_function(None);
            simulation.routed_functions.push(function);
        }
        let duration_millis = 20_000 + seed * 2000;
        let event_counts =
            [(Event::Request, 200), (Event::PrepareReload, seed % 12), (Event::Close, seed % 2)];
        for (event, count) in event_counts {
            for _ in 0..count {
                simulation.schedule_event(duration_millis, event);
            }
        }
        simulation
    }

    /// Time advances only to the next event or deadline, so a missing deadline strands a waiter.
    fn run_to_completion(&mut self) {
        loop {
            while let Some(action) = self.scheduler.poll_action() {
                self.apply_action(action);
            }
            let event_time = self.events.keys().next().map(|&(time, _)| time);
            let deadline = self.scheduler.get_next_deadline();
            let Some(next_time) = event_time.into_iter().chain(deadline).min() else { return };
            self.now = self.now.max(next_time);
            if event_time == Some(next_time) {
                let (_, event) = self.events.pop_first().unwrap();
                self.handle_event(event);
            } else {
                self.scheduler.tick(self.now);
            }
        }
    }

    /// Schedules `event` after a random delay of at most `max_delay_millis`.
    fn schedule_event(&mut self, max_delay_millis: u64, event: Event) {
        self.sequence_number += 1;
        let delay = Duration::from_millis(self.rng.u64(0..=max_delay_millis));
        self.events.insert((self.now + delay, self.sequence_number), event);
    }

    fn randomize_capacity(&mut self) {
        self.max_awake = self.rng.usize(1..=FUNCTION_COUNT);
        self.scheduler.set_capacity(self.max_awake as u32, Duration::from_secs(self.rng.u64(0..3)));
    }

    /// Adds a function that replaces `predecessor`, and sometimes begins its adoption.
    fn add_function(&mut self, predecessor: Option<FunctionId>) -> FunctionId {
        let timeouts = LifecycleTimeouts {
            wake_timeout: WAKE_TIMEOUT,
            idle_timeout: Some(Duration::from_secs(self.rng.u64(1..20))),
            stop_grace: STOP_GRACE,
        };
        let function = self.scheduler.add_function(timeouts, predecessor);
        if self.rng.bool() {
            self.scheduler.enable_busy_checks(function);
        }
        let mut model = FunctionModel::default();
        if let Some(predecessor) = predecessor {
            model.predecessors.clone_from(&self.functions[&predecessor].predecessors);
            model.predecessors.push(predecessor);
        }
        if self.rng.u8(..3) == 0 {
            model.instance = Some(InstanceState::Starting);
            self.scheduler.begin_adoption(function, self.now);
            let result = if self.rng.bool() { StartResult::Ready } else { StartResult::Rejected };
            let generation = self.scheduler.get_generation(function);
            self.schedule_event(2000, Event::StartEnded(function, generation, result));
            self.outcomes.push("adoption");
        }
        self.functions.insert(function, model);
        function
    }

    /// Removes the retired functions that nothing references, so that their ids are reused.
    fn remove_unreferenced_functions(&mut self) {
        for function in self.functions.keys().copied().collect::<Vec<_>>() {
            let model = &self.functions[&function];
            if model.retired_at.is_none()
                || model.instance.is_some()
                || self.scheduler.get_load(function) != (0, 0)
            {
                continue;
            }
            self.functions.remove(&function);
            self.scheduler.remove_function(function);
            self.events.retain(|_, event| match *event {
                Event::StartEnded(target, ..)
                | Event::Crashed(target, _)
                | Event::BusyChecked(target)
                | Event::Disconnect { function: target, .. } => target != function,
                _ => true,
            });
            for model in self.functions.values_mut() {
                model.predecessors.retain(|&predecessor| predecessor != function);
            }
            self.outcomes.push("removal");
        }
    }

    fn set_instance(&mut self, function: FunctionId, state: Option<InstanceState>) {
        self.functions.get_mut(&function).unwrap().instance = state;
    }

    fn handle_event(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Request => self.send_request(),
            Event::Disconnect { function, caller, waiter } => {
                let expected = self.waiters.remove(&caller).map(|_| caller);
                assert_eq!(self.scheduler.cancel_waiter(function, waiter), expected);
            }
            Event::RequestEnded(token) => {
                let index = self.in_flight_requests.iter().position(|(other, _)| *other == token);
                self.in_flight_requests.remove(index.unwrap());
                self.scheduler.end_request(token, now);
            }
            Event::StartEnded(function, generation, result) => {
                if self.scheduler.get_generation(function) == generation
                    && self.functions[&function].instance == Some(InstanceState::Starting)
                {
                    self.end_start(function, generation, result);
                }
            }
            Event::Crashed(function, generation) => {
                self.scheduler.on_crashed(function, generation, now);
            }
            Event::BusyChecked(function) => {
                let mut report = None;
                if self.rng.u8(..3) == 0 {
                    report = Some(BusyReport {
                        reason: BusyReason::Cpu,
                        recheck_delay: Duration::from_secs(4),
                    });
                    self.outcomes.push("busy");
                }
                self.scheduler.on_busy_checked(function, report, now);
            }
            Event::StopDeferred(function) if !self.is_stopping_all => {
                self.set_instance(function, Some(InstanceState::Ready));
                self.scheduler.on_stop_deferred(function, now);
            }
            Event::Stopped(function) | Event::StopDeferred(function) => {
                self.set_instance(function, None);
                self.scheduler.on_stopped(function, now);
            }
            // The server runs one reload at a time, and cancels it at shutdown.
            Event::PrepareReload if self.is_reloading || self.is_closed => {}
            Event::CommitReload { .. } if self.is_closed => {}
            Event::PrepareReload => {
                self.is_reloading = true;
                self.remove_unreferenced_functions();
                let index = self.rng.usize(..FUNCTION_COUNT);
                let replacement = self.add_function(Some(self.routed_functions[index]));
                self.schedule_event(2000, Event::CommitReload { index, replacement });
            }
            Event::CommitReload { index, replacement } => {
                self.is_reloading = false;
                let retired = std::mem::replace(&mut self.routed_functions[index], replacement);
                self.functions.get_mut(&retired).unwrap().retired_at = Some(now);
                self.randomize_capacity();
                self.scheduler.retire_function(retired, DRAIN_TIMEOUT, now);
                self.scheduler.mark_replaced(retired);
                self.scheduler.tick(now);
            }
            Event::Close => {
                self.is_closed = true;
                self.scheduler.close(now);
                while let Some(action) = self.scheduler.poll_action() {
                    self.apply_action(action);
                }
                assert!(self.waiters.is_empty(), "a waiter remains after close");
                self.schedule_event(5000, Event::StopAll);
            }
            Event::StopAll => {
                self.is_stopping_all = true;
                self.scheduler.stop_all();
            }
        }
    }

    fn end_start(&mut self, function: FunctionId, generation: u64, result: StartResult) {
        match result {
            StartResult::Ready => {
                self.set_instance(function, Some(InstanceState::Ready));
                self.scheduler.on_ready(function, self.now);
                if self.rng.u8(..5) == 0 {
                    self.schedule_event(10_000, Event::Crashed(function, generation));
                }
            }
            StartResult::Failed => {
                self.set_instance(function, Some(InstanceState::Exiting));
                self.scheduler.on_start_failed(function, self.now);
                self.schedule_event(MAX_EXIT_MILLIS, Event::Stopped(function));
            }
            StartResult::Rejected => {
                self.set_instance(function, None);
                let refusal = RefusalKind::WakeBudget.into();
                self.scheduler.on_start_rejected(function, refusal, self.now);
            }
        }
    }

    fn send_request(&mut self) {
        let function = self.routed_functions[self.rng.usize(..FUNCTION_COUNT)];
        let is_no_wake = self.rng.u8(..4) == 0;
        if is_no_wake {
            if let Some(token) = self.scheduler.try_begin_request(function, true) {
                self.serve_request(token);
            }
            return;
        }
        self.sequence_number += 1;
        let caller = self.sequence_number;
        self.waiters.insert(caller, self.now);
        let waiter = self.scheduler.enqueue_waiter(function, caller, self.now);
        if self.rng.u8(..4) == 0 {
            self.schedule_event(5000, Event::Disconnect { function, caller, waiter });
        }
    }

    fn serve_request(&mut self, token: RequestToken) {
        assert!(!self.is_stopping_all, "a request was admitted after stop_all");
        let instance = self.functions[&token.function].instance;
        assert_eq!(instance, Some(InstanceState::Ready), "admitted without a ready instance");
        self.in_flight_requests.push((token, self.now));
        let max_duration_millis = if self.rng.u8(..20) == 0 { 20_000 } else { 500 };
        self.schedule_event(max_duration_millis, Event::RequestEnded(token));
    }

    fn apply_action(&mut self, action: Action<CallerId>) {
        match action {
            Action::Start { function, trigger } => self.start_instance(function, trigger),
            Action::Stop { function, reason } => self.stop_instance(function, reason),
            Action::CheckBusy { function } => {
                self.schedule_event(300, Event::BusyChecked(function))
            }
            Action::Admit { caller, token } => {
                self.complete_wait(caller);
                self.serve_request(token);
                self.outcomes.push("admission");
            }
            Action::Refuse { caller, refusal } => {
                self.complete_wait(caller);
                self.outcomes.push(refusal.kind().name());
            }
        }
    }

    fn start_instance(&mut self, function: FunctionId, trigger: CallerId) {
        assert!(!self.is_closed, "a function was started after close");
        assert!(self.waiters.contains_key(&trigger), "the trigger is not waiting");
        assert_eq!(self.functions[&function].instance, None, "a function has two instances");
        let instances = self.functions.values().filter(|model| model.instance.is_some());
        assert!(instances.count() < self.max_awake, "a start exceeds max_awake");
        for predecessor in &self.functions[&function].predecessors {
            let FunctionModel { instance, retired_at, .. } = self.functions[predecessor];
            let is_handover_expired =
                retired_at.is_some_and(|retired_at| self.now >= retired_at + HANDOVER_TIMEOUT);
            assert!(
                instance.is_none() || is_handover_expired,
                "started before the handover, while a predecessor is {instance:?}"
            );
        }
        self.set_instance(function, Some(InstanceState::Starting));
        self.outcomes.push("start");
        let (max_delay_millis, result) = match self.rng.u8(..10) {
            0 => (3000, StartResult::Failed),
            1 => (50, StartResult::Rejected),
            // The start hangs until `wake_timeout`.
            2 => return,
            _ => (3000, StartResult::Ready),
        };
        let generation = self.scheduler.get_generation(function);
        self.schedule_event(max_delay_millis, Event::StartEnded(function, generation, result));
    }

    fn stop_instance(&mut self, function: FunctionId, reason: StopReason) {
        let instance = self.functions[&function].instance;
        let is_running = matches!(instance, Some(InstanceState::Starting | InstanceState::Ready));
        assert!(is_running, "stop for {reason:?} of an instance that is {instance:?}");
        let generation = self.scheduler.get_generation(function);
        let interrupts_request = self.in_flight_requests.iter().any(|(token, started_at)| {
            token.function == function
                && token.generation == generation
                && (!token.is_no_wake || self.now < *started_at + STOP_GRACE)
        });
        let retired_at = self.functions[&function].retired_at;
        let is_drain_expired =
            retired_at.is_some_and(|retired_at| self.now >= retired_at + DRAIN_TIMEOUT);
        assert!(
            !interrupts_request
                || is_drain_expired
                || reason == StopReason::Crashed
                || self.is_stopping_all,
            "stop for {reason:?} interrupts a request"
        );
        self.set_instance(function, Some(InstanceState::Exiting));
        if reason == StopReason::Idle && self.rng.u8(..10) == 0 {
            self.schedule_event(50, Event::StopDeferred(function));
        } else {
            self.schedule_event(MAX_EXIT_MILLIS, Event::Stopped(function));
        }
        self.outcomes.push(reason.as_str());
    }

    /// Each caller completes once. The longest wait spans a stop or an adoption, the wait for
    /// capacity, the rejected starts of earlier callers, and its own start.
    fn complete_wait(&mut self, caller: CallerId) {
        let enqueued_at = self.waiters.remove(&caller).expect("a waiter was completed twice");
        let wait_duration = self.now - enqueued_at;
        let max_wait = Duration::from_millis(MAX_EXIT_MILLIS + 500) + 2 * WAKE_TIMEOUT;
        assert!(wait_duration <= max_wait, "a caller waited {wait_duration:?}");
    }
}

#[test]
fn scheduler_invariants_hold_for_random_events() {
    let mut outcome_counts = BTreeMap::<&str, u32>::new();
    for seed in 0..400 {
        let mut simulation = Simulation::new(seed);
        simulation.run_to_completion();
        assert!(simulation.waiters.is_empty(), "seed {seed}: a waiter was never completed");
        let is_all_asleep = simulation.functions.values().all(|model| model.instance.is_none());
        assert!(is_all_asleep, "seed {seed}: an instance was never stopped");
        for outcome in simulation.outcomes {
            *outcome_counts.entry(outcome).or_default() += 1;
        }
    }

    let stop_reasons = [
        StopReason::Idle,
        StopReason::Evicted,
        StopReason::Replaced,
        StopReason::StartFailed,
        StopReason::Crashed,
        StopReason::Shutdown,
    ];
    let other_outcomes = [
        "start",
        "busy",
        "adoption",
        "removal",
        "admission",
        "overloaded",
        "wake-failed",
        "wake-budget",
    ];
    for outcome in stop_reasons.map(StopReason::as_str).into_iter().chain(other_outcomes) {
        let count = outcome_counts.get(outcome).copied().unwrap_or(0);
        assert!(count > 50, "too few cases of {outcome:?}: {outcome_counts:?}");
    }
}
