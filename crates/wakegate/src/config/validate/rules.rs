//! Validation of `[[rule]]` tables.

use std::collections::HashSet;

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue};

use super::hosts::find_host_bypass;
use super::reachability::find_unreachable_reason;
use crate::config::diagnostics::{Diagnostics, suggest_similar_name};
use crate::config::schema::{
    Config, Function, MAX_RULES, Rule, StaticResponse, normalize_function_id,
};

use crate::config::values::{HeaderCondition, RuleKey};
use crate::http_util::path::has_percent_escape;

/// Keeps the compiled patterns of one rule within the size limit of the regex engine.
const MAX_GLOBS_PER_RULE: usize = 128;

pub(super) fn validate_rules(config: &Config, diagnostics: &mut Diagnostics) {
    // Checked first, since the reachability analysis is quadratic in the rule count.
    if config.rules.len() > MAX_RULES {
        diagnostics.enter_table("rule", MAX_RULES);
        let message = format!("count must be at most {MAX_RULES}, got {}", config.rules.len());
        diagnostics.add_error("", message);
        return;
    }
    let function_ids: Vec<_> = config.functions.iter().map(Function::get_id).collect();
    let mut names = HashSet::new();
    for (index, rule) in config.rules.iter().enumerate() {
        diagnostics.enter_table("rule", index);
        let name = rule.name.as_str();
        if !names.insert(name) {
            diagnostics.add_error("name", format!("must be unique, got duplicate `{name}`"));
        }
        if name == "default" {
            diagnostics.add_error("name", "must not be `default`, which is reserved for [limits]");
        }
        validate_actions(rule, diagnostics);
        validate_function_references(rule, &config.functions, &function_ids, diagnostics);
        if rule.matches.user_agent.as_deref().unwrap_or_default().iter().any(String::is_empty) {
            let message = "must not contain an empty string, which matches every user agent";
            diagnostics.add_error("match.user_agent", message);
        }
        validate_conditions(rule, diagnostics);
        if *rule.get_key() == RuleKey::Token && config.rules.iter().all(|rule| rule.auth.is_none())
        {
            diagnostics.add_error("key", "`token` requires a rule with `auth`");
        }
        if let Some(bypass) = find_host_bypass(config, &function_ids, rule) {
            let message = format!(
                "lets another host bypass the rule: {bypass}; use `match.function` instead"
            );
            diagnostics.add_error("match.host", message);
        }
        if let Some((key, reason)) = find_unreachable_reason(config, &function_ids, rule) {
            diagnostics.add_error(key, format!("{reason}, so rule `{name}` is unreachable"));
        }
    }
}

fn validate_conditions(rule: &Rule, diagnostics: &mut Diagnostics) {
    let glob_count = rule.matches.path_glob.as_deref().map_or(0, <[_]>::len);
    if glob_count > MAX_GLOBS_PER_RULE {
        let message = format!("must have at most {MAX_GLOBS_PER_RULE} patterns, got {glob_count}");
        diagnostics.add_error("match.path_glob", message);
    }
    for glob in rule.matches.path_glob.as_deref().unwrap_or_default() {
        let pattern = glob.as_str();
        if has_percent_escape(pattern.as_bytes()) || pattern.contains("//") {
            let message = format!(
                "is matched against the decoded path with merged slashes, so it must not contain \
                 a percent escape or `//`, got {pattern:?}"
            );
            diagnostics.add_error("match.path_glob", message);
        }
    }
    for (name, condition) in rule.matches.headers.iter().flatten() {
        let name = name.as_header_name();
        if *condition == HeaderCondition::OneOf(Vec::new()) {
            diagnostics.add_error("match.headers", format!("has an empty list for `{name}`"));
        }
        if name == HOST {
            diagnostics.add_error("match.headers", "must not contain `Host`; use `match.host`");
        }
    }
}

/// Checks that `rule` has at least one action, and that its actions are consistent.
fn validate_actions(rule: &Rule, diagnostics: &mut Diagnostics) {
    let has_keyed_limit = rule.rate.is_some() || rule.max_in_flight.is_some();
    let has_other_action = has_keyed_limit
        || rule.max_body_bytes.is_some()
        || rule.is_no_wake()
        || rule.auth.is_some();
    let other_actions = "`rate`, `max_in_flight`, `max_body_bytes`, `auth` or `wake = false`";
    if rule.deny && has_other_action {
        diagnostics.add_error("deny", format!("cannot be combined with {other_actions}"));
    }
    if !rule.deny && !has_other_action && rule.wake != Some(true) {
        let name = rule.name.as_str();
        diagnostics.add_error(
            "",
            format!("`{name}` has no effect; set `deny = true`, `wake = true`, {other_actions}"),
        );
    }
    if rule.burst.is_some() && rule.rate.is_none() {
        diagnostics.add_error("burst", "requires `rate`");
    }
    if rule.key.is_some() && !has_keyed_limit {
        diagnostics.add_error("key", "requires `rate` or `max_in_flight`");
    }
    if let Some(response) = &rule.asleep {
        if !rule.is_no_wake() {
            diagnostics.add_error("asleep", "requires `wake = false`");
        }
        validate_asleep_response(response, diagnostics);
    }
}

fn validate_asleep_response(response: &StaticResponse, diagnostics: &mut Diagnostics) {
    diagnostics.check_range("asleep.status", response.status, 200..=599);
    for (name, value) in &response.headers {
        let message = match name.parse::<HeaderName>() {
            Err(_) => "has an invalid header name",
            Ok(name) if name == CONTENT_LENGTH || name == TRANSFER_ENCODING => {
                "must not set the framing header"
            }
            Ok(_) if HeaderValue::from_str(value).is_err() => "has an invalid value for",
            Ok(_) => continue,
        };
        diagnostics.add_error("asleep.headers", format!("{message} {name:?}"));
    }
}

/// Checks each id in `match.function`. `function_ids` is parallel to `functions`.
fn validate_function_references(
    rule: &Rule,
    functions: &[Function],
    function_ids: &[String],
    diagnostics: &mut Diagnostics,
) {
    for name in rule.matches.function.as_deref().unwrap_or_default() {
        let Some(index) = function_ids.iter().position(|id| id == normalize_function_id(name))
        else {
            let suggestion = suggest_similar_name(name, function_ids);
            diagnostics.add_error(
                "match.function",
                format!("refers to unknown function `{name}`.{suggestion}"),
            );
            continue;
        };
        if rule.is_no_wake() && !functions[index].can_sleep() {
            let message = format!(
                "has no effect on `{name}`, which is always awake; set its `idle_timeout`, or \
                 remove it from `match.function`"
            );
            diagnostics.add_error("wake", message);
        }
    }
}
