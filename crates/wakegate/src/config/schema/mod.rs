//! The tables and keys of the config file, with their defaults. The doc comments of the
//! deserialized types are also the descriptions in the JSON Schema.

mod clients;
mod function;
mod limits;
mod listeners;
mod rule;
mod store;
mod timeouts;

use std::net::SocketAddr;
use std::path::PathBuf;

use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use wakegate_limit::internal::FairConcurrencyLimiter;

use super::values::{Address, OneOrMany, Size, WakeOn};
pub use clients::Clients;
pub use function::{DEFAULT_NAMESPACE, Function, normalize_function_id};
pub use limits::{FunctionLimits, Limits, Wakes};
pub use listeners::{Admin, Certificate, ListenerKind, Tls};
pub use rule::{Auth, Match, Rule, StaticResponse};
pub use store::Store;
pub use timeouts::Timeouts;

pub(super) const MAX_WORKERS: usize = 1024;
pub(super) const MAX_RULES: usize = 4096;

/// The configuration of a wakegate gateway.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Listen addresses for plain HTTP.
    pub listen: OneOrMany<Address>,
    /// Loopback listen address for calls between functions.
    pub internal_listen: Option<Address>,
    /// Number of worker threads. The default is the number of CPU cores.
    #[schemars(range(min = 1, max = MAX_WORKERS))]
    pub workers: Option<usize>,
    /// Maximum open WebSockets and other upgraded connections. 0 disables the limit.
    pub max_tunnels: u32,
    /// Memory budget of all downstream connections. Above it, the client that uses the most is
    /// disconnected. 0 disables the limit.
    pub max_buffer_bytes: Size,
    /// Path of the file that persists buckets across restarts.
    pub state_file: Option<PathBuf>,
    /// Path of the access log, with one JSON line per request. "-" is standard output.
    pub access_log: Option<PathBuf>,
    /// Whether the gateway adds a `Via` header to forwarded requests.
    pub via: bool,
    pub limits: Limits,
    pub clients: Clients,
    pub timeouts: Timeouts,
    pub wakes: Wakes,
    #[serde(rename = "function")]
    pub functions: Vec<Function>,
    #[serde(rename = "rule")]
    #[schemars(length(max = MAX_RULES))]
    pub rules: Vec<Rule>,
    pub tls: Option<Tls>,
    pub store: Option<Store>,
    pub admin: Option<Admin>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: vec![Address(([127, 0, 0, 1], 8080).into())].into(),
            internal_listen: None,
            workers: None,
            max_tunnels: 10_000,
            max_buffer_bytes: Size(1 << 30),
            state_file: None,
            access_log: None,
            via: false,
            limits: Limits::default(),
            clients: Clients::default(),
            timeouts: Timeouts::default(),
            wakes: Wakes::default(),
            functions: Vec::new(),
            rules: Vec::new(),
            tls: None,
            store: None,
            admin: None,
        }
    }
}

impl Config {
    /// Whether any function requires a wake pass.
    pub fn uses_wake_passes(&self) -> bool {
        self.functions.iter().any(|function| function.get_wake_on() != WakeOn::Request)
    }

    /// The slots that one client may hold in a pool of `max_in_flight` slots. 0 means no limit.
    pub fn get_client_slot_limit(&self, max_in_flight: u32) -> u32 {
        let default_limit = FairConcurrencyLimiter::get_default_client_limit(max_in_flight);
        self.clients.max_in_flight.unwrap_or(default_limit)
    }

    /// The effective limits of `function`: its `limits` table applied over `[limits]`.
    pub fn get_function_limits(&self, function: &Function) -> wakegate_limit::Config {
        function.limits.apply_overrides(self.limits.to_limit_config())
    }

    /// Every listen address, with the admin listener last.
    pub fn iter_listeners(&self) -> impl Iterator<Item = (SocketAddr, ListenerKind)> {
        let groups: [(&[Address], _); 4] = [
            (&self.listen, ListenerKind::Plain),
            (self.tls.as_ref().map_or(&[], |tls| &tls.listen), ListenerKind::Tls),
            (self.internal_listen.as_slice(), ListenerKind::Internal),
            (
                self.admin.as_ref().map_or(&[], |admin| std::slice::from_ref(&admin.listen)),
                ListenerKind::Admin,
            ),
        ];
        groups.into_iter().flat_map(|(addresses, kind)| {
            addresses.iter().map(move |address| (address.as_socket_addr(), kind))
        })
    }
}

/// Builds the JSON Schema of the config file.
pub fn build_json_schema() -> Schema {
    let mut schema = schemars::schema_for!(Config);
    // schemars expresses the upper bound of a `u32` only as a `format`, which validators ignore.
    let add_u32_maximum = |subschema: &mut Schema| {
        if subschema.get("format").is_some_and(|format| format == "uint32") {
            subschema.insert("maximum".into(), u32::MAX.into());
        }
    };
    RecursiveTransform(add_u32_maximum).transform(&mut schema);
    schema
}
