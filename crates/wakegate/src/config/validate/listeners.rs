//! Validation of listen addresses, `[tls]` and `[admin]`.

use std::collections::HashMap;

use crate::config::diagnostics::Diagnostics;
use crate::config::schema::{Admin, Config};

pub(super) fn validate_listeners(config: &Config, diagnostics: &mut Diagnostics) {
    if config.listen.is_empty() && config.tls.is_none() {
        diagnostics.add_error("listen", "must not be empty unless [tls] is set");
    }
    if let Some(address) = config.internal_listen
        && !address.is_loopback()
    {
        let address = address.as_socket_addr();
        let message =
            format!("must be a loopback address, since it bypasses rate limits, got {address}");
        diagnostics.add_error("internal_listen", message);
    }
    validate_unique_addresses(config, diagnostics);
    if let Some(tls) = &config.tls {
        if tls.listen.is_empty() {
            diagnostics.add_error("tls.listen", "must not be empty");
        }
        if tls.certificates.is_empty() {
            diagnostics.add_error("tls.certificates", "must not be empty");
        }
    }
    if let Some(admin) = &config.admin {
        validate_admin(admin, diagnostics);
    }
}

fn validate_unique_addresses(config: &Config, diagnostics: &mut Diagnostics) {
    let mut keys_by_address = HashMap::new();
    // Port 0 binds a different ephemeral port for each listener.
    for (address, kind) in config.iter_listeners().filter(|(address, _)| address.port() != 0) {
        let key = kind.get_config_key();
        if let Some(other_key) = keys_by_address.insert(address, key) {
            diagnostics.add_error(
                key,
                format!("must be unique, but {address} is already in `{other_key}`"),
            );
        }
    }
}

fn validate_admin(admin: &Admin, diagnostics: &mut Diagnostics) {
    if let Some(token) = &admin.token {
        let token = token.expose();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            diagnostics.add_error("admin.token", "must be non-empty visible ASCII, without spaces");
        }
    } else if !admin.listen.is_loopback() {
        let address = admin.listen.as_socket_addr();
        let message = format!("must be a loopback address unless `token` is set, got {address}");
        diagnostics.add_error("admin.listen", message);
    }
}
