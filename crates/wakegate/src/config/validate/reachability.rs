//! Static analysis of rule conditions. It is conservative: a rule that is reported as unreachable
//! can never apply, but not every such rule is detected.

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::config::schema::{Config, Function, Match, Rule, normalize_function_id};
use crate::config::values::{OneOrMany, PathPrefix};
use crate::http_util::path::has_path_prefix;

/// If `rule` can never apply, returns the key at fault and a predicate about that key.
/// `function_ids` is parallel to `config.functions`.
pub(super) fn find_unreachable_reason(
    config: &Config,
    function_ids: &[String],
    rule: &Rule,
) -> Option<(&'static str, String)> {
    if let Some(key) = find_empty_condition(&rule.matches) {
        return Some((key, "is empty".into()));
    }
    if let Some((key, reason)) = find_client_conflict(config, rule) {
        return Some((key, reason.into()));
    }
    let functions = config.functions.iter().zip(function_ids);
    let mut functions = functions.filter(|(_, id)| rule.matches.matches_function(id)).peekable();
    if functions.peek().is_some()
        && !functions.any(|(function, _)| is_path_reachable(config, function, &rule.matches))
    {
        return Some(("match.path", "overlaps no route of the matched functions".into()));
    }
    // A shadowed deny rule is redundant but harmless: its requests are still refused.
    if rule.deny {
        return None;
    }
    let deny_rule = config
        .rules
        .iter()
        .find(|other| other.deny && !other.dry_run && is_superset(&other.matches, &rule.matches))?;
    Some(("match", format!("is shadowed by deny rule `{}`", deny_rule.name.as_str())))
}

/// Whether `rule` matches every request to the function `function_id`.
pub(in crate::config) fn matches_all_requests(rule: &Rule, function_id: &str) -> bool {
    let all_requests = Match {
        function: Some(vec![function_id.into()].into()),
        path: Some(vec!["/".parse().expect("valid path prefix")].into()),
        ..Match::default()
    };
    is_superset(&rule.matches, &all_requests)
}

fn find_empty_condition(matches: &Match) -> Option<&'static str> {
    let lengths = [
        ("match.function", matches.function.as_deref().map(<[_]>::len)),
        ("match.path", matches.path.as_deref().map(<[_]>::len)),
        ("match.host", matches.host.as_deref().map(<[_]>::len)),
        ("match.path_glob", matches.path_glob.as_deref().map(<[_]>::len)),
        ("match.methods", matches.methods.as_deref().map(<[_]>::len)),
        ("match.user_agent", matches.user_agent.as_deref().map(<[_]>::len)),
        ("match.clients", matches.clients.as_deref().map(<[_]>::len)),
    ];
    lengths.into_iter().find(|(_, length)| *length == Some(0)).map(|(key, _)| key)
}

/// Returns the key and the reason if every client that `rule` selects is excluded or exempt.
fn find_client_conflict(config: &Config, rule: &Rule) -> Option<(&'static str, &'static str)> {
    let selected_clients = match &rule.matches.clients {
        Some(clients) => clients.to_ip_range_set(),
        None => {
            [IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())].into_iter().collect()
        }
    };
    if let Some(not_clients) = &rule.matches.not_clients
        && not_clients.to_ip_range_set().is_superset_of(&selected_clients)
    {
        return Some(("match.not_clients", "excludes every client"));
    }
    let applies_to_exempt_clients =
        rule.deny || rule.wake.is_some() || rule.auth.is_some() || rule.max_body_bytes.is_some();
    if !applies_to_exempt_clients
        && rule.matches.clients.is_some()
        && config.clients.exempt.to_ip_range_set().is_superset_of(&selected_clients)
    {
        return Some(("match.clients", "contains only exempt clients"));
    }
    None
}

/// Whether a path that is forwarded to `function` can satisfy `matches.path`.
fn is_path_reachable(config: &Config, function: &Function, matches: &Match) -> bool {
    let Some(paths) = &matches.path else { return true };
    // After a prefix is stripped, the forwarded path is arbitrary.
    if function.strip_prefix || function.is_invocable() || config.internal_listen.is_some() {
        return true;
    }
    function.routes.iter().any(|route| {
        let prefix = &route.prefix;
        paths.iter().any(|path| is_prefix_of(prefix, path) || is_prefix_of(path, prefix))
    })
}

fn is_prefix_of(prefix: &PathPrefix, path: &PathPrefix) -> bool {
    has_path_prefix(&path.lenient, &prefix.lenient)
}

/// Whether `outer` provably matches every request that `inner` matches.
fn is_superset(outer: &Match, inner: &Match) -> bool {
    outer.not_clients.is_none()
        && outer.not_path.is_none()
        && outer.path_glob.is_none()
        && outer.headers.is_none()
        && outer.upgrade.is_none()
        && covers_condition(&outer.host, &inner.host, <[_]>::contains)
        && covers_condition(&outer.function, &inner.function, |_, name| {
            outer.matches_function(normalize_function_id(name))
        })
        && covers_condition(&outer.methods, &inner.methods, |_, method| {
            outer.matches_method(method.as_method())
        })
        && covers_condition(&outer.path, &inner.path, |prefixes, path| {
            prefixes.iter().any(|prefix| is_prefix_of(prefix, path))
        })
        && covers_condition(&outer.user_agent, &inner.user_agent, |substrings, text| {
            let text = text.to_ascii_lowercase();
            substrings.iter().any(|substring| text.contains(&substring.to_ascii_lowercase()))
        })
        && covers_condition(&outer.clients, &inner.clients, |networks, subnet| {
            networks.iter().any(|network| network.as_ip_net().contains(&subnet.as_ip_net()))
        })
}

/// Whether `covers_item(outer, item)` holds for each item of `inner`. `None` matches any value.
fn covers_condition<T>(
    outer: &Option<OneOrMany<T>>,
    inner: &Option<OneOrMany<T>>,
    covers_item: impl Fn(&[T], &T) -> bool,
) -> bool {
    match (outer, inner) {
        (None, _) => true,
        (Some(_), None) => false,
        (Some(outer), Some(inner)) => inner.iter().all(|item| covers_item(outer, item)),
    }
}
