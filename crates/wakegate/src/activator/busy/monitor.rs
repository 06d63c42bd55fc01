//! Answers the scheduler's busy checks, from `busy_cpu` and `busy_command`.
//!
//! CPU time is sampled during the end of the idle period, so that a check need not wait for it.

use std::convert::Infallible;
use std::time::Duration;

use rustix::process::Pid;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::cpu_window::{CpuSample, CpuWindow};
use crate::activator::process::{
    CommandError, ProcessSelector, ProcessTable, find_listening_processes, run_command,
    substitute_port,
};
use crate::activator::scheduler::{BusyReason, BusyReport, FunctionId, IdlePeriod};
use crate::activator::shared_function::SharedFunction;
use crate::config::{self, UpstreamAddress};
use crate::runtime::clock::SYSTEM_CLOCK;

/// The CPU window is `idle_timeout`, up to this.
const MAX_WINDOW: Duration = Duration::from_secs(10);
/// A check measures for this long if the samples cover less, as for an eviction.
const MIN_WINDOW: Duration = Duration::from_millis(150);
const SAMPLES_PER_WINDOW: u32 = 40;
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// A busy function is checked again after `idle_timeout`, up to this.
const MAX_RECHECK_DELAY: Duration = Duration::from_secs(60);
const BUSY_COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
/// The exit code with which `busy_command` reports an idle function, as `test` and `pgrep` do.
const NOT_BUSY_EXIT_CODE: i32 = 1;

/// Checks one awake instance of `function`.
pub(in crate::activator) struct BusyMonitor<'a> {
    function: &'a SharedFunction,
    id: FunctionId,
    address: &'a UpstreamAddress,
    /// The processes that the driver knows.
    selector: ProcessSelector,
    /// The processes that listen on `address`, as of the start of `window`.
    listener_ids: Vec<Pid>,
    window: CpuWindow,
    /// The first and the latest check of the idle period that found `busy_cpu` exceeded.
    cpu_busy_period: Option<(Duration, Duration)>,
}

impl<'a> BusyMonitor<'a> {
    /// Creates the monitor of the instance at `address`, whose processes `selector` selects.
    pub fn new(
        function: &'a SharedFunction,
        id: FunctionId,
        address: &'a UpstreamAddress,
        selector: ProcessSelector,
    ) -> Self {
        let window = CpuWindow::default();
        Self {
            function,
            id,
            address,
            selector,
            listener_ids: Vec::new(),
            window,
            cpu_busy_period: None,
        }
    }

    /// Samples CPU time and answers checks, until the future is dropped.
    pub async fn answer_checks(&mut self) -> Infallible {
        let function = self.function;
        let id = self.id;
        if self.listener_ids.is_empty() {
            self.update_listener_ids().await;
        }
        loop {
            let config = function.context.load_config();
            if function.dispatcher.with_scheduler(|scheduler| scheduler.is_busy_check_pending(id)) {
                let report = self.check_instance(&config).await;
                function
                    .dispatcher
                    .dispatch_event(|scheduler, now| scheduler.on_busy_checked(id, report, now));
                continue;
            }
            let delay = self.sample_if_due(&config).await;
            let _ = timeout(delay, function.busy_check_requested.notified()).await;
        }
    }

    /// Takes a sample if the next check will use it. Returns the delay until the next call.
    async fn sample_if_due(&mut self, config: &config::Function) -> Duration {
        if config.busy_cpu.as_cores() == 0.0 {
            return MAX_WINDOW;
        }
        let window = get_window(config);
        let interval = (window / SAMPLES_PER_WINDOW).max(MIN_SAMPLE_INTERVAL);
        let now = SYSTEM_CLOCK.now();
        let Some(period) = self.discard_stale_state(config, now) else {
            let idle_timeout = config.get_idle_timeout().unwrap_or(Duration::MAX);
            return idle_timeout.saturating_sub(window).clamp(interval, MAX_WINDOW);
        };
        // An eviction repeats its check, and a short window would mistake a pause for the end.
        let is_recently_busy =
            self.cpu_busy_period.is_some_and(|(_, latest)| now < latest + window);
        let window_start = period.check_at.unwrap_or(Duration::MAX).saturating_sub(window);
        // Without the first interval, a function under load is not sampled between its requests.
        let first_sample_at = window_start.max(period.started_at + interval);
        if now < first_sample_at && !is_recently_busy {
            return (first_sample_at - now).min(MAX_WINDOW);
        }
        if self.window.is_empty() {
            self.update_listener_ids().await;
        }
        self.take_sample().await;
        interval
    }

    /// Discards what precedes the window or the idle period. Returns the idle period, or `None`
    /// while requests keep the function awake.
    fn discard_stale_state(
        &mut self,
        config: &config::Function,
        now: Duration,
    ) -> Option<IdlePeriod> {
        let dispatcher = &self.function.dispatcher;
        let Some(period) =
            dispatcher.with_scheduler(|scheduler| scheduler.get_idle_period(self.id))
        else {
            self.window = CpuWindow::default();
            return None;
        };
        let window = get_window(config).max(2 * MIN_WINDOW);
        self.window.discard_before(period.started_at.max(now.saturating_sub(window)));
        self.cpu_busy_period.take_if(|(first, _)| *first < period.started_at);
        Some(period)
    }

    /// Finds the processes of a backend that the gateway is not the parent of. This is too slow to
    /// be part of a check.
    async fn update_listener_ids(&mut self) {
        if !self.selector.roots.is_empty()
            || self.function.context.load_config().busy_cpu.as_cores() == 0.0
        {
            return;
        }
        let address = self.address.clone();
        let listener_ids = spawn_blocking(move || find_listening_processes(&address)).await;
        self.listener_ids = listener_ids.unwrap_or_default();
    }

    async fn take_sample(&mut self) {
        let mut selector = self.selector.clone();
        selector.roots.extend(&self.listener_ids);
        let mut usage = (Duration::ZERO, false);
        if !selector.roots.is_empty() || selector.group_id.is_some() {
            let read_usage = move || {
                let table = ProcessTable::read();
                (table.get_cpu_time(&selector), table.has_runnable_process(&selector))
            };
            usage = spawn_blocking(read_usage).await.unwrap_or_default();
        }
        let (cpu_time, is_runnable) = usage;
        let serving_time = self.function.serving_meter.get_total();
        self.window.push_sample(CpuSample {
            time: SYSTEM_CLOCK.now(),
            cpu_time,
            is_runnable,
            serving_time,
        });
    }

    /// Returns why the instance is busy, or `None` if it can be stopped.
    async fn check_instance(&mut self, config: &config::Function) -> Option<BusyReport> {
        let recheck_delay =
            config.get_idle_timeout().unwrap_or(Duration::MAX).min(MAX_RECHECK_DELAY);
        if let Some(remaining) = self.check_cpu(config).await {
            let recheck_delay = recheck_delay.min(remaining);
            return Some(BusyReport { reason: BusyReason::Cpu, recheck_delay });
        }
        if self.run_busy_command(config).await {
            return Some(BusyReport { reason: BusyReason::Command, recheck_delay });
        }
        None
    }

    /// If the instance uses more than `busy_cpu`, returns what remains of `busy_timeout`.
    async fn check_cpu(&mut self, config: &config::Function) -> Option<Duration> {
        let threshold = config.busy_cpu.as_cores();
        if threshold == 0.0 {
            return None;
        }
        self.discard_stale_state(config, SYSTEM_CLOCK.now())?;
        self.take_sample().await;
        if self.window.get_duration() < MIN_WINDOW {
            sleep(MIN_WINDOW - self.window.get_duration()).await;
            self.take_sample().await;
        }
        let cores = self.window.estimate_cores();
        if cores <= threshold {
            return None;
        }
        let function = &*self.function.context.function_name;
        let now = SYSTEM_CLOCK.now();
        let first_busy_at = self.cpu_busy_period.map_or(now, |(first, _)| first);
        if self.cpu_busy_period.replace((first_busy_at, now)).is_none() {
            tracing::info!(function, "staying awake: using {cores:.2} cores, busy_cpu={threshold}");
        }
        let busy_timeout = config.busy_timeout;
        let remaining = busy_timeout.as_duration().checked_sub(now - first_busy_at);
        if remaining.is_none() {
            tracing::warn!(
                function,
                "still using {cores:.2} cores after busy_timeout={busy_timeout}"
            );
        }
        remaining
    }

    /// Whether `busy_command` is set and exits with status 0.
    async fn run_busy_command(&self, config: &config::Function) -> bool {
        let Some(argv) = &config.busy_command else { return false };
        let argv = match self.address {
            UpstreamAddress::Tcp { port, .. } => substitute_port(argv, *port),
            UpstreamAddress::Unix(_) => argv.clone(),
        };
        let options = self.function.context.build_spawn_options();
        match run_command(&argv, &options, BUSY_COMMAND_TIMEOUT).await {
            Ok(_) => true,
            Err(CommandError::Exit { status, last_line })
                if status.code() == Some(NOT_BUSY_EXIT_CODE) && last_line.is_empty() =>
            {
                false
            }
            Err(error) => {
                let function = &*options.function_name;
                tracing::warn!(
                    function,
                    "treating the function as not busy: `busy_command` {error}"
                );
                false
            }
        }
    }
}

fn get_window(config: &config::Function) -> Duration {
    config.get_idle_timeout().unwrap_or(Duration::MAX).min(MAX_WINDOW)
}
