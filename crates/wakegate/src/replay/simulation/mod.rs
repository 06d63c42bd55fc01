//! A discrete-event simulation of the gateway. It replaces the sockets and the drivers; every
//! decision is made by the code that the live gateway runs.
//!
//! This file corresponds to `pipeline`, and `activation` to `activator`.

mod activation;
mod event_queue;
mod headers;
mod passes;
mod request;

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use wakegate_limit::internal::TimeSource;
use wakegate_limit::{ManualClock, Refusal, RefusalKind};

use super::client::{ClientResolver, format_client};
use super::input::{LogEntry, LogRecord, RequestStage, TextFields};
use super::report::{Report, SimulatedWake};
use super::report_builder::{ReportBuilder, RequestSummary};
use super::sessions::InferredPass;
use super::suggest::Estimators;
use crate::activator::wake_policy::{WakeDecision, decide_wake, is_no_wake_request};
use crate::admission::rate_limit::RateLimitService;
use crate::admission::{
    AdmissionController, AdmissionMetadata, Admitted, Client, RequestAttributes,
};
use crate::config::Config;
use crate::routing::{FunctionIndex, RouteMatch, Router};
use crate::telemetry::truncate_for_log;
use crate::wake_pass::PassKind;
use activation::{SimulatedActivator, resolve_immediately};
use headers::LoggedHeaders;
use passes::PassSelector;
use request::{AdmittedRequest, RecordedBehavior, build_key_headers, get_live_refusal};

pub struct Simulation {
    config: Arc<Config>,
    client_resolver: ClientResolver,
    router: Router,
    admission: Arc<AdmissionController>,
    activator: SimulatedActivator,
    estimators: Option<Estimators>,
    pass_selector: PassSelector,
    last_request_time: Duration,
}

impl Simulation {
    /// If `suggest` is set, the report also has suggested limits.
    pub fn new(config: Arc<Config>, suggest: bool) -> Self {
        let clock = ManualClock::new();
        let rate_limiter = RateLimitService::new(TimeSource::from_clock(clock.clone()), None);
        let admission = Arc::new(AdmissionController::new(
            config.clone(),
            Arc::new(rate_limiter),
            Arc::default(),
            None,
        ));
        let report = ReportBuilder::new(config.clone());
        Self {
            client_resolver: ClientResolver::new(&config),
            router: Router::new(&config.functions),
            activator: SimulatedActivator::new(&config, admission.clone(), clock, report),
            admission,
            estimators: suggest.then(|| Estimators::new(config.functions.len())),
            pass_selector: PassSelector::new(config.functions.len()),
            last_request_time: Duration::ZERO,
            config,
        }
    }

    /// Advances the clock to the time of `record`, and applies it. Records must be in time order.
    /// `inferred_pass` applies if the record does not show its pass.
    pub fn apply_record(&mut self, record: &LogRecord, inferred_pass: InferredPass) {
        let now = record.get_time();
        self.activator.advance_to(now);
        match record {
            LogRecord::Request(entry) => {
                self.last_request_time = now;
                self.handle_request(entry, inferred_pass);
            }
            LogRecord::Lifecycle { event, .. } => self.activator.apply_live_event(event),
        }
    }

    pub fn get_pass_selector(&self) -> &PassSelector {
        &self.pass_selector
    }

    /// Completes the pending starts, and builds the report.
    pub fn finish(self) -> Report {
        let end_time = self.last_request_time;
        let mut report = self.activator.finish().build_report(end_time);
        report.suggestion = self.estimators.map(|estimators| estimators.build_suggestion(end_time));
        report.is_estimate = self.pass_selector.is_estimate();
        report.notes.splice(0..0, self.pass_selector.build_notes(&self.config));
        report
    }

    /// Routes and admits `entry`, and forwards it if it is admitted.
    fn handle_request(&mut self, entry: &LogEntry, inferred_pass: InferredPass) {
        let text = entry.text.unpack();
        let client = self.client_resolver.resolve_client(entry, &text);
        self.activator.report.record_request(entry, &text, &client);

        let native = entry.native.as_deref();
        let stage = native.map_or(RequestStage::Admission, |native| native.stage);
        let route = match stage {
            RequestStage::Unparsable => None,
            _ => self.find_route(entry, &text, &client),
        };
        let mut summary = RequestSummary {
            time: self.last_request_time,
            client_key: client.key,
            client_name: text.client_name.into(),
            token_name: None,
            function_index: route.map(|route| route.function.as_usize()),
        };
        if stage != RequestStage::Admission {
            let refusal = get_live_refusal(entry).map(Refusal::from);
            self.activator.report.record_outcome(&summary, refusal.as_ref());
            return;
        }
        if let Some(estimators) = &mut self.estimators {
            estimators.limits.record_request(&client, entry);
        }

        let mut pass = None;
        if let Some(index) = summary.function_index {
            let wake_on = self.config.functions[index].get_wake_on();
            pass = self.pass_selector.select_pass(entry, &text, index, wake_on, inferred_pass);
        }
        let mut metadata = AdmissionMetadata::default();
        let result = self.admit_request(entry, &text, client, route, pass, &mut metadata);
        for refusal in &metadata.dry_run_refusals {
            self.activator.report.record_dry_run_refusal(refusal);
        }
        // An assumed token has no name.
        summary.token_name = metadata.token_name.filter(|name| !name.is_empty());
        match result {
            Ok(mut admitted) => {
                let behavior = RecordedBehavior::new(entry, &admitted);
                let permits = std::mem::take(&mut admitted.permits);
                let request = AdmittedRequest { summary, client, permits, behavior };
                let needs_pass = self.forward_request(request, &admitted, entry);
                if needs_pass && admitted.is_navigation {
                    self.admission.record_waiting_page(&admitted);
                } else if native.is_some_and(|native| native.has_waiting_page) {
                    let delay = entry.duration.unwrap_or_default();
                    self.activator.schedule_waiting_page(admitted, delay);
                }
            }
            Err(refusal) => self.activator.report.record_outcome(&summary, Some(&refusal)),
        }
    }

    /// Applies admission control to `entry`, whose fields are `text`, and records the details in
    /// `metadata`.
    fn admit_request(
        &mut self,
        entry: &LogEntry,
        text: &TextFields<'_>,
        client: Client,
        route: Option<RouteMatch>,
        pass: Option<PassKind>,
        metadata: &mut AdmissionMetadata,
    ) -> Result<Admitted, Refusal> {
        let logged_headers = LoggedHeaders::new(&self.config, entry, client.key);
        let mut attributes = RequestAttributes {
            client,
            route,
            // The parser has validated the method.
            method: &Method::from_bytes(text.method.as_bytes()).unwrap_or_default(),
            host: Some(text.host),
            is_navigation: false,
            preflight_method: None,
            pass,
            path: text.path,
            user_agent: text.user_agent.as_bytes(),
            headers: &build_key_headers(entry),
            recorded_headers: Some(&logged_headers),
            content_length: entry.request_bytes.unwrap_or(0),
            is_upgrade: entry.status == Some(101),
            is_grpc: false,
            is_malformed: false,
        };
        let preflight_method;
        if let Some(native) = &entry.native {
            preflight_method = native.preflight_method.as_ref().and_then(|name| name.parse().ok());
            attributes.preflight_method = preflight_method.as_ref();
            attributes.is_navigation = native.is_navigation;
            attributes.is_upgrade = native.is_upgrade;
            attributes.is_grpc = native.is_grpc;
            attributes.is_malformed = native.is_malformed;
            if native.is_chunked {
                attributes.content_length = 0;
            }
        }
        let result = resolve_immediately(self.admission.admit_request(&attributes, metadata));
        let missing_fields = &mut self.activator.report.missing_fields;
        missing_fields.header_conditions += u64::from(logged_headers.has_assumed_condition());
        missing_fields.token += u64::from(logged_headers.has_assumed_token());
        result
    }

    /// A config with one function gets every request, because many formats have no host. The
    /// exception is a request that the live gateway could not route either.
    fn find_route(
        &self,
        entry: &LogEntry,
        text: &TextFields<'_>,
        client: &Client,
    ) -> Option<RouteMatch> {
        let host = if text.host.is_empty() { None } else { Some(text.host) };
        let route = self.router.find_route(host, text.path, client.is_internal);
        if route.is_none()
            && self.config.functions.len() == 1
            && get_live_refusal(entry) != Some(RefusalKind::NotFound)
        {
            return Some(RouteMatch { function: FunctionIndex::new(0), stripped_segment_count: 0 });
        }
        route
    }

    /// Serves `request` if its function is awake, and applies the wake policy otherwise. Returns
    /// whether it was refused for lack of a pass.
    fn forward_request(
        &mut self,
        request: AdmittedRequest,
        admitted: &Admitted,
        entry: &LogEntry,
    ) -> bool {
        let index = admitted.route.function.as_usize();
        let function = &self.config.functions[index];
        let behavior = &request.behavior;
        if behavior.has_failure(RefusalKind::StoreUnavailable) {
            self.activator.report.record_outcome(&request.summary, behavior.failure.as_ref());
            return false;
        }
        let is_no_wake = is_no_wake_request(admitted);
        if let Some(estimators) = &mut self.estimators
            && !is_no_wake
        {
            let now = request.summary.time;
            estimators.idle_timeout.record_activity(index, now, behavior.service_duration);
        }
        if !function.can_sleep() {
            self.activator.serve_request(request, None);
            return false;
        }
        if behavior.has_found_crash {
            self.activator.crash_function(index);
        }
        if let Some(token) = self.activator.try_begin_request(index, is_no_wake) {
            self.activator.serve_request(request, Some(token));
            return false;
        }

        let decision = decide_wake(admitted, function);
        if decision == WakeDecision::RequirePass && !self.activator.is_waking(index) {
            self.activator.report.record_prevented_wake(index);
        }
        let report = &mut self.activator.report;
        match decision {
            WakeDecision::StayAsleep { rule } => {
                let refusal = self.admission.build_asleep_refusal(rule);
                report.record_outcome(&request.summary, Some(&refusal));
            }
            WakeDecision::RequirePass => {
                report.record_outcome(&request.summary, Some(&RefusalKind::Asleep.into()));
            }
            WakeDecision::AnswerPreflight => report.record_outcome(&request.summary, None),
            WakeDecision::Wake { buffers_body, dry_run_rule } => {
                if let Some(rule) = dry_run_rule {
                    report.record_dry_run_refusal(&self.admission.build_asleep_refusal(rule));
                }
                if buffers_body && behavior.fails_during_buffering {
                    report.record_outcome(&request.summary, behavior.failure.as_ref());
                } else {
                    self.activator
                        .wake_function(index, request, |request| build_wake(request, entry));
                }
            }
        }
        decision == WakeDecision::RequirePass
    }
}

/// Builds the record of a wake that `request`, which was logged as `entry`, triggers.
fn build_wake(request: &AdmittedRequest, entry: &LogEntry) -> SimulatedWake {
    let text = entry.text.unpack();
    SimulatedWake {
        client: format_client(&request.client, entry),
        token: request.summary.token_name.as_deref().map(Into::into),
        method: truncate_for_log(text.method.as_bytes()),
        path: truncate_for_log(text.path.as_bytes()),
        user_agent: truncate_for_log(text.user_agent.as_bytes()),
        ..SimulatedWake::default()
    }
}
