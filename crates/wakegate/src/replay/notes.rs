//! Counts the requests that lack a field, and describes which settings that left unevaluated.

use std::net::IpAddr;

use super::input::{LogEntry, TextFields};
use crate::admission::Client;
use crate::config::{Config, RuleKey};
use crate::telemetry::access_log::TRUNCATION_MARKER;

/// The number of requests with each limitation.
#[derive(Default)]
pub struct MissingFieldCounts {
    /// A rule's `match.headers` was needed, and its result is not logged.
    pub header_conditions: u64,
    /// A rule's `auth` was needed, and its result is not logged.
    pub token: u64,
    duration: u64,
    request_bytes: u64,
    host: u64,
    user_agent: u64,
    key_headers: u64,
    /// The client is a host name.
    client_address: u64,
    client: u64,
    /// A private peer sent `X-Forwarded-For`, and is not a trusted proxy.
    trusted_proxy: u64,
    /// The gateway truncated the path.
    full_path: u64,
}

impl MissingFieldCounts {
    /// Counts the fields that `entry` lacks. `text` and `client` are its fields and its client.
    pub fn record_entry(&mut self, entry: &LogEntry, text: &TextFields<'_>, client: &Client) {
        let is_native = entry.native.is_some();
        self.duration += u64::from(entry.duration.is_none());
        self.request_bytes += u64::from(entry.request_bytes.is_none());
        self.host += u64::from(text.host.is_empty());
        self.user_agent += u64::from(text.user_agent.is_empty());
        self.key_headers += u64::from(!is_native);
        self.full_path += u64::from(is_native && text.path.ends_with(TRUNCATION_MARKER));
        match entry.client_ip {
            None if text.client_name.is_empty() => self.client += 1,
            None => self.client_address += 1,
            Some(peer) => {
                let is_unresolved = !text.forwarded_for.is_empty() && peer == client.address;
                self.trusted_proxy += u64::from(is_unresolved && is_private_address(peer));
            }
        }
    }

    /// Returns a note for each limitation that affects `config`, out of `request_count` requests.
    pub fn build_notes(&self, request_count: u64, config: &Config) -> Vec<String> {
        let mut routes = config.functions.iter().flat_map(|function| function.routes.iter());
        let has_host_routes =
            config.functions.len() > 1 && routes.any(|route| route.host.is_some());
        let has_user_agent_rules =
            config.rules.iter().any(|rule| rule.matches.user_agent.is_some());
        let has_header_keys =
            config.rules.iter().any(|rule| matches!(rule.get_key(), RuleKey::Header(_)));

        let mut notes = Vec::new();
        let mut add_note = |count: u64, text: &str| {
            if count > 0 {
                notes.push(format!("{count} of {request_count} lines {text}"));
            }
        };
        add_note(self.duration, "have no duration, so max_in_flight was not evaluated");
        add_note(self.request_bytes, "have no request size, so max_body_bytes was not evaluated");
        if has_host_routes {
            add_note(self.host, "have no host, so routes by host could not match");
        }
        if config.rules.iter().any(|rule| rule.matches.host.is_some()) {
            add_note(self.host, "have no host, so rules by host could not match");
        }
        add_note(
            self.header_conditions,
            "do not show a rule's match.headers, so it was assumed to hold only for wake = true",
        );
        add_note(
            self.token,
            "do not show a rule's token, so it was assumed valid unless the status was 401, \
             and key = \"token\" fell back to the client",
        );
        // Some clients send no user agent, so only its absence from every line is a limitation.
        if has_user_agent_rules && self.user_agent == request_count {
            add_note(self.user_agent, "have no user agent, so rules by user_agent could not match");
        }
        if has_header_keys {
            add_note(
                self.key_headers,
                "have no key headers, so header keys fell back to the client",
            );
        }
        add_note(
            self.client_address,
            "have a host name as the client, so settings that list addresses could not match",
        );
        add_note(self.client, "have no client, so they were replayed as exempt");
        add_note(
            self.trusted_proxy,
            "have X-Forwarded-For, but were charged to a private address; \
             if that is a proxy, add it to clients.trusted_proxies",
        );
        add_note(self.full_path, "have a truncated path, so rules on its end could not match");
        notes
    }
}

fn is_private_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.is_loopback(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}
