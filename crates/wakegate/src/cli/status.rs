//! `wakegate status`: fetches `/status.json` from the admin listener and formats it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use headers::{Authorization, HeaderMapExt};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};

use super::args::StatusArgs;
use super::table::{
    MAX_LISTED_ROWS, format_list, format_refusal_tables, format_table, format_with_token,
};
use crate::admin::status::{FunctionStatus, Status, Usage};
use crate::config::{Config, ConfigDuration, ConfigErrors, Function, Secret, UpstreamAddress};
use crate::telemetry::WakeRecord;
use crate::upstream::Upstream;

const STATUS_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Fetches the status from the listener that `args` selects, and returns the text to print.
pub fn query_status(args: StatusArgs) -> anyhow::Result<String> {
    let (address, token) = resolve_admin_listener(&args)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let fetch_with_timeout = async {
        tokio::time::timeout(STATUS_REQUEST_TIMEOUT, fetch_status_json(address, token)).await?
    };
    let json = runtime
        .block_on(fetch_with_timeout)
        .with_context(|| format!("cannot get the status from {address}"))?;
    let status: Status = serde_json::from_slice(&json)
        .with_context(|| format!("{address} is not an admin listener"))?;
    Ok(if args.json { String::from_utf8(json.into())? + "\n" } else { format_status(&status) })
}

/// Returns the address and the token. `--admin` and `--token` override the config file.
fn resolve_admin_listener(args: &StatusArgs) -> Result<(SocketAddr, Option<Secret>), ConfigErrors> {
    let mut address = args.admin;
    let mut token = args.token.clone().map(Secret::from);
    if let Some(path) = &args.config {
        let hint = "to query without the config file, use --admin ADDR and WAKEGATE_ADMIN_TOKEN";
        let config = Config::load(path, |_| {})
            .map_err(|errors| ConfigErrors::from_message(format!("{errors}\n{hint}")))?;
        if let Some(admin) = config.admin {
            address = address.or(Some(admin.listen));
            token = token.or(admin.token);
        }
    }
    let Some(address) = address else {
        let message = "the config has no [admin] listener; add one and restart the gateway";
        return Err(ConfigErrors::from_message(message));
    };
    Ok((address.as_socket_addr(), token))
}

async fn fetch_status_json(address: SocketAddr, token: Option<Secret>) -> anyhow::Result<Bytes> {
    let address =
        UpstreamAddress::from_socket_addr((get_connect_ip(address.ip()), address.port()).into());
    let upstream = Upstream::new(address, &Function::default(), 1);
    let mut request = Request::get("/status.json")
        .header(header::HOST, upstream.get_authority())
        .body(Default::default())?;
    if let Some(token) = token {
        request.headers_mut().typed_insert(Authorization::bearer(token.expose())?);
    }
    let response =
        upstream.send_unpooled(request).await.map_err(|error| anyhow::anyhow!("{error}"))?;
    let status = response.status();
    ensure!(
        status != StatusCode::UNAUTHORIZED,
        "missing or invalid admin token: use --config, or set WAKEGATE_ADMIN_TOKEN"
    );
    ensure!(status == StatusCode::OK, "expected status 200, got {status}");
    let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
    Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes())
}

/// The address at which to reach a listener on `ip`: loopback if `ip` is unspecified.
fn get_connect_ip(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        _ => ip,
    }
}

fn format_status(status: &Status) -> String {
    let uptime = format_seconds(status.now.duration_since(status.started).as_secs_f64());
    let recent_wakes = &status.wakes[..status.wakes.len().min(MAX_LISTED_ROWS)];
    let wake_errors: BTreeSet<_> = recent_wakes
        .iter()
        .filter_map(|wake| Some(format!("{}: {}", wake.function, wake.error.as_ref()?)))
        .collect();
    let slot_rows = status.slots.iter().map(|usage| format_usage_row("slots", usage));
    let bucket_rows = status.buckets.iter().map(|usage| format_usage_row("buckets", usage));
    let store_line = status.store.as_ref().map(|store| {
        format!("{} is {}", store.address, if store.healthy { "healthy" } else { "down" })
    });
    [
        format!(
            "wakegate, up {uptime}: {} admitted, {} refused\n",
            status.admitted, status.refused
        ),
        format_list("Warnings", &status.warnings),
        format_table(
            "Functions",
            ["name", "state", "requests", "refused", "wakes", "prevented", "failed", "time awake"],
            status.functions.iter().map(format_function_row),
        ),
        format_table(
            "Last wakes",
            ["time", "function", "client", "request", "user agent", "time asleep", "ready in"],
            recent_wakes.iter().map(format_wake_row),
        ),
        format_list("Wake errors", &Vec::from_iter(wake_errors)),
        format_refusal_tables(&status.refusals, &status.most_refused),
        format_table("Capacity", ["", "in use", "limit"], slot_rows.chain(bucket_rows)),
        format_list("Limits", &status.limits),
        format_list("Store", store_line.as_slice()),
    ]
    .concat()
}

fn format_function_row(function: &FunctionStatus) -> [String; 8] {
    [
        function.name.clone(),
        match &function.busy {
            _ if !function.sleeps => "always awake".into(),
            Some(reason) => format!("{} ({reason})", function.state),
            None => function.state.clone(),
        },
        function.requests.to_string(),
        function.refused.to_string(),
        function.wakes.to_string(),
        function.prevented_wakes.to_string(),
        function.failed_wakes.to_string(),
        format_seconds(function.awake_seconds),
    ]
}

fn format_wake_row(wake: &WakeRecord) -> [String; 7] {
    [
        format!("{:.0}", wake.time),
        wake.function.clone(),
        format_with_token(&wake.trigger.client.to_string(), wake.trigger.token.as_deref()),
        format!("{} {}", wake.trigger.method, wake.trigger.path),
        wake.trigger.user_agent.clone(),
        format_seconds(wake.asleep_seconds),
        if wake.error.is_some() { "failed".into() } else { format_seconds(wake.ready_seconds) },
    ]
}

fn format_usage_row(resource: &str, usage: &Usage) -> [String; 3] {
    let limit = if usage.limit == 0 { "none".into() } else { usage.limit.to_string() };
    [format!("{resource}: {}", usage.name), usage.in_use.to_string(), limit]
}

/// Formats a duration with millisecond precision below 10 s, and second precision above.
fn format_seconds(seconds: f64) -> String {
    let rounded_seconds = if seconds < 10.0 { seconds } else { seconds.round() };
    ConfigDuration(Duration::from_millis((rounded_seconds * 1000.0) as u64)).to_string()
}
