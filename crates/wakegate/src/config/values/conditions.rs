//! The values of the `match` fields `host`, `path_glob` and `headers`.

use std::borrow::Cow;
use std::fmt;

use globset::{Glob, GlobBuilder};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

use super::paths::Route;
use super::text_value::impl_text_value;
use crate::config::secret::Secret;

const MAX_GLOB_BYTES: usize = 256;

/// A host, normalized as in a route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostName(String);

impl_text_value!(HostName, r#"a host, such as "shop.example.com", with no scheme, port, path or *"#, {
    "type": "string", "minLength": 1
});

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn parse_text(text: &str) -> Option<Self> {
        if text.contains('/') {
            return None;
        }
        text.parse::<Route>().ok()?.host.map(Self)
    }
}

/// A glob pattern for a whole decoded path. Only `**` matches across `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathGlob(String);

impl_text_value!(PathGlob, r#"a glob of at most 256 bytes that starts with / or **/, such as "**/*.php""#, {
    "type": "string", "pattern": "^(/|\\*\\*/)", "maxLength": 256
});

impl PathGlob {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn compile_pattern(pattern: &str) -> Result<Glob, globset::Error> {
        GlobBuilder::new(pattern).literal_separator(true).empty_alternates(true).build()
    }

    fn parse_text(text: &str) -> Option<Self> {
        let is_anchored = text.starts_with('/') || text.starts_with("**/");
        if !is_anchored || text.len() > MAX_GLOB_BYTES {
            return None;
        }
        // Building the set also checks the nesting depth and the size of the regular expression.
        globset::GlobSetBuilder::new().add(Self::compile_pattern(text).ok()?).build().ok()?;
        Some(Self(text.into()))
    }
}

/// What one entry of `match.headers` requires.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeaderCondition {
    Present,
    Absent,
    /// A value can be a shared secret.
    OneOf(Vec<Secret>),
}

impl<'de> Deserialize<'de> for HeaderCondition {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HeaderConditionVisitor)
    }
}

struct HeaderConditionVisitor;

impl<'de> de::Visitor<'de> for HeaderConditionVisitor {
    type Value = HeaderCondition;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("true, false, a string or a list of strings")
    }

    fn visit_bool<E>(self, is_present: bool) -> Result<HeaderCondition, E> {
        Ok(if is_present { HeaderCondition::Present } else { HeaderCondition::Absent })
    }

    fn visit_str<E>(self, value: &str) -> Result<HeaderCondition, E> {
        Ok(HeaderCondition::OneOf(vec![value.to_owned().into()]))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, values: A) -> Result<HeaderCondition, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(values)).map(HeaderCondition::OneOf)
    }
}

impl JsonSchema for HeaderCondition {
    fn schema_name() -> Cow<'static, str> {
        "HeaderCondition".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "true if the header must be present, false if it must be absent, or its allowed values",
            "type": ["boolean", "string", "array"],
            "items": { "type": "string" },
            "minItems": 1,
        })
    }
}
