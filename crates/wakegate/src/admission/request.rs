//! The input and the output of admission control.

use std::net::IpAddr;
use std::sync::Arc;

use http::header::TRANSFER_ENCODING;
use http::{HeaderMap, Method};
use wakegate_limit::ClientIpResolver;
use wakegate_limit::Refusal;
use wakegate_limit::internal::BucketKey;

use super::auth::VerifiedToken;
use super::body_limit::BodyLimit;
use super::concurrency::RequestPermits;
use super::prepaid::CreditKey;
use super::rate_limit::RateLimitStatus;
use crate::config::WakeOn;
use crate::routing::{MatchInput, MatchStrength, RouteMatch, RuleIndex};
use crate::wake_pass::PassKind;

/// The origin of a request, after trusted proxies have been resolved.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub address: IpAddr,
    /// The key of the client's buckets and slots: the IPv4 address or the IPv6 prefix.
    pub key: BucketKey,
    /// Whether rates, per-client slot limits and wake budgets are skipped.
    pub is_exempt: bool,
    /// Whether the request arrived on `internal_listen`.
    pub is_internal: bool,
}

impl Client {
    pub fn new(address: IpAddr, is_internal: bool, resolver: &ClientIpResolver) -> Self {
        let is_exempt = is_internal || resolver.is_exempt(address);
        Self { address, key: resolver.get_bucket_key(address), is_exempt, is_internal }
    }

    /// The key under which the client is limited, or `None` if it is exempt.
    pub fn get_limit_key(&self) -> Option<BucketKey> {
        (!self.is_exempt).then_some(self.key)
    }
}

/// The properties of a request on which admission depends.
pub struct RequestAttributes<'a> {
    pub client: Client,
    /// `None` if no route matches.
    pub route: Option<RouteMatch>,
    pub method: &'a Method,
    pub host: Option<&'a str>,
    /// The path as received, including segments that the route strips.
    pub path: &'a str,
    pub user_agent: &'a [u8],
    /// Read only for the headers that rules name.
    pub headers: &'a HeaderMap,
    /// Replaces `headers` for `auth` and `match.headers`. Only `replay` sets it.
    pub recorded_headers: Option<&'a dyn RecordedHeaders>,
    /// The declared body length, or 0 if there is none.
    pub content_length: u64,
    pub is_upgrade: bool,
    pub is_grpc: bool,
    /// Whether a browser is loading a page.
    pub is_navigation: bool,
    /// If this is a CORS preflight without a body, the method that it asks permission for.
    pub preflight_method: Option<&'a Method>,
    /// The kind of the request's valid wake pass.
    pub pass: Option<PassKind>,
    /// Whether the head failed validation.
    pub is_malformed: bool,
}

/// The results of `match.headers` and `auth` for a request whose header values are unknown.
pub trait RecordedHeaders: Sync {
    fn match_headers(&self, rule: RuleIndex) -> MatchStrength;
    fn verify_token(&self, rule: RuleIndex) -> Result<VerifiedToken, Refusal>;
}

impl<'a> RequestAttributes<'a> {
    /// The input of the rule matcher if the request had `method`, or `None` if it has no route.
    pub(super) fn to_match_input(&self, method: &'a Method) -> Option<MatchInput<'a>> {
        Some(MatchInput {
            route: self.route?,
            method,
            host: self.host,
            path: self.path,
            user_agent: self.user_agent,
            headers: self.headers,
            match_headers: None,
            address: self.client.address,
            is_upgrade: self.is_upgrade,
            is_handshake: self.is_upgrade
                && method == Method::GET
                && self.content_length == 0
                && !self.headers.contains_key(TRANSFER_ENCODING),
        })
    }
}

/// What admission control records about a request, whether or not it is admitted.
#[derive(Default)]
pub struct AdmissionMetadata {
    /// The refusals that `dry_run` rules would have caused.
    pub dry_run_refusals: Vec<Refusal>,
    /// The most restrictive bucket that the request was charged to.
    pub rate_limit_status: Option<RateLimitStatus>,
    /// The name of the token that an `auth` rule accepted.
    pub token_name: Option<Arc<str>>,
}

/// Proof that a request passed admission control. Nothing can be woken without it.
pub struct Admitted {
    pub route: RouteMatch,
    pub body_limit: BodyLimit,
    pub permits: RequestPermits,
    pub wake_permission: WakePermission,
    /// Whether this is a CORS preflight for a request that requires a token.
    pub is_auth_preflight: bool,
    /// Whether an `auth` rule accepted the request's token.
    pub is_authenticated: bool,
    /// The `auth` or `deny` rule that refuses the request unless the function switches protocols.
    pub non_upgrade_rule: Option<RuleIndex>,
    pub is_navigation: bool,
    pub(super) credit_key: Option<CreditKey>,
    /// The matching `wake = false` rule.
    pub no_wake_rule: Option<RuleIndex>,
    /// The matching `wake = false` rule with `dry_run = true`.
    pub dry_run_no_wake_rule: Option<RuleIndex>,
}

/// What `wake_on` lets a request do. A `wake = false` rule overrides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakePermission {
    /// The request is served only while the function is awake, and is not activity.
    None,
    /// The request keeps the function awake, but cannot wake it.
    Activity,
    Wake,
}

impl WakePermission {
    /// The permission of a request that has only `pass` to show, under `wake_on`.
    pub fn from_pass(wake_on: WakeOn, pass: Option<PassKind>) -> Self {
        match (wake_on, pass) {
            (WakeOn::Request, _)
            | (WakeOn::Browser, Some(_))
            | (WakeOn::Click, Some(PassKind::Click)) => Self::Wake,
            (WakeOn::Click, Some(_)) => Self::Activity,
            (_, None) => Self::None,
        }
    }
}
