//! Checks that no host bypasses an `auth` or `deny` rule that has `match.host`.

use crate::config::schema::{Config, Function, Rule};

/// If a function that `rule` restricts on some hosts is reachable through another, describes how.
/// `function_ids` is parallel to `config.functions`.
pub(super) fn find_host_bypass(
    config: &Config,
    function_ids: &[String],
    rule: &Rule,
) -> Option<String> {
    let hosts = rule.matches.host.as_deref()?;
    if !rule.deny && rule.auth.is_none() {
        return None;
    }
    let is_listed = |host: &str| hosts.iter().any(|listed| listed.as_str() == host);
    // A host with a route for `/` never falls through to a route without a host.
    let has_root_route = |host: &str| {
        let mut routes = config.functions.iter().flat_map(|function| function.routes.iter());
        routes.any(|route| route.host.as_deref() == Some(host) && route.prefix.get_depth() == 0)
    };
    let can_fall_through = hosts.iter().any(|host| !has_root_route(host.as_str()));
    for (function, id) in config.functions.iter().zip(function_ids) {
        let is_restricted = if rule.matches.function.is_some() {
            rule.matches.matches_function(id)
        } else {
            function.routes.iter().any(|route| route.host.as_deref().is_some_and(is_listed))
                || (can_fall_through && serves_any_host(function))
        };
        if !is_restricted {
            continue;
        }
        let mut routes = function.routes.iter();
        if let Some(route) = routes.find(|route| !route.host.as_deref().is_some_and(is_listed)) {
            return Some(format!("function `{id}` is also reachable through the route `{route}`"));
        }
        if function.is_invocable() {
            return Some(format!("function `{id}` is also reachable through `/function/{id}`"));
        }
    }
    None
}

fn serves_any_host(function: &Function) -> bool {
    function.is_invocable() || function.routes.iter().any(|route| route.host.is_none())
}
