//! The headers and trailers that must not reach a function.

use crate::fixture::*;

fn start_gateway(top_level_config: &str) -> Gateway {
    let function = build_upstream_config(start_echo_upstream(), "");
    Gateway::start(&format!("{top_level_config}\n{function}"))
}

#[test]
fn proxy_header_and_underscore_spellings_are_removed() {
    let gateway = start_gateway("clients.header = 'X-Edge-Address'");
    let forged = ["Proxy: http://proxy.test", "X_Request_Id: forged", "X_Edge_Address: 192.0.2.1"];
    let received = gateway.send_request("GET /", &forged).parse_json();
    for name in ["proxy", "x_request_id", "x_edge_address"] {
        assert_eq!(received["headers"].get(name), None, "{name}");
    }
}

#[test]
fn trailers_cannot_carry_fields_that_the_gateway_checks_or_sets() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let upstream = start_scripted_upstream(move |_, mut connection| {
        let mut request = String::new();
        while !request.contains("\r\n0\r\n") || !request.ends_with("\r\n\r\n") {
            std::io::BufRead::read_line(connection.get_reader(), &mut request).unwrap();
        }
        sender.send(request.split_once("\r\n0\r\n").unwrap().1.to_lowercase()).unwrap();
        connection.write("HTTP/1.1 204 No Content\r\n\r\n");
    });
    let rule = "[[rule]]\nname = 'keys'\nrate = '9/s'\nkey = 'header:X-Api-Key'";
    let function = build_upstream_config(upstream, "");
    let gateway =
        Gateway::start(&format!("clients.trusted_proxies = '127.0.0.1'\n{function}{rule}"));

    let names = [
        "X-Forwarded-For",
        "X_Forwarded_Host",
        "Forwarded",
        "Proxy",
        "X-Request-Id",
        "X-Api-Key",
        "Checksum",
    ];
    let mut connection = gateway.connect();
    connection.send_head(
        "POST /",
        &["Transfer-Encoding: chunked", &format!("Trailer: {}", names.join(", "))],
    );
    connection.write(format!(
        "1\r\na\r\n0\r\n{}\r\n",
        names.map(|name| format!("{name}: 1\r\n")).concat()
    ));
    assert_eq!(connection.read_response().status, 204);
    assert_eq!(receiver.recv().unwrap(), "checksum: 1\r\n\r\n");
}

#[test]
fn via_is_sent_only_if_enabled() {
    assert_eq!(start_gateway("").get("/").parse_json()["headers"].get("via"), None);
    assert_eq!(start_gateway("via = true").get("/").parse_json()["headers"]["via"], "1.1 wakegate");
}
