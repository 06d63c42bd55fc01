//! Values from a fixed set of keywords. Parsing is case-insensitive; the JSON Schema lists the
//! canonical spellings.

use std::fmt;

use http::HeaderName;
use wakegate_limit::Key;

use super::text_value::impl_text_value;

/// The request attribute that selects a `[limits]` bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitKey(pub Key);

impl_text_value!(LimitKey, r#""clientIP" or "function""#, { "enum": ["clientIP", "function"] });

impl LimitKey {
    pub fn as_key(self) -> Key {
        self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        match RuleKey::parse_text(text)? {
            RuleKey::Client => Some(Self(Key::ClientIp)),
            RuleKey::Function => Some(Self(Key::Function)),
            RuleKey::Namespace | RuleKey::Token | RuleKey::Header(_) => None,
        }
    }
}

/// The request attribute that selects a rule's bucket and slot counter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RuleKey {
    #[default]
    Client,
    Function,
    Namespace,
    Token,
    Header(HeaderName),
}

impl_text_value!(RuleKey, r#""clientIP", "function", "namespace", "token" or "header:NAME""#, {
    "anyOf": [
        { "enum": ["clientIP", "function", "namespace", "token"] },
        { "type": "string", "pattern": "^header:.+$" },
    ]
});

impl RuleKey {
    fn parse_text(text: &str) -> Option<Self> {
        match text.to_lowercase().as_str() {
            "clientip" => Some(Self::Client),
            "function" => Some(Self::Function),
            "namespace" => Some(Self::Namespace),
            "token" => Some(Self::Token),
            other => other.strip_prefix("header:")?.trim().parse().ok().map(Self::Header),
        }
    }
}

/// The noun used in summaries, as in "5/min per client".
impl fmt::Display for RuleKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client => formatter.write_str("client"),
            Self::Function => formatter.write_str("function"),
            Self::Namespace => formatter.write_str("namespace"),
            Self::Token => formatter.write_str("token"),
            Self::Header(name) => write!(formatter, "{name} header"),
        }
    }
}

/// Which responses carry `RateLimit` and `RateLimit-Policy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateHeaders(pub wakegate_limit::RateHeaders);

impl_text_value!(RateHeaders, r#""refusals", "all" or "off""#, { "enum": ["refusals", "all", "off"] });

impl RateHeaders {
    pub fn as_mode(self) -> wakegate_limit::RateHeaders {
        self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "refusals" => Some(Self(wakegate_limit::RateHeaders::Refusals)),
            "all" => Some(Self(wakegate_limit::RateHeaders::All)),
            "off" => Some(Self(wakegate_limit::RateHeaders::Off)),
            _ => None,
        }
    }
}

/// The HTTP version of upstream connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Http1,
    Http2,
}

impl_text_value!(Protocol, r#""http1" or "http2""#, { "enum": ["http1", "http2"] });

impl Protocol {
    fn parse_text(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "http1" => Some(Self::Http1),
            "http2" => Some(Self::Http2),
            _ => None,
        }
    }
}

/// The policy while the store is unavailable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnFailure {
    /// Each node enforces the limits with its local buckets.
    #[default]
    Local,
    /// Requests that need the store are refused.
    Refuse,
}

impl_text_value!(OnFailure, r#""local" or "refuse""#, { "enum": ["local", "refuse"] });

impl OnFailure {
    fn parse_text(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "local" => Some(Self::Local),
            "refuse" => Some(Self::Refuse),
            _ => None,
        }
    }
}

/// Which requests may wake a function and count as its activity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WakeOn {
    /// Every admitted request.
    #[default]
    Request,
    /// Known callers, and browsers, which obtain a wake pass automatically.
    Browser,
    /// Known callers, and visitors who press a button to obtain a wake pass.
    Click,
}

impl_text_value!(WakeOn, r#""request", "browser" or "click""#, { "enum": ["request", "browser", "click"] });

impl WakeOn {
    fn parse_text(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "request" => Some(Self::Request),
            "browser" => Some(Self::Browser),
            "click" => Some(Self::Click),
            _ => None,
        }
    }
}
