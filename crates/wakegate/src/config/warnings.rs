//! Warnings about settings that are valid but probably unintended.

use std::net::SocketAddr;

use wakegate_limit::Key;

use super::backend::Backend;
use super::diagnostics::suggest_similar_name;
use super::schema::{Auth, Config, Function, Match, Rule};
use super::validate::matches_all_requests;
use super::values::{RuleKey, UpstreamAddress, WakeOn};
use crate::http_util::path::has_path_prefix;

const COMMON_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

/// Returns one message per warning. `config` must be validated.
pub fn collect_warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    let function_ids: Vec<_> = config.functions.iter().map(Function::get_id).collect();
    for rule in &config.rules {
        let functions = config.functions.iter().zip(&function_ids);
        let matched_functions: Vec<_> = functions
            .filter(|(_, id)| rule.matches.matches_function(id))
            .map(|(function, _)| function)
            .collect();
        let mut messages = collect_match_warnings(&rule.matches, &matched_functions);
        messages.extend(find_ineffective_rate(config, rule, &matched_functions));
        messages.extend(find_ineffective_wake_grant(rule, &matched_functions));
        messages.extend(rule.auth.as_ref().and_then(find_missing_tokens));
        let name = rule.name.as_str();
        warnings.extend(messages.iter().map(|message| format!("rule `{name}`: {message}")));
    }
    if config.functions.is_empty() {
        warnings.push("no [[function]] is defined, so every request gets a 404".into());
    }
    for (function, id) in config.functions.iter().zip(&function_ids) {
        let messages = collect_function_warnings(config, function);
        warnings.extend(messages.iter().map(|message| format!("function `{id}`: {message}")));
    }
    warnings.extend(find_drainable_functions(config));
    warnings
}

fn find_ineffective_wake_grant(rule: &Rule, matched_functions: &[&Function]) -> Option<String> {
    let needs_no_pass = |function: &&Function| function.get_wake_on() == WakeOn::Request;
    (rule.wake == Some(true) && matched_functions.iter().all(needs_no_pass))
        .then(|| "`wake = true` has no effect, since no matched function sets `wake_on`".into())
}

fn find_missing_tokens(auth: &Auth) -> Option<String> {
    let problem = match auth.tokens.as_ref()? {
        Ok(tokens) if tokens.is_empty() => "has no token".into(),
        Ok(_) => return None,
        Err(error) => format!("cannot be read ({error})"),
    };
    Some(format!("{} {problem}, so every matching request gets a 401", auth.tokens_file.display()))
}

fn collect_function_warnings(config: &Config, function: &Function) -> Vec<&'static str> {
    let mut messages = Vec::new();
    if function.routes.is_empty() && !function.is_invocable() && config.internal_listen.is_none() {
        messages.push("unreachable, since `routes` is empty and `invoke` is false");
    }
    let backend = function.get_backend();
    if backend.get_upstream().is_some_and(|upstream| is_listen_address(config, upstream)) {
        messages.push("`upstream` is a listen address of the gateway itself");
    }
    // An argument with a space is probably a script for `sh -c`, which does expand it.
    if let Backend::Command { argv } = backend
        && argv.iter().any(|argument| argument.contains("$PORT") && !argument.contains(' '))
    {
        messages.push("`command` is not run by a shell; write {port} instead of $PORT");
    }
    if !function.can_sleep() && (function.ready_path.is_some() || function.waiting_page) {
        messages.push("`ready_path` and `waiting_page` have no effect, since it is always awake");
    }
    if function.wake_on != function.get_wake_on() {
        messages.push("`wake_on` has no effect, since it is always awake; set its `idle_timeout`");
    }
    let has_burst = function.limits.burst.is_some_and(|burst| burst > 0);
    if has_burst && config.get_function_limits(function).rate_per_min == 0 {
        messages.push("`limits.burst` has no effect, since the effective `rate_per_min` is 0");
    }
    messages
}

/// Under `key = "function"`, warns about rate-limited functions that no per-client rule covers.
fn find_drainable_functions(config: &Config) -> Option<String> {
    if config.limits.key.as_key() != Key::Function {
        return None;
    }
    let is_enforced_client_rate =
        |rule: &&Rule| rule.rate.is_some() && *rule.get_key() == RuleKey::Client && !rule.dry_run;
    let client_rules: Vec<_> = config.rules.iter().filter(is_enforced_client_rate).collect();
    let ids: Vec<_> = config
        .functions
        .iter()
        .filter(|function| config.get_function_limits(function).rate_per_min > 0)
        .map(Function::get_id)
        .filter(|id| !client_rules.iter().any(|rule| matches_all_requests(rule, id)))
        .collect();
    if ids.is_empty() {
        return None;
    }
    Some(format!(
        "with key = \"function\", one client can drain a function's bucket for all clients; \
         add a [[rule]] with a rate per clientIP for: {}",
        ids.join(", ")
    ))
}

/// Warns if one per-client bucket applies to all `matched_functions` and is at least as
/// restrictive as `rule`. It is not an error, since a flag that lowers `[limits]` must not prevent
/// start-up.
fn find_ineffective_rate(
    config: &Config,
    rule: &Rule,
    matched_functions: &[&Function],
) -> Option<String> {
    let (limits, source) = match matched_functions {
        [function] if function.limits.has_rate() => {
            (config.get_function_limits(function), format!("`limits` of `{}`", function.get_id()))
        }
        // The rule's bucket spans several buckets here, and can limit their sum.
        _ if matched_functions.iter().any(|function| function.limits.has_rate()) => return None,
        _ => (config.limits.to_limit_config(), "[limits]".into()),
    };
    if limits.key != Key::ClientIp || *rule.get_key() != RuleKey::Client {
        return None;
    }
    let rule_rate = rule.get_rate()?;
    let limit_rate = limits.get_rate()?;
    let is_less_restrictive = rule_rate.get_burst() >= limit_rate.get_burst()
        && rule_rate.get_emission_interval() <= limit_rate.get_emission_interval();
    is_less_restrictive.then(|| {
        format!("`rate` never refuses: {source} is more restrictive, and a rule cannot raise it")
    })
}

fn collect_match_warnings(matches: &Match, matched_functions: &[&Function]) -> Vec<String> {
    let mut messages = Vec::new();
    let stripped_routes = matched_functions
        .iter()
        .filter(|function| function.strip_prefix)
        .flat_map(|function| function.routes.iter())
        .filter(|route| route.prefix.get_depth() > 0);
    let mut paths: Vec<(String, &[u8])> = Vec::new();
    for prefixes in [&matches.path, &matches.not_path] {
        let prefixes = prefixes.as_deref().unwrap_or_default().iter();
        paths.extend(prefixes.map(|prefix| (prefix.to_string(), prefix.normalized.as_slice())));
    }
    let globs = matches.path_glob.as_deref().unwrap_or_default().iter();
    paths.extend(globs.map(|glob| (glob.as_str().to_owned(), glob.as_str().as_bytes())));
    for route in stripped_routes {
        for (path, normalized_path) in &paths {
            if has_path_prefix(normalized_path, &route.prefix.normalized) {
                messages.push(format!(
                    "`{path}` is matched after the route `{route}` is stripped; omit that prefix"
                ));
            }
        }
    }
    for method in matches.methods.as_deref().unwrap_or_default() {
        let method = method.as_method().as_str();
        let suggestion = suggest_similar_name(method, &COMMON_METHODS);
        if !COMMON_METHODS.contains(&method) && !suggestion.is_empty() {
            messages.push(format!("`{method}` is not a standard method.{suggestion}"));
        }
    }
    for substring in matches.user_agent.as_deref().unwrap_or_default() {
        if substring.contains(['|', '*']) {
            messages.push(format!(
                "{substring:?} is matched as a literal substring; use an array for alternatives"
            ));
        }
    }
    messages
}

/// Whether a connection to `upstream` would be accepted by one of `config.listen`.
fn is_listen_address(config: &Config, upstream: &UpstreamAddress) -> bool {
    let UpstreamAddress::Tcp { host, port, .. } = upstream else { return false };
    let host = if host == "localhost" { "127.0.0.1" } else { host };
    let Ok(target) = format!("{host}:{port}").parse::<SocketAddr>() else { return false };
    config.listen.iter().map(|address| address.as_socket_addr()).any(|listener| {
        let is_wildcard_match = listener.ip().is_unspecified() && target.ip().is_loopback();
        listener.port() == *port && (listener.ip() == target.ip() || is_wildcard_match)
    })
}
