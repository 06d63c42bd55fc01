//! The trait implementations that all text-encoded values share.

use std::fmt;

use serde::de;

/// Implements `FromStr`, `Deserialize` and `JsonSchema` for `$type`, which must have an associated
/// function `parse_text(&str) -> Option<Self>`. `$expected` describes the valid inputs, in errors
/// and in the schema. `$schema` holds the other JSON Schema keywords.
macro_rules! impl_text_value {
    ($type:ty, $expected:literal, $schema:tt) => {
        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                Self::parse_text(text)
                    .ok_or_else(|| super::text_value::format_parse_error($expected, text))
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let visitor = super::text_value::TextVisitor { expected: $expected };
                deserializer.deserialize_any(visitor)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let mut schema = schemars::json_schema!($schema);
                schema.insert("description".into(), $expected.into());
                schema
            }
        }
    };
}
pub(super) use impl_text_value;

/// Quotes `text` in the message, except for the userinfo of a URL, which can contain a password.
pub(super) fn format_parse_error(expected: &str, text: &str) -> String {
    match text.rsplit_once('@') {
        Some((userinfo, host)) if userinfo.contains(':') => {
            format!("expected {expected}, got {:?}", format!("[redacted]@{host}"))
        }
        _ => format!("expected {expected}, got {text:?}"),
    }
}

/// Deserializes a string, or an integer as its decimal text.
pub(super) struct TextVisitor {
    pub expected: &'static str,
}

impl de::Visitor<'_> for TextVisitor {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.expected)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }
}
