//! Translation of serde's error messages from Rust's terms to TOML's.

use super::diagnostics::suggest_similar_name;
use super::schema::{Config, Match};

/// Rewrites `message`, the text of a deserialization error.
pub(super) fn rewrite_serde_message(message: &str) -> String {
    if let Some(names) = message.strip_prefix("unknown field ") {
        return describe_unknown_key(names);
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return format!("missing key {key}");
    }
    let Some((actual, expected)) = message.rsplit_once(", expected ") else {
        return message.into();
    };
    let expected = translate_type_name(expected);
    if let Some(actual) = actual.strip_prefix("invalid value: ") {
        return format!("expected {expected}, got {actual}");
    }
    let Some(actual) = actual.strip_prefix("invalid type: ") else { return message.into() };
    // serde quotes the value after its type. It is omitted, since it could be a secret.
    let actual_type = actual.split(['`', '"']).next().unwrap_or(actual).trim_end();
    if (actual_type, expected) == ("map", "an array") {
        return "expected an array of tables, got a table: write [[...]] instead of [...]".into();
    }
    format!("expected {expected}, got {}", translate_type_name(actual_type))
}

fn translate_type_name(name: &str) -> &str {
    match name {
        "u8" => "an integer in 0..=255",
        "u16" => "an integer in 0..=65535",
        "u32" => "an integer in 0..=4294967295",
        "a nonzero u32" => "an integer in 1..=4294967295",
        "usize" => "a non-negative integer",
        "integer" => "an integer",
        "floating point" => "a float",
        "string" => "a string",
        "boolean" => "a boolean",
        "sequence" | "a sequence" => "an array",
        "map" | "a map" => "a table",
        _ if name.starts_with("struct ") => "a table",
        _ => name,
    }
}

/// `quoted_names` contains the unknown key and then the valid keys, each in backticks.
fn describe_unknown_key(quoted_names: &str) -> String {
    let mut names = quoted_names.split('`').skip(1).step_by(2);
    let unknown_key = names.next().unwrap_or("");
    let valid_keys: Vec<_> = names.collect();
    let is_key_of =
        |schema: schemars::Schema| schema.as_value()["properties"].get(unknown_key).is_some();
    let hint = if is_key_of(schemars::schema_for!(Config)) {
        " It belongs at the top level, before the first table.".into()
    } else if valid_keys.contains(&"match") && is_key_of(schemars::schema_for!(Match)) {
        " It belongs in `match`.".into()
    } else {
        suggest_similar_name(unknown_key, &valid_keys)
    };
    format!("unknown key.{hint} The valid keys are {}", valid_keys.join(", "))
}
