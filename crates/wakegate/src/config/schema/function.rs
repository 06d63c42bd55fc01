//! `[[function]]`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::limits::FunctionLimits;
use crate::config::backend::{Backend, LaunchSpec};
use crate::config::secret::Secret;
use crate::config::values::{
    ConfigDuration, CpuUsage, Name, OneOrMany, Protocol, ReadyPath, Route, UpstreamAddress,
    UpstreamHost, WakeOn,
};

pub const DEFAULT_NAMESPACE: &str = "default";
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// A service behind the gateway.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend(
    "required" = ["name"],
    "oneOf" = [{ "required": ["command"] }, { "required": ["upstream"] }],
    "dependentRequired" = { "start": ["stop", "upstream"], "stop": ["start"] },
))]
pub struct Function {
    /// Function name, unique within its namespace.
    pub name: Name,
    /// Outside the default namespace, the function's id is `NAME.NAMESPACE`.
    pub namespace: Name,
    /// Hosts and path prefixes that are routed to this function.
    pub routes: OneOrMany<Route>,
    /// Whether the route's path prefix is removed before the request is forwarded.
    pub strip_prefix: bool,
    /// Whether `/function/NAME` is routed to this function. The default is true if `routes` is empty.
    pub invoke: Option<bool>,
    /// Program and arguments. `{port}` is replaced with the port to listen on.
    #[schemars(length(min = 1))]
    pub(in crate::config) command: Option<Vec<String>>,
    /// Additional environment variables for `command`, `start` and `stop`.
    pub env: Secret<BTreeMap<String, String>>,
    /// Working directory of `command`, `start` and `stop`. The default is the config file's directory.
    pub dir: PathBuf,
    /// Address of the function. The path of a URL is prepended to every request path. Mutually
    /// exclusive with `command`.
    pub(in crate::config) upstream: Option<UpstreamAddress>,
    /// `Host` of every request and probe, and the TLS server name of an `https://` upstream.
    pub upstream_host: Option<UpstreamHost>,
    /// Command that starts the upstream and then exits.
    #[schemars(length(min = 1))]
    pub(in crate::config) start: Option<Vec<String>>,
    /// Command that stops the upstream.
    #[schemars(length(min = 1))]
    pub(in crate::config) stop: Option<Vec<String>>,
    /// Upstream protocol. gRPC requires "http2", and upgrades require "http1".
    pub protocol: Protocol,
    /// Readiness probe path. The function is ready when a GET returns 2xx or 3xx.
    /// "/grpc.health.v1.Health/Check" selects the gRPC health check.
    pub ready_path: Option<ReadyPath>,
    /// Maximum time from start to readiness.
    pub wake_timeout: ConfigDuration,
    /// Idle time before the function is stopped. "0s" disables the timeout. The default is "5m" if
    /// `command` or `start` is set.
    pub idle_timeout: Option<ConfigDuration>,
    /// Time between SIGTERM and SIGKILL.
    pub stop_grace: ConfigDuration,
    /// CPU usage in cores above which an idle stop or an eviction is postponed. 0 disables the check.
    pub busy_cpu: CpuUsage,
    /// Maximum time for which `busy_cpu` postpones a stop.
    pub busy_timeout: ConfigDuration,
    /// Command whose exit status 0 postpones an idle stop or an eviction. `{port}` is replaced with
    /// the function's port.
    #[schemars(length(min = 1))]
    pub busy_command: Option<Vec<String>>,
    /// Whether the `upstream` of a `start` function is probed while the function is not awake.
    /// Disable it for a socket-activated service, which a connection starts.
    pub adopt: bool,
    /// Whether a browser gets a self-refreshing page after waiting one second for a wake.
    pub waiting_page: bool,
    /// Which requests may wake the function and count as its activity.
    pub wake_on: WakeOn,
    pub limits: FunctionLimits,
    /// Derived from `command`, `upstream`, `start` and `stop`. `None` only before validation.
    #[serde(skip)]
    backend: Option<Backend>,
}

impl Default for Function {
    fn default() -> Self {
        Self {
            name: Name(String::new()),
            namespace: Name(DEFAULT_NAMESPACE.into()),
            routes: OneOrMany::default(),
            strip_prefix: false,
            invoke: None,
            command: None,
            env: Secret::default(),
            dir: PathBuf::new(),
            upstream: None,
            upstream_host: None,
            start: None,
            stop: None,
            protocol: Protocol::default(),
            ready_path: None,
            wake_timeout: ConfigDuration::from_secs(120),
            idle_timeout: None,
            stop_grace: ConfigDuration::from_secs(10),
            busy_cpu: CpuUsage(0.2),
            busy_timeout: ConfigDuration::from_secs(12 * 3600),
            busy_command: None,
            adopt: true,
            waiting_page: false,
            wake_on: WakeOn::Request,
            limits: FunctionLimits::default(),
            backend: None,
        }
    }
}

impl Function {
    /// An unnamed function with `backend` and default settings.
    pub fn from_backend(backend: Backend) -> Self {
        let mut function = Self { upstream: backend.get_upstream().cloned(), ..Self::default() };
        match &backend {
            Backend::Command { argv } => function.command = Some(argv.clone()),
            Backend::StartStop { start, stop, .. } => {
                function.start = Some(start.clone());
                function.stop = Some(stop.clone());
            }
            Backend::External { .. } => {}
        }
        function.backend = Some(backend);
        function
    }

    /// `NAME`, or `NAME.NAMESPACE` outside the default namespace.
    pub fn get_id(&self) -> String {
        normalize_function_id(&format!("{}.{}", self.name.as_str(), self.namespace.as_str())).into()
    }

    /// How the function is started, stopped and reached.
    pub fn get_backend(&self) -> &Backend {
        self.backend.as_ref().expect("a validated function has a backend")
    }

    /// Whether `/function/ID` is routed to this function on public listeners.
    pub fn is_invocable(&self) -> bool {
        self.invoke.unwrap_or(self.routes.is_empty())
    }

    /// The effective idle timeout, or `None` if it is disabled.
    pub fn get_idle_timeout(&self) -> Option<Duration> {
        match self.idle_timeout.map(ConfigDuration::as_duration) {
            Some(Duration::ZERO) => None,
            Some(timeout) => Some(timeout),
            None if self.is_external() => None,
            None => Some(DEFAULT_IDLE_TIMEOUT),
        }
    }

    /// `wake_on`, or `Request` if the function is always awake.
    pub fn get_wake_on(&self) -> WakeOn {
        if self.wake_on != WakeOn::Request && self.can_sleep() {
            self.wake_on
        } else {
            WakeOn::Request
        }
    }

    /// Whether the function has an asleep state. If not, it is always awake.
    pub fn can_sleep(&self) -> bool {
        !self.is_external() || self.get_idle_timeout().is_some()
    }

    /// The process that starts the function, or `None` for an external backend.
    pub fn get_launch_spec(&self) -> Option<LaunchSpec> {
        let argv = self.get_backend().get_start_argv()?.to_vec();
        Some(LaunchSpec { argv, env: self.env.clone(), directory: self.dir.clone() })
    }

    /// Sets `backend`. It stays `None` for a combination of keys that validation rejects.
    pub(in crate::config) fn resolve_backend(&mut self) {
        let keys =
            (self.command.clone(), self.upstream.clone(), self.start.clone(), self.stop.clone());
        self.backend = match keys {
            (Some(argv), None, None, None) => Some(Backend::Command { argv }),
            (None, Some(upstream), Some(start), Some(stop)) => {
                Some(Backend::StartStop { upstream, start, stop })
            }
            (None, Some(upstream), None, None) => Some(Backend::External { upstream }),
            _ => None,
        };
    }

    fn is_external(&self) -> bool {
        matches!(self.backend, Some(Backend::External { .. }))
    }
}

/// Returns the canonical form of `id`: `NAME.default` becomes `NAME`.
pub fn normalize_function_id(id: &str) -> &str {
    match id.split_once('.') {
        Some((name, DEFAULT_NAMESPACE)) => name,
        _ => id,
    }
}
