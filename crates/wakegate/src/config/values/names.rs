//! Names of functions, rules, headers and methods.

use std::sync::Arc;

use http::{HeaderName, Method};

use super::text_value::impl_text_value;

const MAX_NAME_BYTES: usize = 63;

/// The name of a function or a namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub String);

impl_text_value!(
    Name,
    "a name of 1 to 63 characters from a-z, 0-9 and -",
    { "type": ["string", "integer"], "pattern": "^[a-z0-9-]{1,63}$" }
);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        is_valid_name(text, is_allowed).then(|| Self(text.into()))
    }
}

/// The name of a rule. It is reference-counted because refusals hold a clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleName(pub Arc<str>);

impl_text_value!(
    RuleName,
    "a name of 1 to 63 characters from A-Z, a-z, 0-9, -, _ and .",
    { "type": ["string", "integer"], "pattern": "^[A-Za-z0-9._-]{1,63}$" }
);

impl RuleName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn as_arc(&self) -> &Arc<str> {
        &self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        is_valid_name(text, is_allowed).then(|| Self(text.into()))
    }
}

fn is_valid_name(text: &str, is_allowed: impl Fn(u8) -> bool) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(is_allowed)
}

/// An HTTP header name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header(pub HeaderName);

impl_text_value!(Header, "an HTTP header name", { "type": "string", "minLength": 1 });

impl Header {
    pub fn as_header_name(&self) -> &HeaderName {
        &self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        text.parse().ok().map(Self)
    }
}

/// An HTTP method, converted to upper case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MethodName(pub Method);

impl_text_value!(MethodName, r#"an HTTP method, such as "POST""#, { "type": "string", "minLength": 1 });

impl MethodName {
    pub fn as_method(&self) -> &Method {
        &self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        text.to_uppercase().parse().ok().map(Self)
    }
}

impl Ord for Header {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.as_header_name().as_str().cmp(other.as_header_name().as_str())
    }
}

impl PartialOrd for Header {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}
