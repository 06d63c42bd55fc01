//! Text summaries of the effective config, for `check`, the log and status.

use std::fmt::Display;

use wakegate_limit::Key;

use super::backend::Backend;
use super::schema::{Config, Function, Match, Rule, Wakes};
use super::values::{ConfigDuration, OneOrMany, Size, WakeOn};

/// Further values of a match condition are only counted.
const MAX_LISTED_VALUES: usize = 4;

/// Returns one line for each kind of limit, then one for each limit that a function overrides.
pub fn describe_limits(config: &Config) -> Vec<String> {
    let limits = config.limits.to_limit_config();
    let mut lines = vec![
        describe_rate_limit(&limits),
        describe_body_limit(limits.max_body_bytes),
        describe_concurrency_limit(config, limits.max_in_flight),
        format!(
            "tunnels: {}; connections: {} per client",
            format_limit(config.max_tunnels),
            format_limit(config.clients.max_connections)
        ),
    ];
    lines.extend(describe_wake_limits(&config.wakes));
    for function in &config.functions {
        let overrides = &function.limits;
        let limits = config.get_function_limits(function);
        let descriptions = [
            overrides.has_rate().then(|| describe_rate_limit(&limits)),
            overrides.max_body_bytes.map(|size| describe_body_limit(size.as_bytes())),
            overrides.max_in_flight.map(|limit| describe_concurrency_limit(config, limit)),
        ];
        for description in descriptions.into_iter().flatten() {
            lines.push(format!("function {} {description}", function.get_id()));
        }
    }
    lines
}

/// Lists each function with its backend, its routes and the rules that can apply to it.
pub fn describe_functions(config: &Config) -> String {
    let mut text = String::new();
    for function in &config.functions {
        let id = function.get_id();
        text += &format!("function {id}: {}\n", describe_backend(function));
        let suffix = if function.strip_prefix { " (stripped)" } else { "" };
        for route in function.routes.iter() {
            text += &format!("  route {route}{suffix}\n");
        }
        if function.is_invocable() {
            text += &format!("  route /function/{id} (stripped)\n");
        }
        for rule in config.rules.iter().filter(|rule| rule.matches.matches_function(&id)) {
            let conditions = describe_conditions(&rule.matches);
            let name = rule.name.as_str();
            text += &format!("  rule {name}: {conditions} -> {}\n", describe_actions(rule));
        }
    }
    text
}

fn describe_rate_limit(limits: &wakegate_limit::Config) -> String {
    let Some(rate) = limits.get_rate() else { return "rate: no limit".into() };
    let key = if limits.key == Key::Function { "function" } else { "client" };
    format!(
        "rate: {}/min per {key}, burst {}, up to {} keys",
        limits.rate_per_min,
        rate.get_burst(),
        limits.get_max_keys()
    )
}

fn describe_body_limit(max_body_bytes: u64) -> String {
    match max_body_bytes {
        0 => "body: no limit".into(),
        _ => format!("body: up to {}", Size(max_body_bytes)),
    }
}

fn describe_concurrency_limit(config: &Config, max_in_flight: u32) -> String {
    let client_limit = format_limit(config.get_client_slot_limit(max_in_flight));
    format!("in flight: {} in total, {client_limit} per client", format_limit(max_in_flight))
}

fn describe_wake_limits(wakes: &Wakes) -> Option<String> {
    let limits = join_with_commas([
        wakes.per_client.map(|rate| format!("{rate} per client")),
        wakes.per_function.map(|rate| format!("{rate} per function")),
        (wakes.max_awake > 0).then(|| format!("at most {} awake", wakes.max_awake)),
    ])?;
    Some(format!("wakes: {limits}"))
}

fn describe_backend(function: &Function) -> String {
    let target = match function.get_backend() {
        Backend::Command { argv } => format!("runs {}", argv[0]),
        Backend::StartStop { upstream, .. } | Backend::External { upstream } => {
            format!("at {upstream}")
        }
    };
    let target = match &function.upstream_host {
        Some(host) => format!("{target} as {host}"),
        None => target,
    };
    let target = match function.get_wake_on() {
        WakeOn::Request => target,
        WakeOn::Browser => format!("{target}, wakes for browsers"),
        WakeOn::Click => format!("{target}, wakes on a click"),
    };
    match function.get_idle_timeout() {
        Some(timeout) => format!("{target}, asleep after {} idle", ConfigDuration(timeout)),
        None if function.can_sleep() => format!("{target}, no idle timeout"),
        None => format!("{target}, always awake"),
    }
}

fn describe_conditions(matches: &Match) -> String {
    let conditions = join_with_commas([
        describe_condition("method", &matches.methods, |method| method.as_method().clone()),
        describe_condition("path", &matches.path, Clone::clone),
        describe_condition("host", &matches.host, |host| host.as_str().to_owned()),
        describe_condition("path glob", &matches.path_glob, |glob| glob.as_str().to_owned()),
        describe_condition("path not", &matches.not_path, Clone::clone),
        // The values can be secrets.
        matches.headers.as_ref().map(|headers| {
            let names: Vec<_> = headers.keys().map(|name| name.as_header_name().as_str()).collect();
            format!("headers {}", names.join(" and "))
        }),
        matches.upgrade.map(|is_upgrade| if is_upgrade { "upgrade" } else { "no upgrade" }.into()),
        describe_condition("user agent", &matches.user_agent, |text| format!("{text:?}")),
        describe_condition("client", &matches.clients, |network| network.as_ip_net()),
        describe_condition("client not", &matches.not_clients, |network| network.as_ip_net()),
    ]);
    conditions.unwrap_or_else(|| "every request".into())
}

/// Formats `label` and the first `values`, or returns `None` if the condition is not set.
fn describe_condition<T, D: Display>(
    label: &str,
    values: &Option<OneOrMany<T>>,
    format_value: impl Fn(&T) -> D,
) -> Option<String> {
    let values = values.as_ref()?;
    let listed_values = values.iter().take(MAX_LISTED_VALUES);
    let mut alternatives: Vec<_> =
        listed_values.map(|value| format_value(value).to_string()).collect();
    if values.len() > MAX_LISTED_VALUES {
        alternatives.push(format!("{} more", values.len() - MAX_LISTED_VALUES));
    }
    Some(format!("{label} {}", alternatives.join(" or ")))
}

fn describe_actions(rule: &Rule) -> String {
    let key = rule.get_key();
    let actions = join_with_commas([
        rule.deny.then(|| "deny".into()),
        rule.rate
            .zip(rule.get_rate())
            .map(|(spec, rate)| format!("{spec} per {key}, burst {}", rate.get_burst())),
        rule.max_in_flight.map(|limit| format!("{limit} in flight per {key}")),
        rule.max_body_bytes.map(|size| describe_body_limit(size.as_bytes())),
        rule.auth.as_ref().map(|auth| {
            format!(
                "requires one of {} tokens in {}",
                auth.get_tokens().len(),
                auth.get_header_name()
            )
        }),
        (rule.wake == Some(true)).then(|| "wakes without a pass".into()),
        rule.is_no_wake().then(|| "never wakes".into()),
        rule.dry_run.then(|| "dry run".into()),
    ]);
    actions.unwrap_or_default()
}

fn format_limit(limit: u32) -> String {
    if limit == 0 { "no limit".into() } else { limit.to_string() }
}

/// Joins the `parts` that are `Some`. Returns `None` if there are none.
fn join_with_commas(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    parts.into_iter().flatten().reduce(|joined, part| format!("{joined}, {part}"))
}
