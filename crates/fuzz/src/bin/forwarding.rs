//! For any client-supplied header value, the entry that a trusted proxy appends determines the
//! client address.
#![no_main]

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue};
use wakegate_limit::ClientIpResolver;

libfuzzer_sys::fuzz_target!(|client_value: &[u8]| {
    let (proxy, client) = (IpAddr::from([10, 0, 0, 1]), IpAddr::from([192, 0, 2, 1]));
    for (name, proxy_suffix) in
        [("x-forwarded-for", ", 192.0.2.1"), ("forwarded", ", for=192.0.2.1")]
    {
        let resolver = ClientIpResolver::default()
            .with_trusted_proxies([proxy.into()])
            .with_header(HeaderName::from_static(name));
        let resolve_client = |peer, value: &[u8]| {
            let field = (resolver.get_header().clone(), HeaderValue::from_bytes(value).ok()?);
            Some(resolver.resolve_client_ip(peer, &HeaderMap::from_iter([field])))
        };
        let Some(resolved_ip) = resolve_client(proxy, client_value) else { return };
        assert!(!resolved_ip.is_unspecified());
        assert_eq!(resolved_ip, resolved_ip.to_canonical());
        assert_eq!(resolve_client(client, client_value), Some(client));
        assert_eq!(
            resolve_client(proxy, &[client_value, proxy_suffix.as_bytes()].concat()),
            Some(client)
        );
    }
});
