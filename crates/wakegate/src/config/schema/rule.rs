//! `[[rule]]`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderName, Method};
use schemars::JsonSchema;
use serde::Deserialize;

use super::function::normalize_function_id;
use crate::config::tokens::TokenEntry;
use crate::config::values::{
    Header, HeaderCondition, HostName, MethodName, Network, OneOrMany, PathGlob, PathPrefix,
    RateSpec, RuleKey, RuleName, Size,
};

/// A policy for the requests that `match` selects. Every matching rule applies.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Unique name. It appears in refusals, and identifies the rule's state across reloads.
    pub name: RuleName,
    #[serde(default, rename = "match")]
    pub matches: Match,
    /// Refill rate of each key's bucket.
    pub rate: Option<RateSpec>,
    /// Bucket capacity in tokens. The default is the count in `rate`.
    pub burst: Option<u32>,
    /// The request attribute that selects a bucket and a slot counter. The default is "clientIP".
    pub key: Option<RuleKey>,
    /// Maximum concurrent requests per key.
    pub max_in_flight: Option<NonZeroU32>,
    /// Overrides the maximum request body size, with a higher or lower value. 0 disables the limit.
    pub max_body_bytes: Option<Size>,
    /// If false, the request is served only while the function is awake, and is not activity.
    /// If true, it may wake the function without a wake pass.
    pub wake: Option<bool>,
    /// Requires a token, which is checked before any wake.
    pub auth: Option<Auth>,
    /// The response that replaces the `asleep` refusal. Requires `wake = false`.
    pub asleep: Option<StaticResponse>,
    /// Whether matching requests get a 403.
    #[serde(default)]
    pub deny: bool,
    /// Whether the rule's refusals are only counted and logged, and not enforced.
    #[serde(default)]
    pub dry_run: bool,
}

impl Rule {
    pub fn is_no_wake(&self) -> bool {
        self.wake == Some(false)
    }

    /// `key`, with its default applied.
    pub fn get_key(&self) -> &RuleKey {
        self.key.as_ref().unwrap_or(&RuleKey::Client)
    }

    /// The bucket parameters that `rate` and `burst` define, or `None` if `rate` is not set.
    pub fn get_rate(&self) -> Option<wakegate_limit::internal::Rate> {
        Some(self.rate?.to_rate(self.burst.unwrap_or(0)))
    }
}

/// The tokens that a rule accepts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Auth {
    /// File with one token a line, optionally followed by whitespace and a name. A reload reads it
    /// again. An empty or missing file admits nobody.
    pub tokens_file: PathBuf,
    /// The header whose value is the token. The default is `Authorization: Bearer`.
    pub header: Option<Header>,
    /// The content of `tokens_file`, or why it could not be read. `None` until it is loaded.
    #[serde(skip)]
    pub(in crate::config) tokens: Option<Result<Arc<[TokenEntry]>, String>>,
}

impl Auth {
    pub fn get_header_name(&self) -> &HeaderName {
        static DEFAULT_HEADER: HeaderName = AUTHORIZATION;
        self.header.as_ref().map_or(&DEFAULT_HEADER, Header::as_header_name)
    }

    pub fn get_tokens(&self) -> &[TokenEntry] {
        match &self.tokens {
            Some(Ok(tokens)) => tokens,
            _ => &[],
        }
    }
}

/// Request conditions. Every field that is set must match; a list matches if any element does.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Match {
    /// Function ids: `NAME` or `NAME.NAMESPACE`.
    pub function: Option<OneOrMany<String>>,
    /// Prefixes of the forwarded path, compared on whole segments.
    pub path: Option<OneOrMany<PathPrefix>>,
    /// Hosts. Case, port and a trailing dot are ignored.
    pub host: Option<OneOrMany<HostName>>,
    /// Glob patterns for the whole forwarded path. Only `**` matches across `/`.
    pub path_glob: Option<OneOrMany<PathGlob>>,
    /// Prefixes that the forwarded path must not have.
    pub not_path: Option<OneOrMany<PathPrefix>>,
    /// Conditions on headers, by name. All must hold.
    pub headers: Option<BTreeMap<Header, HeaderCondition>>,
    /// Whether the request must, or must not, be an upgrade such as a WebSocket.
    pub upgrade: Option<bool>,
    /// Request methods. `GET` includes `HEAD`.
    pub methods: Option<OneOrMany<MethodName>>,
    /// Case-insensitive substrings of the `User-Agent` header.
    pub user_agent: Option<OneOrMany<String>>,
    /// Networks that contain the client address.
    pub clients: Option<OneOrMany<Network>>,
    /// Networks whose clients never match.
    pub not_clients: Option<OneOrMany<Network>>,
}

impl Match {
    /// Whether the `function` condition accepts `id`, which must be normalized.
    pub fn matches_function(&self, id: &str) -> bool {
        let Some(names) = &self.function else { return true };
        names.iter().any(|name| normalize_function_id(name) == id)
    }

    /// Whether the `methods` condition accepts `method`.
    pub fn matches_method(&self, method: &Method) -> bool {
        let Some(names) = &self.methods else { return true };
        let mut listed_methods = names.iter().map(MethodName::as_method);
        listed_methods
            .any(|listed| listed == method || (listed == Method::GET && method == Method::HEAD))
    }
}

/// A response that the gateway sends without contacting the function.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StaticResponse {
    /// HTTP status code.
    #[schemars(range(min = 200, max = 599))]
    pub status: u16,
    /// Response body.
    pub body: String,
    /// Response headers, other than `Content-Length` and `Transfer-Encoding`.
    pub headers: BTreeMap<String, String>,
}

impl Default for StaticResponse {
    fn default() -> Self {
        Self { status: 200, body: String::new(), headers: BTreeMap::new() }
    }
}
