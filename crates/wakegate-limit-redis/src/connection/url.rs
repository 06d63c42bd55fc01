//! Parses the URL of a primary, or of the Sentinels that monitor one.

use std::fmt;

use percent_encoding::percent_decode_str;
use redis::io::tcp::TcpSettings;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};

use crate::error::BuildError;

const DEFAULT_SENTINEL_PORT: u16 = 26379;
const MAX_SENTINELS: usize = 16;
const INVALID_SYNTAX: BuildError = BuildError::InvalidUrl(
    "must be redis://HOST:PORT, rediss://HOST:PORT or redis+sentinel://HOST:PORT,HOST:PORT/NAME, \
     with any password percent-encoded",
);

/// The location and the credentials of a store. `Display` omits the credentials.
#[derive(Clone)]
pub enum StoreUrl {
    /// The address of the primary is fixed.
    Primary(ConnectionInfo),
    /// Sentinels report the address of the primary.
    Sentinel(SentinelUrl),
}

/// A parsed `redis+sentinel://` or `rediss+sentinel://` URL.
#[derive(Clone)]
pub struct SentinelUrl {
    /// Never empty.
    pub(super) sentinels: Vec<ConnectionInfo>,
    /// The name under which the Sentinels monitor the primary.
    pub(super) primary_name: String,
    primary_settings: RedisConnectionInfo,
}

impl StoreUrl {
    /// Parses `url`. The error never quotes it.
    pub fn parse_url(url: &str) -> Result<Self, BuildError> {
        if url.contains('#') {
            return Err(BuildError::InvalidUrl(
                "must not contain #; in a password, encode it as %23",
            ));
        }
        let (scheme, remainder) = url.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if ["rediss", "valkeys"].iter().any(|tls_scheme| scheme.starts_with(tls_scheme))
            && !cfg!(feature = "tls")
        {
            return Err(BuildError::InvalidUrl("must not select TLS without the `tls` feature"));
        }
        match scheme.strip_suffix("+sentinel") {
            Some(node_scheme) => parse_sentinel_url(node_scheme, remainder).map(Self::Sentinel),
            None => parse_node_url(url).map(Self::Primary),
        }
    }

    /// Returns whether the connections use TLS.
    #[cfg(feature = "tls")]
    pub(super) fn uses_tls(&self) -> bool {
        let first_node = match self {
            Self::Primary(primary) => primary,
            Self::Sentinel(url) => &url.sentinels[0],
        };
        matches!(first_node.addr(), ConnectionAddr::TcpTls { .. })
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Primary(primary) => primary.addr().fmt(formatter),
            Self::Sentinel(SentinelUrl { sentinels, primary_name, .. }) => {
                let addresses: Vec<_> =
                    sentinels.iter().map(|sentinel| sentinel.addr().to_string()).collect();
                write!(formatter, "{}/{primary_name}", addresses.join(","))
            }
        }
    }
}

impl SentinelUrl {
    /// Returns the settings for a primary at `host` and `port`. It uses TLS if the Sentinels do.
    pub(super) fn build_primary_info(&self, host: String, port: u16) -> ConnectionInfo {
        let sentinel = self.sentinels[0].clone();
        let address = match sentinel.addr() {
            ConnectionAddr::TcpTls { .. } => {
                ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
            }
            _ => ConnectionAddr::Tcp(host, port),
        };
        sentinel.set_addr(address).set_redis_settings(self.primary_settings.clone())
    }
}

fn parse_node_url(url: &str) -> Result<ConnectionInfo, BuildError> {
    let info = url.into_connection_info().map_err(|_| INVALID_SYNTAX)?;
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

/// Parses `remainder`, which is `[USER:PASSWORD@]HOST[:PORT],.../NAME[/DATABASE][?QUERY]`. A list of
/// hosts is not valid URL syntax, so a URL parser cannot be used.
fn parse_sentinel_url(node_scheme: &str, remainder: &str) -> Result<SentinelUrl, BuildError> {
    let (location, query) = remainder.split_once('?').unwrap_or((remainder, ""));
    let (authority, path) = location.split_once('/').unwrap_or((location, ""));
    let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (primary_name, database) = path.split_once('/').unwrap_or((path, ""));
    // An `@` here means that a password has an unencoded `/`, so `hosts` may be a part of it.
    if primary_name.is_empty() || path.contains('@') {
        return Err(INVALID_SYNTAX);
    }

    let (username, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let mut primary_settings = build_credentials(username, password)?;
    if !database.is_empty() {
        let database: u32 = database.parse().map_err(|_| INVALID_SYNTAX)?;
        primary_settings = primary_settings.set_db(database.into());
    }

    let sentinel_settings = parse_sentinel_credentials(query)?;
    let mut sentinels = Vec::new();
    for host in hosts.split(',').map(str::trim) {
        let has_port = host.contains(':') && !host.ends_with(']');
        let port_suffix =
            if has_port { String::new() } else { format!(":{DEFAULT_SENTINEL_PORT}") };
        let sentinel = parse_node_url(&format!("{node_scheme}://{host}{port_suffix}"))?;
        sentinels.push(sentinel.set_redis_settings(sentinel_settings.clone()));
    }
    if sentinels.len() > MAX_SENTINELS {
        return Err(BuildError::InvalidUrl("must list at most 16 Sentinels"));
    }
    Ok(SentinelUrl { sentinels, primary_name: decode_component(primary_name)?, primary_settings })
}

fn parse_sentinel_credentials(query: &str) -> Result<RedisConnectionInfo, BuildError> {
    let mut username = "";
    let mut password = "";
    for parameter in query.split_terminator('&') {
        match parameter.split_once('=') {
            Some(("sentinel_username", value)) => username = value,
            Some(("sentinel_password", value)) => password = value,
            _ => {
                return Err(BuildError::InvalidUrl(
                    "must have no query parameter other than sentinel_username and \
                     sentinel_password, with any password percent-encoded",
                ));
            }
        }
    }
    build_credentials(username, password)
}

/// Builds settings from the percent-encoded `username` and `password`, which may be empty.
fn build_credentials(username: &str, password: &str) -> Result<RedisConnectionInfo, BuildError> {
    let mut settings = RedisConnectionInfo::default();
    if !username.is_empty() {
        settings = settings.set_username(decode_component(username)?);
    }
    if !password.is_empty() {
        settings = settings.set_password(decode_component(password)?);
    }
    Ok(settings)
}

fn decode_component(text: &str) -> Result<String, BuildError> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| INVALID_SYNTAX)?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentinel_url_has_separate_credentials_for_the_primary_and_the_sentinels() {
        let text = "redis+sentinel://app:a%2Fb@one.test,[::1]:7/main/3?sentinel_password=c%26d";
        let Ok(StoreUrl::Sentinel(url)) = StoreUrl::parse_url(text) else { panic!("{text}") };
        let primary = url.build_primary_info("primary.test".into(), 6379);
        assert_eq!(primary.redis_settings().username(), Some("app"));
        assert_eq!(primary.redis_settings().password(), Some("a/b"));
        assert_eq!(primary.redis_settings().db(), 3);
        let sentinel = &url.sentinels[1];
        assert_eq!(*sentinel.addr(), ConnectionAddr::Tcp("::1".into(), 7));
        assert_eq!(sentinel.redis_settings().username(), None);
        assert_eq!(sentinel.redis_settings().password(), Some("c&d"));
        assert_eq!(sentinel.redis_settings().db(), 0);
    }

    #[test]
    fn display_has_default_ports_and_no_credentials() {
        for (text, expected) in [
            ("redis://app:hunter2@one.test", "one.test:6379"),
            (
                "Redis+Sentinel://:hunter2@one.test, two.test:7/main?sentinel_password=hunter2",
                "one.test:26379,two.test:7/main",
            ),
        ] {
            assert_eq!(StoreUrl::parse_url(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn invalid_url_is_rejected_without_being_quoted() {
        let too_many_hosts = format!("redis+sentinel://{}/main", ["one.test"; 17].join(","));
        for text in [
            "",
            "http://:4242@one.test",
            "redis://:4242#@one.test",
            "http+sentinel://one.test/main",
            "redis+sentinel://:4242@one.test",
            "redis+sentinel://one.test,/main",
            "redis+sentinel://one.test:99999/main",
            "redis+sentinel://one.test/main/first",
            "redis+sentinel://one.test/main?password=4242",
            "redis+sentinel://app:4242/x@one.test/0",
            &too_many_hosts,
        ] {
            let Err(error) = StoreUrl::parse_url(text) else { panic!("accepted {text}") };
            assert!(!error.to_string().contains("4242"), "{error}");
        }
    }
}
