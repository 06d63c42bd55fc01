//! Checks that the store accepts every command that its users need.
//!
//! `PING` would prove too little: a demoted primary and a store at `maxmemory` both answer it, and
//! an ACL can permit it alone. A script's ACL error does not name the command, so each command is
//! also sent directly.

use std::io;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, InfoDict, RedisError, RedisResult, Script};
use tokio::time::timeout;

const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// The commands of the bucket scripts and the background tasks. `PROBE` stands for the probe key,
/// and `MISSING` for a key that never exists, so only the `SET` changes anything.
const REQUIRED_COMMANDS: &[&str] = &[
    "SET PROBE 1 PX 1000",
    "GET PROBE",
    "MGET PROBE",
    "DEL MISSING",
    "PEXPIRE MISSING 1",
    "TIME",
    "SCAN 0 MATCH MISSING COUNT 1",
    "ZADD MISSING XX 0 member",
    "ZCARD MISSING",
    "ZRANGE MISSING 0 0",
    "ZRANGEBYSCORE MISSING 0 0",
    "ZREMRANGEBYRANK MISSING 0 0",
];

/// The failure of the named `command`.
#[derive(Debug, thiserror::Error)]
#[error("{command} failed: {source}")]
pub struct CommandError {
    pub command: &'static str,
    pub source: RedisError,
}

/// The commands of one health check.
pub struct HealthCheck {
    /// Each command with its name.
    commands: Vec<(&'static str, Cmd)>,
    keepalive_command: Cmd,
    script: Script,
}

impl HealthCheck {
    /// Checks [`REQUIRED_COMMANDS`] and `extra_commands`, on keys that start with `key_prefix`.
    pub fn new(key_prefix: &str, extra_commands: &[&'static str]) -> Self {
        let build_command = |template: &'static str| {
            let mut command = Cmd::new();
            for argument in template.split(' ') {
                match argument {
                    "PROBE" => command.arg(format!("{key_prefix}:probe")),
                    "MISSING" => command.arg(format!("{key_prefix}:probe:missing")),
                    _ => command.arg(argument),
                };
            }
            command
        };
        let commands = REQUIRED_COMMANDS.iter().chain(extra_commands).map(|&template| {
            let (name, _) = template.split_once(' ').unwrap_or((template, ""));
            (name, build_command(template))
        });
        Self {
            commands: commands.collect(),
            keepalive_command: build_command("GET PROBE"),
            script: Script::new("return 1"),
        }
    }

    /// Runs every command on the first of `connections`, and a read on each of the others, so that
    /// the server's `timeout` closes none of them.
    pub async fn check_connections(
        &self,
        connections: &[MultiplexedConnection],
    ) -> Result<(), CommandError> {
        let Some((first_connection, other_connections)) = connections.split_first() else {
            return Ok(());
        };
        let checks = self.commands.iter().map(|(name, command)| (*name, command, first_connection));
        let keepalives =
            other_connections.iter().map(|connection| ("GET", &self.keepalive_command, connection));
        let mut queries = Vec::new();
        for (name, command, connection) in checks.chain(keepalives) {
            let mut connection = connection.clone();
            queries
                .push(async move { run_command(name, command.exec_async(&mut connection)).await });
        }
        try_join_all(queries).await?;

        let mut connection = first_connection.clone();
        run_command("SCRIPT LOAD", self.script.load_async(&mut connection)).await?;
        run_command("EVALSHA", self.script.invoke_async(&mut connection)).await
    }
}

/// Returns whether the server of `connection` reports a `maxmemory-policy` that evicts keys. It uses
/// `INFO`, because hosted stores often disable `CONFIG`.
pub async fn is_eviction_enabled(mut connection: MultiplexedConnection) -> bool {
    let mut command = redis::cmd("INFO");
    command.arg("memory");
    let Ok(info) = run_command("INFO", command.query_async::<InfoDict>(&mut connection)).await
    else {
        return false;
    };
    info.get::<String>("maxmemory_policy").is_some_and(|policy| policy != "noeviction")
}

/// Awaits `query` for at most [`HEALTH_CHECK_TIMEOUT`], and names `command` in its error.
async fn run_command<T>(
    command: &'static str,
    query: impl Future<Output = RedisResult<T>>,
) -> Result<T, CommandError> {
    let result = timeout(HEALTH_CHECK_TIMEOUT, query).await;
    let result = result.unwrap_or_else(|elapsed| Err(io::Error::from(elapsed).into()));
    result.map_err(|source| CommandError { command, source })
}
