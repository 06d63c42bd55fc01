//! The command-line arguments. The doc comments of clap items are the text of `--help`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser};

use crate::config::{
    Address, Admin, Backend, Config, ConfigDuration, ConfigErrors, Function, LimitKey, Limits,
    Network, Protocol, ReadyPath, Size, UpstreamAddress, UpstreamHost, WakeOn,
};
use crate::replay::{DurationUnit, LinePattern};
use crate::telemetry::log::LogFormat;

/// Refuses abusive HTTP traffic before it wakes a service that scales to zero.
#[derive(Parser)]
#[command(name = "wakegate", version)]
pub enum Command {
    /// Proxy all paths to one command or upstream, without a config file
    Run(Box<RunArgs>),
    /// Run the gateway from a config file
    Serve {
        #[command(flatten)]
        config: ConfigArgs,
        /// Create this Unix socket for `wakegate reload`
        #[arg(long, value_name = "PATH")]
        control_socket: Option<PathBuf>,
        #[command(flatten)]
        logging: LoggingArgs,
    },
    /// Make a running gateway reload its config, and fail if it rejects the config
    Reload {
        /// The --control-socket of `wakegate serve`
        #[arg(long, value_name = "PATH")]
        control_socket: PathBuf,
    },
    /// Validate a config file, and print its limits, routes and rules
    Check(ConfigArgs),
    /// Print the function states, wakes and refusals of a running gateway
    Status(StatusArgs),
    /// Simulate a config against access logs, without starting any function
    Replay(ReplayArgs),
    /// Print the JSON Schema of the config file
    Schema,
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct RunArgs {
    /// Listen address; repeatable
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: Vec<Address>,
    /// Proxy to this URL instead of running a command
    #[arg(long, value_name = "URL", conflicts_with = "command")]
    upstream: Option<UpstreamAddress>,
    /// Send this Host header to the function, and use it as the TLS server name
    #[arg(long, value_name = "HOST")]
    upstream_host: Option<UpstreamHost>,
    /// Idle time before the function is stopped; 0s disables it [default for a command: 5m]
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<ConfigDuration>,
    /// Maximum time from start to readiness [default: 2m]
    #[arg(long, value_name = "TIME")]
    wake_timeout: Option<ConfigDuration>,
    /// Readiness probe path, which must return 2xx or 3xx [default: a TCP connect probe]
    #[arg(long, value_name = "PATH")]
    ready_path: Option<ReadyPath>,
    /// Which requests wake the function: request, browser or click
    #[arg(long, value_name = "POLICY", default_value = "request")]
    wake_on: WakeOn,
    /// Upstream protocol: http1, or http2 for gRPC
    #[arg(long, default_value = "http1")]
    protocol: Protocol,
    /// Trust X-Forwarded-For from this network; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    trusted_proxy: Vec<Network>,
    /// Exempt this network from rate limits and per-client limits; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    exempt: Vec<Network>,
    /// Serve the status page and metrics on this loopback address
    #[arg(long, value_name = "ADDR")]
    admin: Option<Address>,
    /// Program and arguments. It must listen on 127.0.0.1 at the port that replaces {port} and is set in the PORT variable
    #[arg(last = true, required_unless_present = "upstream")]
    command: Vec<String>,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    pub logging: LoggingArgs,
}

#[derive(Args, Clone)]
pub struct ConfigArgs {
    /// Path of the config file
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    limits: LimitArgs,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Limits (override [limits] in the config file)")]
struct LimitArgs {
    /// Bucket refill rate in tokens per minute; 0 disables it [default: 3000, or 1200 if the burst is set]
    #[arg(long, value_name = "N", env = "WAKEGATE_LIMITS_RATE_PER_MIN")]
    rate_per_min: Option<u32>,
    /// Bucket capacity in tokens [default: 10000, or the rate if the rate is set]
    #[arg(long, value_name = "N", env = "WAKEGATE_LIMITS_BURST")]
    burst: Option<u32>,
    /// Bucket key: clientIP or function [default: clientIP]
    #[arg(long, env = "WAKEGATE_LIMITS_KEY")]
    key: Option<LimitKey>,
    /// Maximum request body size; 0 disables the limit [default: 10MiB]
    #[arg(long, value_name = "SIZE", env = "WAKEGATE_LIMITS_MAX_BODY_BYTES")]
    max_body_bytes: Option<Size>,
    /// Maximum concurrent requests; 0 disables the limit [default: 1024]
    #[arg(long, value_name = "N", env = "WAKEGATE_LIMITS_MAX_IN_FLIGHT")]
    max_in_flight: Option<u32>,
    /// Maximum buckets per table [default: 1000000]
    #[arg(long, value_name = "N", env = "WAKEGATE_LIMITS_MAX_KEYS")]
    max_keys: Option<u32>,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Logging")]
pub struct LoggingArgs {
    /// Format of the log on standard error
    #[arg(long, value_enum, default_value_t, ignore_case = true, env = "WAKEGATE_LOG_FORMAT")]
    pub log_format: LogFormat,
    /// Minimum severity to log: info, warn or error
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "WAKEGATE_LOG_LEVEL")]
    pub log_level: tracing::Level,
}

#[derive(Args)]
#[command(group(ArgGroup::new("gateway").args(["config", "admin"]).required(true).multiple(true)))]
pub struct StatusArgs {
    /// Read the [admin] address and token from this config file
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Address of the admin listener
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<Address>,
    /// Admin token
    #[arg(long, env = "WAKEGATE_ADMIN_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Print /status.json unmodified
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// Access logs, plain or gzipped, in any order; - is standard input
    #[arg(required = true, value_name = "LOG")]
    pub logs: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    /// Also write the report as a self-contained HTML page with plots
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Suggest limits and an idle timeout
    #[arg(long)]
    pub suggest: bool,
    /// Parse each line with this regular expression instead of the built-in formats. It needs the
    /// named groups time, client, and path or request
    #[arg(long, value_name = "REGEX")]
    pub pattern: Option<LinePattern>,
    /// The unit of integer durations in Caddy's logs [default: inferred]
    #[arg(long, value_name = "UNIT")]
    pub caddy_duration_unit: Option<DurationUnit>,
    #[command(flatten)]
    pub config: ConfigArgs,
}

impl RunArgs {
    /// Builds a validated config with one function, `app`, on the route `/`.
    pub fn build_config(&self) -> Result<Config, ConfigErrors> {
        let mut function = Function::from_backend(match self.upstream.clone() {
            Some(upstream) => Backend::External { upstream },
            None => Backend::Command { argv: self.command.clone() },
        });
        function.name = "app".parse().expect("valid name");
        function.routes = vec!["/".parse().expect("valid route")].into();
        function.dir = ".".into();
        function.upstream_host = self.upstream_host.clone();
        function.protocol = self.protocol;
        function.wake_on = self.wake_on;
        function.ready_path = self.ready_path.clone();
        function.wake_timeout = self.wake_timeout.unwrap_or(function.wake_timeout);
        function.idle_timeout = self.idle_timeout;
        let mut config = Config {
            listen: self.listen.clone().into(),
            admin: self.admin.map(|listen| Admin { listen, token: None }),
            functions: vec![function],
            ..Config::default()
        };
        config.clients.trusted_proxies = self.trusted_proxy.clone().into();
        config.clients.exempt = self.exempt.clone().into();
        self.limits.apply_overrides(&mut config.limits);
        config.into_validated()
    }
}

impl ConfigArgs {
    /// Loads and validates the config file, with the limit flags and variables applied.
    pub fn load_config(&self) -> Result<Config, ConfigErrors> {
        Config::load(&self.config, |config| self.limits.apply_overrides(&mut config.limits))
    }
}

impl LimitArgs {
    fn apply_overrides(&self, limits: &mut Limits) {
        *limits = Limits {
            rate_per_min: self.rate_per_min.or(limits.rate_per_min),
            burst: self.burst.or(limits.burst),
            key: self.key.unwrap_or(limits.key),
            max_body_bytes: self.max_body_bytes.unwrap_or(limits.max_body_bytes),
            max_in_flight: self.max_in_flight.unwrap_or(limits.max_in_flight),
            max_keys: self.max_keys.unwrap_or(limits.max_keys),
        };
    }
}
