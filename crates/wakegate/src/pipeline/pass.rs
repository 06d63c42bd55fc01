//! Reads a request's wake pass, and issues passes.

use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use http::header::{CACHE_CONTROL, CONTENT_TYPE, EXPECT, LOCATION, TRAILER};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use wakegate_limit::internal::LimitValue;
use wakegate_limit::{Refusal, RefusalKind};

use super::waiting_page::build_self_reference;
use crate::admission::{Admitted, WakePermission};
use crate::config::WakeOn;
use crate::downstream::DownstreamRequestBody;
use crate::http_util::path::normalize_host;
use crate::wake_pass::cookie::{iter_pass_values, set_pass_cookie};
use crate::wake_pass::{PassKind, PassSigner, WakePass};

/// The bodies that mark a POST from the waiting page. A form can set no header, and a marker in its
/// URL would replace the query and drop the fragment.
const PASS_ACTION_BODIES: [(&[u8; PASS_ACTION_BYTES], PassAction); 3] = [
    (b"wakegate_pass=request", PassAction::InstallAndRedirect),
    (b"wakegate_pass=install", PassAction::Install),
    (b"wakegate_pass=confirm", PassAction::Confirm),
];
const PASS_ACTION_BYTES: usize = 21;

/// What a POST from the waiting page asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PassAction {
    /// From the button without JavaScript: set a pass, and redirect to the same URL.
    InstallAndRedirect,
    /// From the script: set a pass.
    Install,
    /// From the script: report whether the browser sent the pass back.
    Confirm,
}

/// Issues passes for the host and the scheme of one request.
pub struct PassIssuer {
    host: String,
    is_https: bool,
}

/// The most permissive valid pass in `headers` for `host`.
pub fn read_wake_pass(
    headers: &HeaderMap,
    host: Option<&str>,
    signer: &PassSigner,
) -> Option<WakePass> {
    let mut values = iter_pass_values(headers).peekable();
    values.peek()?;
    let host = normalize_host(host.unwrap_or_default());
    let now = get_unix_time();
    values.filter_map(|value| signer.verify_pass(value, &host, now)).max_by_key(|pass| pass.kind)
}

/// The kind of pass that the proxied response to `admitted` should set, given the request's `pass`
/// and the function's `wake_on`.
pub fn select_pass_to_issue(
    admitted: &Admitted,
    pass: Option<WakePass>,
    wake_on: WakeOn,
) -> Option<PassKind> {
    match pass {
        Some(pass) => pass.needs_renewal().then_some(pass.kind),
        None => {
            // A `wake = true` rule that matches the page need not match its later requests.
            let needs_pass = wake_on != WakeOn::Request && admitted.no_wake_rule.is_none();
            (needs_pass && admitted.is_navigation).then_some(PassKind::Provisional)
        }
    }
}

/// Whether the request with `head` and `body` can be a [`PassAction`]. A proxy in front may have
/// removed its length.
pub fn may_be_pass_action(head: &Parts, body: &DownstreamRequestBody) -> bool {
    let is_form =
        |value: &HeaderValue| value.as_bytes().starts_with(b"application/x-www-form-urlencoded");
    head.method == Method::POST
        && body.size_hint().exact().is_none_or(|length| length == PASS_ACTION_BYTES as u64)
        && head.headers.get(CONTENT_TYPE).is_some_and(is_form)
        && !head.headers.contains_key(EXPECT)
        && !head.headers.contains_key(TRAILER)
}

/// Reads the `body` of a request for which [`may_be_pass_action`] holds, within `timeout`, until it
/// ends or is longer than a [`PassAction`].
pub async fn read_pass_action_body(
    body: &mut DownstreamRequestBody,
    timeout: Duration,
) -> Result<Bytes, Refusal> {
    let read_body = async {
        let mut content = BytesMut::new();
        let read_limit =
            body.size_hint().exact().map_or(PASS_ACTION_BYTES + 1, |_| PASS_ACTION_BYTES);
        while content.len() < read_limit
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|_| RefusalKind::BadRequest)?;
            content.extend_from_slice(frame.data_ref().ok_or(RefusalKind::BadRequest)?);
        }
        Ok(content.freeze())
    };
    tokio::time::timeout(timeout, read_body).await.unwrap_or_else(|_| {
        let limit = LimitValue::Duration(timeout);
        Err(Refusal::new(RefusalKind::RequestTimeout).with_limit("timeouts.header", limit))
    })
}

impl PassAction {
    pub fn from_body(content: &[u8]) -> Option<Self> {
        PASS_ACTION_BODIES.iter().find(|(body, _)| *body == content).map(|(_, action)| *action)
    }

    /// The response to this action in the request with `head` and `pass`, for a function with
    /// `wake_on`.
    pub fn build_response(
        self,
        head: &Parts,
        pass: Option<WakePass>,
        wake_on: WakeOn,
        issuer: &PassIssuer,
        signer: &PassSigner,
    ) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        let can_wake =
            WakePermission::from_pass(wake_on, pass.map(|pass| pass.kind)) == WakePermission::Wake;
        *response.status_mut() = match self {
            Self::InstallAndRedirect => StatusCode::SEE_OTHER,
            Self::Confirm if !can_wake => StatusCode::FORBIDDEN,
            Self::Install | Self::Confirm => StatusCode::NO_CONTENT,
        };
        if self == Self::InstallAndRedirect {
            // The browser keeps the fragment.
            let location = build_self_reference(&head.uri).try_into();
            response
                .headers_mut()
                .insert(LOCATION, location.expect("the reference is visible ASCII"));
        }
        // Another site's form is not the visitor's click.
        let is_cross_site =
            head.headers.get("sec-fetch-site").is_some_and(|site| site == "cross-site");
        if self != Self::Confirm && !is_cross_site {
            let kind = if wake_on == WakeOn::Click { PassKind::Click } else { PassKind::Browser };
            issuer.issue_pass(response.headers_mut(), kind, signer);
        }
        response
    }
}

impl PassIssuer {
    pub fn new(host: Option<&str>, is_https: bool) -> Self {
        Self { host: normalize_host(host.unwrap_or_default()).into_owned(), is_https }
    }

    /// Sets a new pass of `kind` in the response `headers`.
    pub fn issue_pass(&self, headers: &mut HeaderMap, kind: PassKind, signer: &PassSigner) {
        set_pass_cookie(
            headers,
            &signer.sign_pass(kind, &self.host, get_unix_time()),
            kind,
            self.is_https,
        );
    }
}

fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
