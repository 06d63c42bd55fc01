//! Wakes the function if necessary, and sends it the request.

use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use http::{Request, Response, StatusCode};
use http_body::Body;
use wakegate_limit::RefusalKind;

use super::context::RequestContext;
use super::grpc::{get_grpc_timeout, set_grpc_timeout};
use super::headers::{get_user_agent, prepare_response_head};
use super::local_reply::LocalReply;
use super::preflight::build_preflight_response;
use super::progress::RequestProgress;
use super::request_buffer::buffer_body;
use super::waiting_page::WaitingPageMode;
use crate::activator::scheduler::LifecycleState;
use crate::activator::wake_policy::{
    WakeDecision, counts_as_activity, decide_wake, is_no_wake_request,
};
use crate::activator::{ActivityGuard, WakeRequest};
use crate::admission::Admitted;
use crate::config::WakeOn;
use crate::downstream::Peer;
use crate::runtime::DeadlineTimer;
use crate::runtime::clock::MonotonicTime;
use crate::state::ConfigSnapshot;
use crate::telemetry::WakeTrigger;
use crate::upstream::{ConnectionAffinity, ProxyError, RequestBody, UpstreamBody};
use crate::wake_pass::{PassKind, WakePass};

/// How long a navigation waits for a wake before it gets the waiting page.
const WAITING_PAGE_DELAY: Duration = Duration::from_secs(1);
/// The delay instead for a navigation that directly follows the issue of its pass. The browser
/// still shows the page that obtained the pass, and without JavaScript a refresh loses the fragment.
const WAITING_PAGE_DELAY_AFTER_PASS: Duration = Duration::from_secs(30);
const MAX_NEW_PASS_AGE: Duration = Duration::from_secs(5);

/// Forwards one admitted request.
pub struct Forwarder<'a> {
    pub snapshot: &'a ConfigSnapshot,
    pub peer: &'a Peer,
    pub admitted: &'a Admitted,
    pub context: &'a mut RequestContext,
    pub timer: &'a mut DeadlineTimer,
    /// Whether the request asks the upstream to switch protocols.
    pub is_upgrade: bool,
    pub pass: Option<WakePass>,
    /// Whether the request arrived over HTTP/2.
    pub is_multiplexed: bool,
}

/// Reports the function as unresponsive if the request is cancelled before its response head.
struct ReportOnDrop<'a>(&'a ActivityGuard);

impl Forwarder<'_> {
    /// Sends `request`, and returns the response with the guard that keeps the function awake.
    ///
    /// If the function has exited unnoticed, no byte of the request was sent, so the function is
    /// restarted once.
    pub async fn forward_request(
        mut self,
        mut request: Box<Request<RequestBody>>,
    ) -> Result<(Response<UpstreamBody>, ActivityGuard), LocalReply> {
        let function = &self.snapshot.functions[self.admitted.route.function];
        let mut can_restart = true;
        loop {
            let mut activity = match function.try_begin_request(is_no_wake_request(self.admitted)) {
                Some(activity) => activity,
                None => Box::pin(self.activate_function(&mut request)).await?,
            };
            let (error, unsent_request) = match activity.get_upstream() {
                None => (ProxyError::not_running(), Some(request)),
                Some(upstream) => {
                    let affinity = ConnectionAffinity {
                        storage: &self.peer.extensions,
                        client: self.context.client.address,
                        is_multiplexed: self.is_multiplexed,
                    };
                    let reporter = ReportOnDrop(&activity);
                    let result =
                        self.wait_for_response(pin!(upstream.send(request, affinity))).await;
                    std::mem::forget(reporter);
                    match result {
                        Ok(response) => return self.check_upgrade(response, activity),
                        Err(mut error) => {
                            let unsent_request = error.take_unsent_request().map(Box::new);
                            (error, unsent_request)
                        }
                    }
                }
            };
            let refusal_kind = error.to_refusal().kind();
            if refusal_kind == RefusalKind::GatewayTimeout {
                activity.report_unresponsive();
            }
            if !counts_as_activity(Some(refusal_kind)) {
                activity.exclude_from_activity();
            }
            match unsent_request {
                Some(unsent) if activity.report_unreachable() && can_restart => request = unsent,
                _ => return Err(LocalReply::ProxyError(Box::new(error))),
            }
            can_restart = false;
            self.context.has_found_crash = true;
        }
    }

    /// Returns `response` and `activity`, unless the request avoided a rule as an upgrade and the
    /// function answered it as an ordinary request.
    fn check_upgrade(
        &self,
        response: Response<UpstreamBody>,
        mut activity: ActivityGuard,
    ) -> Result<(Response<UpstreamBody>, ActivityGuard), LocalReply> {
        if let Some(rule) = self.admitted.non_upgrade_rule
            && response.status() != StatusCode::SWITCHING_PROTOCOLS
        {
            activity.exclude_from_activity();
            let refusal = self.snapshot.admission.build_declined_upgrade_refusal(rule);
            return Err(LocalReply::Refusal(refusal));
        }
        Ok((response, activity))
    }

    /// Waits for `response_future`, and rewrites the response head for the client.
    ///
    /// `timeouts.response` starts when the request body is fully sent or the upstream stops reading
    /// it.
    async fn wait_for_response(
        &mut self,
        mut response_future: std::pin::Pin<
            &mut impl Future<Output = Result<Response<UpstreamBody>, ProxyError>>,
        >,
    ) -> Result<Response<UpstreamBody>, ProxyError> {
        let timeout = self.snapshot.config.timeouts.response.as_duration();
        let progress = self.context.progress.as_deref();
        let sent_at = MonotonicTime::now();
        let result = std::future::poll_fn(|cx| {
            if let Poll::Ready(result) = response_future.as_mut().poll(cx) {
                return Poll::Ready(result);
            }
            let timeout_start = progress.map_or(sent_at, |progress| {
                progress.get_response_timeout_start(MonotonicTime::now()).max(sent_at)
            });
            let expired = self.timer.poll_until(timeout_start + timeout, cx);
            expired.map(|()| Err(ProxyError::timeout("timeouts.response", timeout)))
        })
        .await;

        // A failed request body is the cause of whatever followed it.
        if let Some(refusal) = progress.and_then(RequestProgress::get_failure) {
            return Err(ProxyError::from_request_body(refusal));
        }
        let mut response = result?;
        prepare_response_head(&mut response, self.is_upgrade)?;
        Ok(response)
    }

    /// Applies the wake policy to `request`, whose function is not awake, and waits for the wake.
    async fn activate_function(
        &mut self,
        request: &mut Request<RequestBody>,
    ) -> Result<ActivityGuard, LocalReply> {
        let function_index = self.admitted.route.function;
        let function = &self.snapshot.functions[function_index];
        let config = &self.snapshot.config.functions[function_index];
        let admission = &self.snapshot.admission;
        let (buffers_body, dry_run_rule) = match decide_wake(self.admitted, config) {
            WakeDecision::StayAsleep { rule } => return Err(LocalReply::Asleep(rule)),
            WakeDecision::RequirePass => return Err(self.require_pass()),
            WakeDecision::AnswerPreflight => {
                return Err(LocalReply::Response(Box::new(build_preflight_response(
                    request.headers(),
                ))));
            }
            WakeDecision::Wake { buffers_body, dry_run_rule } => (buffers_body, dry_run_rule),
        };
        if let Some(rule) = dry_run_rule {
            self.context.metadata.dry_run_refusals.push(admission.build_asleep_refusal(rule));
        }

        let client = self.context.client;
        if buffers_body
            && request.body().size_hint().exact().is_none()
            && let Some(progress) = &self.context.progress
        {
            let body = std::mem::take(request.body_mut());
            let pool = &self.snapshot.shared.request_buffers;
            let result =
                buffer_body(body, pool, client.get_limit_key(), || function.is_awake()).await;
            *request.body_mut() = result.map_err(LocalReply::Refusal)?;
            progress.pause_upload();
            // The request may have been preempted as the buffering timed out.
            if let Some(refusal) = progress.get_failure() {
                return Err(LocalReply::Refusal(refusal));
            }
        }

        let user_agent = get_user_agent(request.headers());
        let mut trigger = WakeTrigger::new(
            client.address,
            request.method().as_str(),
            self.context.get_uri().path(),
            user_agent,
        );
        trigger.token = self.context.metadata.token_name.as_deref().map(Into::into);
        let wake = function.wake(WakeRequest {
            trigger,
            budgets: admission.wake_budgets.clone(),
            client: client.get_limit_key(),
            function_key: admission.function_keys[function_index].function,
        });
        self.context.is_waiting_for_wake = true;
        let wait_start = Instant::now();
        let mut max_wait = None;
        let is_grpc = self.context.response_format.has_grpc_status();
        if is_grpc {
            max_wait = get_grpc_timeout(request.headers());
        } else if config.waiting_page && self.admitted.is_navigation {
            max_wait = Some(self.get_waiting_page_delay());
        }
        let result = match max_wait {
            Some(max_wait) => tokio::time::timeout(max_wait, wake).await.ok(),
            None => Some(wake.await),
        };
        let wake_wait = wait_start.elapsed();
        self.context.wake_wait = Some(wake_wait);
        self.context.is_waiting_for_wake = result.is_none();
        let Some(result) = result else {
            if is_grpc {
                return Err(LocalReply::Refusal(RefusalKind::DeadlineExceeded.into()));
            }
            admission.record_waiting_page(self.admitted);
            return Err(LocalReply::WaitingPage(WaitingPageMode::Waking));
        };
        let activity = result.map_err(LocalReply::Refusal)?;
        if is_grpc && let Some(grpc_timeout) = max_wait {
            if wake_wait >= grpc_timeout {
                return Err(LocalReply::Refusal(RefusalKind::DeadlineExceeded.into()));
            }
            set_grpc_timeout(request.headers_mut(), grpc_timeout - wake_wait);
        }
        Ok(activity)
    }

    /// The reply to a request that `wake_on` does not allow to wake its function.
    fn require_pass(&self) -> LocalReply {
        let function = &self.snapshot.functions[self.admitted.route.function];
        if !matches!(function.get_status(), Some((LifecycleState::Waking, ..))) {
            function.stats.record_prevented_wake();
        }
        if !self.admitted.is_navigation {
            return LocalReply::Refusal(RefusalKind::Asleep.into());
        }
        self.snapshot.admission.record_waiting_page(self.admitted);
        LocalReply::WaitingPage(match self.snapshot.get_wake_on(Some(self.admitted.route)) {
            WakeOn::Click => WaitingPageMode::Click,
            _ => WaitingPageMode::Browser,
        })
    }

    fn get_waiting_page_delay(&self) -> Duration {
        match self.pass {
            Some(pass) if pass.kind != PassKind::Provisional && pass.age < MAX_NEW_PASS_AGE => {
                WAITING_PAGE_DELAY_AFTER_PASS
            }
            _ => WAITING_PAGE_DELAY,
        }
    }
}

impl Drop for ReportOnDrop<'_> {
    fn drop(&mut self) {
        self.0.report_unresponsive();
    }
}
