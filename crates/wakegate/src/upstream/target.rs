//! The `Host` header and the path with which a request addresses its upstream.

use http::header::HOST;
use http::uri::PathAndQuery;
use http::{HeaderValue, Request, Uri};
use wakegate_limit::{Refusal, RefusalKind};

use crate::config::{UpstreamAddress, UpstreamHost};

/// Applies `upstream_host` and the path prefix of `upstream` to requests.
pub(super) struct TargetRewriter {
    authority: HeaderValue,
    /// Whether `authority` also replaces a `Host` that the request already has.
    overrides_host: bool,
    path_prefix: String,
}

impl TargetRewriter {
    pub fn new(address: &UpstreamAddress, upstream_host: Option<&UpstreamHost>) -> Self {
        // Over TLS, `Host` must match the name in the upstream's certificate.
        let is_tls = matches!(address, UpstreamAddress::Tcp { tls: true, .. });
        Self {
            authority: upstream_host
                .map_or_else(|| format_authority(address), UpstreamHost::to_header_value),
            overrides_host: is_tls || upstream_host.is_some(),
            path_prefix: address.get_path_prefix().into(),
        }
    }

    pub fn get_authority(&self) -> &HeaderValue {
        &self.authority
    }

    pub fn is_host_replaced(&self) -> bool {
        self.overrides_host
    }

    /// Sets the `Host` of `request` and prepends the path prefix to its origin-form target. Fails
    /// if the target then exceeds the length limit of [`Uri`].
    pub fn rewrite_target<B>(&self, request: &mut Request<B>) -> Result<(), Refusal> {
        if self.overrides_host || !request.headers().contains_key(HOST) {
            request.headers_mut().insert(HOST, self.authority.clone());
        }
        if !self.path_prefix.is_empty() {
            let target = [&self.path_prefix, get_target(request.uri())].concat();
            *request.uri_mut() = target.try_into().map_err(|_| RefusalKind::BadRequest)?;
        }
        Ok(())
    }

    /// Restores a `uri` to which [`Self::rewrite_target`] has prepended the path prefix.
    pub fn remove_path_prefix(&self, uri: &mut Uri) {
        if let Some(target) = get_target(uri).strip_prefix(&self.path_prefix)
            && let Ok(original) = target.parse()
        {
            *uri = original;
        }
    }
}

fn get_target(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", PathAndQuery::as_str)
}

/// The host and port of `address`, without the default port of its scheme.
fn format_authority(address: &UpstreamAddress) -> HeaderValue {
    let authority = match address {
        UpstreamAddress::Tcp { host, port: 443, tls: true, .. }
        | UpstreamAddress::Tcp { host, port: 80, tls: false, .. } => host.clone(),
        UpstreamAddress::Tcp { host, port, .. } => format!("{host}:{port}"),
        UpstreamAddress::Unix(_) => "localhost".into(),
    };
    authority.try_into().expect("host was parsed from a URL, so it is a valid header value")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn target_that_the_prefix_makes_too_long_is_a_bad_request() {
        let rewriter = TargetRewriter::new(&"http://a/prefix".parse().unwrap(), None);
        let mut request = Request::get("/".repeat(65_530)).body(()).unwrap();
        let refusal = rewriter.rewrite_target(&mut request).unwrap_err();
        assert_eq!(refusal.kind(), RefusalKind::BadRequest);
    }
}
