//! Client address resolution, for direct connections and behind trusted proxies.

use crate::fixture::*;

/// Starts a gateway that trusts 127.0.0.1 and admits one request per client. `clients_config` is
/// appended to `[clients]`.
fn start_behind_proxy(clients_config: &str) -> Gateway {
    let config = format!(
        "[limits]\nrate_per_min = 1\n[clients]\ntrusted_proxies = ['127.0.0.1']\n{clients_config}"
    );
    Gateway::start(&(config + &build_upstream_config(start_echo_upstream(), "")))
}

/// Sends one `X-Forwarded-For` line for each of `values`, and returns the status code.
fn send_forwarded_for(gateway: &Gateway, values: &[&str]) -> u16 {
    let lines: Vec<_> = values.iter().map(|value| format!("X-Forwarded-For: {value}")).collect();
    gateway.send_request("GET /", &lines.iter().map(String::as_str).collect::<Vec<_>>()).status
}

#[test]
fn forwarded_port_and_ipv4_mapping_do_not_change_the_client() {
    let gateway = start_behind_proxy("");
    let values = ["192.0.2.1:1001", "192.0.2.1:1002", "::ffff:192.0.2.1", "::ffff:192.0.2.2"];
    assert_eq!(values.map(|value| send_forwarded_for(&gateway, &[value])), [200, 429, 429, 200]);
}

#[test]
fn last_forwarded_for_line_identifies_the_client() {
    let gateway = start_behind_proxy("");
    assert_eq!(send_forwarded_for(&gateway, &["6.6.6.1", "192.0.2.3"]), 200);
    assert_eq!(send_forwarded_for(&gateway, &["6.6.6.2", "192.0.2.3"]), 429);
}

#[test]
fn ipv6_clients_share_a_bucket_per_64_bit_prefix() {
    let gateway = start_behind_proxy("");
    let values = ["2001:db8::1", "[2001:db8::2]:80", "2001:db8:0:1::1"];
    assert_eq!(values.map(|value| send_forwarded_for(&gateway, &[value])), [200, 429, 200]);
}

#[test]
fn client_header_and_ipv6_prefix_are_configurable() {
    for (header, values) in [
        ("Forwarded", [r#"for="[2001:db8:0:1::]""#, r#"for="[2001:db8:0:2::]:1""#]),
        ("CF-Connecting-IP", ["2001:db8:0:1::", "2001:db8:0:2::"]),
    ] {
        let gateway = start_behind_proxy(&format!("header = '{header}'\nipv6_prefix = 48"));
        let [first, second] = values.map(|value| {
            gateway
                .send_request("GET /", &[&format!("{header}: {value}"), "X-Forwarded-For: 6.6.6.6"])
        });
        assert_eq!(first.parse_json()["headers"]["x-forwarded-for"], "2001:db8:0:1::");
        assert_eq!(second.status, 429);
    }
}

#[test]
fn spoofed_forwarding_headers_are_replaced_and_logged_once() {
    let gateway = start_behind_proxy("");
    let request_headers = [
        "X-Forwarded-For: 6.6.6.6, 192.0.2.1",
        "X-Forwarded-Proto: https",
        "X-Forwarded-Host: shop.test",
        "X-Real-IP: 6.6.6.6",
        "Forwarded: for=6.6.6.6",
        "X_Forwarded_For: 6.6.6.6",
        "True-Client-IP: 6.6.6.6",
    ];
    let get_upstream_headers = |client| {
        let headers = gateway
            .connect_as(client)
            .send_request("GET /", &request_headers, b"")
            .parse_json()["headers"]
            .clone();
        assert!(!headers.to_string().contains("6.6.6.6"), "{headers}");
        ["x-forwarded-for", "x-forwarded-proto", "x-forwarded-host"]
            .map(|name| headers[name].as_str().unwrap().to_owned())
    };
    assert_eq!(get_upstream_headers(1), ["192.0.2.1", "https", "shop.test"]);
    assert_eq!(gateway.get_status()["warnings"].as_array().unwrap().len(), 0);
    assert_eq!(
        [get_upstream_headers(2), get_upstream_headers(3)],
        [["127.0.0.2", "http", "app.test"], ["127.0.0.3", "http", "app.test"]]
    );

    gateway.wait_for_log("trusted_proxies");
    assert_eq!(gateway.read_log().matches("trusted_proxies").count(), 1);
    assert!(gateway.get_status()["warnings"][0].as_str().unwrap().contains("trusted_proxies"));
}

#[test]
fn proxy_protocol_is_accepted_only_from_trusted_proxies() {
    let gateway = start_behind_proxy("proxy_protocol = true");
    let v1_header = b"PROXY TCP4 192.0.2.1 127.0.0.1 1000 80\r\n";
    let v2_header = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\x7f\0\0\x01\x03\xe8\0\x50";
    let send_with_header = |client, header: &[u8]| {
        let mut connection = gateway.connect_as(client);
        // The delay makes the gateway read the header in fragments. No assertion depends on it.
        for fragment in header.chunks(7) {
            connection.write(fragment);
            sleep_for_millis(2);
        }
        connection.send_request("GET /", &[], b"")
    };
    assert_eq!(
        send_with_header(1, v1_header).parse_json()["headers"]["x-forwarded-for"],
        "192.0.2.1"
    );
    assert_eq!(
        [
            send_with_header(1, v2_header).status,
            send_with_header(1, b"PROXY UNKNOWN\r\n").status,
            send_with_header(2, b"").status
        ],
        [429, 200, 200]
    );

    let mut untrusted_connection = gateway.connect_as(3);
    untrusted_connection.write(v1_header);
    assert_eq!(untrusted_connection.read_response().status, 400);
    let mut headerless_connection = gateway.connect();
    headerless_connection.send_head("GET /", &[]);
    assert_eq!(headerless_connection.read_until_closed(), b"");
}

#[test]
fn scheme_and_host_come_from_the_forwarded_element_of_the_client() {
    let gateway = start_behind_proxy("header = 'Forwarded'");
    let request_headers =
        [r#"Forwarded: host=evil.test, for=192.0.2.1;Proto=https;host="shop.test:8443""#];
    let upstream_headers =
        gateway.send_request("GET /", &request_headers).parse_json()["headers"].clone();
    assert_eq!(
        [&upstream_headers["x-forwarded-proto"], &upstream_headers["x-forwarded-host"]],
        ["https", "shop.test:8443"]
    );
}
