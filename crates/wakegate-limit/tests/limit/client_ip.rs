//! Client address resolution and bucket keys.

use http::HeaderMap;
use proptest::prelude::*;
use wakegate_limit::internal::IpRangeSet;
use wakegate_limit::*;

use crate::fixture::*;

const PROXY: &str = "10.0.0.1";

fn parse_networks(list: &[&str]) -> Vec<IpNet> {
    list.iter().map(|network| network.parse().unwrap()).collect()
}

fn resolve_client(header: &'static str, peer: &str, lines: &[&[u8]]) -> String {
    let resolver = ClientIpResolver::default()
        .with_trusted_proxies(parse_networks(&["10.0.0.0/8"]))
        .with_header(header.parse().unwrap());
    let mut headers = HeaderMap::new();
    for line in lines.iter().filter_map(|line| http::HeaderValue::from_bytes(line).ok()) {
        headers.append(header, line);
    }
    resolver.resolve_client_ip(peer.parse().unwrap(), &headers).to_string()
}

/// Resolves `node` as sent by [`PROXY`] in a list, in `Forwarded` and in a single-address header.
fn resolve_in_each_header(node: &str) -> [String; 3] {
    [
        ("x-forwarded-for", format!("192.0.2.66, {node}")),
        ("forwarded", format!("for=192.0.2.66, for=\"{node}\"")),
        ("x-real-ip", node.to_owned()),
    ]
    .map(|(header, value)| resolve_client(header, PROXY, &[value.as_bytes()]))
}

#[test]
fn bucket_key_is_the_canonical_ipv4_address_or_the_ipv6_prefix() {
    let limiter = ClientLimiter::new(&build_rate_config(1, 1)).unwrap();
    let is_admitted = |ip: &str| limiter.throttle(ip.parse().unwrap()).is_ok();
    assert!(
        is_admitted("192.0.2.1")
            && !is_admitted("::ffff:192.0.2.1")
            && is_admitted("::ffff:192.0.2.2")
    );
    assert!(
        is_admitted("2001:db8::1")
            && !is_admitted("2001:db8::ffff:2")
            && is_admitted("2001:db8:0:1::1")
    );
    assert!(is_admitted("::1") && is_admitted("0.0.0.0") && is_admitted("0:0:c000:201::"));

    for (prefix_length, is_same_bucket) in
        [(0, true), (48, true), (64, false), (128, false), (255, false)]
    {
        let limiter = ClientLimiter::builder(&build_rate_config(1, 1))
            .ipv6_prefix(prefix_length)
            .build()
            .unwrap();
        assert!(limiter.throttle("2001:db8:0:1::".parse().unwrap()).is_ok());
        assert_eq!(limiter.throttle("2001:db8:0:2::".parse().unwrap()).is_err(), is_same_bucket);
    }
}

#[test]
fn address_list_is_read_from_the_right_skipping_trusted_hops() {
    let cases: &[(&[&[u8]], &str)] = &[
        (&[b"192.0.2.1:1001"], "192.0.2.1"),
        (&[b"::ffff:192.0.2.1"], "192.0.2.1"),
        (&[b"[2001:db8::1]:443"], "2001:db8::1"),
        (&[b"6.6.6.6, 192.0.2.1 , 10.1.1.1,"], "192.0.2.1"),
        (&[b"6.6.6.6", b"192.0.2.1"], "192.0.2.1"),
        (&[b"\"\xff, 192.0.2.1"], "192.0.2.1"),
        (&[b"10.3.3.3, 10.2.2.2"], "10.3.3.3"),
        (&[b"192.0.2.1, unknown"], PROXY),
        (&[], PROXY),
    ];
    for (lines, client) in cases {
        assert_eq!(resolve_client("x-forwarded-for", PROXY, lines), *client);
    }
    assert_eq!(resolve_client("x-forwarded-for", "198.51.100.1", &[b"192.0.2.1"]), "198.51.100.1");
    assert_eq!(resolve_client("x-real-ip", "::ffff:10.0.0.1", &[b"192.0.2.1"]), "192.0.2.1");
}

#[test]
fn forwarded_header_respects_quoted_strings() {
    for (line, client) in [
        (r#"For="[2001:db8::17]:4711";proto=https"#, "2001:db8::17"),
        (r#"for=192.0.2.1;by="a,for=6.6.6.6", for=10.0.0.2"#, "192.0.2.1"),
        (r#"for=192.0.2.1;x="\";for=6.6.6.6""#, "192.0.2.1"),
        (r#"for="6.6.6.6, for="192.0.2.1:_port""#, "192.0.2.1"),
        ("for=6.6.6.6, for=_hidden", PROXY),
        ("for=6.6.6.6, proto=https", PROXY),
        ("for=6.6.6.6;for=192.0.2.1", PROXY),
    ] {
        assert_eq!(resolve_client("forwarded", PROXY, &[line.as_bytes()]), client, "{line}");
    }
}

#[test]
fn zone_is_removed_from_a_forwarded_address() {
    for node in ["fe80::1%eth0", "[fe80::1%eth0]", "[fe80::1%eth0]:443", "[fe80::1%25eth0]:443"] {
        assert_eq!(resolve_in_each_header(node), ["fe80::1"; 3], "{node}");
    }
}

#[test]
fn unspecified_forwarded_address_resolves_to_the_peer() {
    for node in
        ["0.0.0.0", "0.0.0.0:80", "::", "[::]:80", "::%eth0", "::ffff:0.0.0.0", "[::ffff:0:0]:80"]
    {
        assert_eq!(resolve_in_each_header(node), [PROXY; 3], "{node}");
    }
}

#[test]
fn unspecified_address_ends_the_search_even_inside_a_trusted_network() {
    let resolver = ClientIpResolver::default()
        .with_trusted_proxies(parse_networks(&["0.0.0.0/1"]))
        .with_header(http::header::FORWARDED);
    let value = "for=192.0.2.1;proto=http, for=0.0.0.0;proto=https, for=10.0.0.2";
    let headers = HeaderMap::from_iter([(http::header::FORWARDED, value.parse().unwrap())]);
    assert_eq!(resolver.resolve_client_ip(PROXY.parse().unwrap(), &headers).to_string(), PROXY);
    assert_eq!(resolver.get_forwarded_parameter(&headers, "proto").unwrap(), b"https");
}

#[test]
fn layer_applies_trusted_proxies_and_exempt_networks() {
    let chain = Chain::builder(&build_rate_config(1, 1))
        .trusted_proxies(parse_networks(&["10.0.0.0/8"]))
        .exempt(parse_networks(&["192.0.2.128/25"]))
        .build();
    let get_status = |client| {
        send_request(&chain, build_request(PROXY, &[("x-forwarded-for", client)])).status()
    };
    let clients = ["192.0.2.1:1", "192.0.2.1:2", "192.0.2.2", "192.0.2.200", "192.0.2.200"];
    assert_eq!(clients.map(get_status), [200, 429, 200, 200, 200]);
}

#[test]
fn key_extractor_selects_the_bucket_and_falls_back_to_the_address() {
    let chain = Chain::builder(&build_rate_config(1, 1))
        .client(|head| Some(ClientId::Name(head.headers.get("account")?.to_str().ok()?.into())))
        .build();
    let get_status = |peer, headers| send_request(&chain, build_request(peer, headers)).status();
    assert_eq!(get_status("192.0.2.1", &[("account", "192.0.2.1")]), 200);
    assert_eq!(get_status("192.0.2.2", &[("account", "192.0.2.1")]), 429);
    assert_eq!([get_status("192.0.2.1", &[]), get_status("192.0.2.2", &[])], [200, 200]);
}

#[test]
fn ipv6_default_route_excludes_ipv4() {
    let set = IpRangeSet::from_iter(parse_networks(&["::/0"]));
    assert!(set.contains("::1".parse().unwrap()) && set.contains("ffff::1".parse().unwrap()));
    assert!(!set.contains(build_ip(1)));
}

proptest! {
    #![proptest_config(build_proptest_config(500))]
    #[test]
    fn range_set_agrees_with_a_linear_search(networks in prop::collection::vec((0..1024_u32, 22..=32_u8), 0..12), probe_bits in 0..1100_u32) {
        let networks: Vec<_> = networks.iter().map(|&(bits, prefix_length)| IpNet::new(build_ip(bits), prefix_length).unwrap()).collect();
        let expected = networks.iter().any(|network| network.contains(&build_ip(probe_bits)));
        assert_eq!(IpRangeSet::from_iter(networks).contains(build_ip(probe_bits)), expected);
    }

    #[test]
    fn client_supplied_prefix_does_not_change_the_resolved_address(prefix in r#"[for=";,\\ \[\]:.0-9]{0,30}"#) {
        let line = format!("{prefix}, for=192.0.2.1");
        assert_eq!(resolve_client("forwarded", PROXY, &[line.as_bytes()]), "192.0.2.1");
    }
}
