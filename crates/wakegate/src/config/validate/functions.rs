//! Validation of `[[function]]` tables.

use std::collections::{HashMap, HashSet};

use crate::config::diagnostics::Diagnostics;
use crate::config::schema::Function;
use crate::config::values::{Protocol, UpstreamAddress};

pub(super) fn validate_functions(functions: &[Function], diagnostics: &mut Diagnostics) {
    let mut ids = HashSet::new();
    let mut ids_by_route = HashMap::new();
    for (index, function) in functions.iter().enumerate() {
        diagnostics.enter_table("function", index);
        let id = function.get_id();
        if function.name.as_str().is_empty() {
            diagnostics.add_error("name", "is required");
        } else if !ids.insert(id.clone()) {
            diagnostics.add_error("name", format!("must be unique, got duplicate `{id}`"));
        }
        for route in function.routes.iter() {
            if let Some(other_id) = ids_by_route.insert(route, id.clone()) {
                let message =
                    format!("must be unique, but `{route}` is already routed to `{other_id}`");
                diagnostics.add_error("routes", message);
            }
        }
        diagnostics.check_nonzero("wake_timeout", function.wake_timeout.as_duration());
        validate_backend_keys(function, diagnostics);
        validate_env(function, diagnostics);
        validate_checks(function, diagnostics);
    }
}

/// Rejects every combination of keys for which `Function::resolve_backend` yields no backend.
fn validate_backend_keys(function: &Function, diagnostics: &mut Diagnostics) {
    let Function { command, upstream, start, stop, .. } = function;
    match (command, upstream) {
        (None, None) => diagnostics.add_error("", "requires `command` or `upstream`"),
        (Some(_), Some(_)) => {
            diagnostics.add_error("upstream", "is mutually exclusive with `command`")
        }
        _ => {}
    }
    match (start, stop) {
        (Some(_), None) => diagnostics.add_error("start", "requires `stop`"),
        (None, Some(_)) => diagnostics.add_error("stop", "requires `start`"),
        _ => {}
    }
    if start.is_some() && command.is_some() {
        diagnostics.add_error("start", "requires `upstream` instead of `command`");
    }
    for (key, argv) in [
        ("command", command),
        ("start", start),
        ("stop", stop),
        ("busy_command", &function.busy_command),
    ] {
        if let Some(argv) = argv
            && argv.first().is_none_or(String::is_empty)
        {
            diagnostics.add_error(key, "must have a program name as its first element");
        }
    }
}

/// Validates the keys of the busy checks and the readiness probe.
fn validate_checks(function: &Function, diagnostics: &mut Diagnostics) {
    diagnostics.check_nonzero("busy_timeout", function.busy_timeout.as_duration());
    if let Some(argv) = &function.busy_command {
        if function.command.is_none() && function.start.is_none() {
            diagnostics.add_error("busy_command", "requires `command` or `start`");
        }
        if matches!(function.upstream, Some(UpstreamAddress::Unix(_)))
            && argv.iter().any(|argument| argument.contains("{port}"))
        {
            diagnostics
                .add_error("busy_command", "cannot use {port} with a Unix socket `upstream`");
        }
    }
    if let Some(path) = &function.ready_path
        && path.is_grpc_health_check()
    {
        if function.protocol != Protocol::Http2 {
            diagnostics
                .add_error("ready_path", "requires protocol = \"http2\" for a gRPC health check");
        }
        if path.as_path_and_query().query().is_some() && path.get_grpc_service().is_empty() {
            diagnostics.add_error("ready_path", "must have no query, or the query service=NAME");
        }
    }
}

/// The messages do not quote names, since an invalid one such as `KEY=value` can contain a secret.
fn validate_env(function: &Function, diagnostics: &mut Diagnostics) {
    let env = function.env.expose();
    if !env.is_empty() && function.command.is_none() && function.start.is_none() {
        diagnostics.add_error("env", "requires `command` or `start`");
    }
    if env.keys().any(|name| name.is_empty() || name.contains('=')) {
        diagnostics.add_error("env", "must have non-empty variable names without =");
    }
}
