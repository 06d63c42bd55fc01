//! The path prefix of `upstream`, and `upstream_host`.

use std::sync::mpsc;

use rustix::process::Signal;

use crate::fixture::forwarding::*;
use crate::fixture::*;

fn build_url_config(url: &str, extra_config: &str) -> String {
    format!(
        "[[function]]\nname = 'app'\nroutes = '/api'\nstrip_prefix = true\nupstream = '{url}'\n{extra_config}"
    )
}

#[test]
fn prefix_is_prepended_after_the_route_is_stripped() {
    let url = format!("http://{}/v2/", start_echo_upstream());
    let gateway = Gateway::start(&build_url_config(&url, ""));
    for (target, expected) in
        [("/api/a%20b?page=2", "/v2/a%20b?page=2"), ("/api", "/v2/"), ("/api?x", "/v2/?x")]
    {
        let received = gateway.get(target).parse_json();
        assert_eq!(received["path"], expected);
        assert_eq!(received["headers"]["host"], "app.test");
    }
}

#[test]
fn dot_segments_cannot_leave_the_prefix() {
    let url = format!("http://{}/v2", start_echo_upstream());
    let gateway = Gateway::start(&build_url_config(&url, ""));
    for target in ["/api/../a", "/api/%2e%2E/a", "/api/..%2fa", "/api/..;/a", "/api/..\\a"] {
        assert_eq!(gateway.get(target).status, 400, "{target}");
    }
}

#[test]
fn upstream_host_replaces_the_host_of_the_client() {
    let url = format!("http://{}", start_echo_upstream());
    let gateway = Gateway::start(&build_url_config(&url, "upstream_host = 'inner.test:81'"));
    let headers = &gateway.get("/api").parse_json()["headers"];
    assert_eq!([&headers["host"], &headers["x-forwarded-host"]], ["inner.test:81", "app.test"]);
}

#[test]
fn reload_applies_a_changed_prefix_and_upstream_host() {
    let address = start_http2_echo_upstream();
    let build_config = |prefix: &str, host: &str| {
        let extra_config = format!("protocol = 'http2'\nupstream_host = '{host}'");
        build_url_config(&format!("http://{address}{prefix}"), &extra_config)
    };
    let gateway = Gateway::start(&build_config("/v1", "a.test"));
    for (prefix, host) in [("/v1", "a.test"), ("/v2", "a.test"), ("/v2", "b.test")] {
        gateway.reload(&build_config(prefix, host));
        let expected = format!("http://{host}{prefix}/x");
        assert_eq!(gateway.get("/api/x").parse_json()["path"], expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn upstream_host_is_the_tls_server_name_for_both_protocols() {
    for (protocol, alpn) in [("http1", "http/1.1"), ("http2", "h2")] {
        let directory = TestDirectory::new();
        let mut tls_config =
            (*Certificate::write(&directory, "a", "inner.test").build_server_config()).clone();
        tls_config.alpn_protocols = vec![alpn.into()];
        let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(tls_config));
        let (listener, address) = bind_listener().await;
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(stream) = acceptor.accept(stream).await
                    && stream.get_ref().1.server_name() == Some("inner.test")
                {
                    tokio::spawn(serve_echo_connection(stream, protocol == "http2"));
                }
            }
        });
        let send_request_as = |host: &str| {
            let extra_config = format!("protocol = '{protocol}'\nupstream_host = '{host}'");
            let config = build_url_config(&format!("https://{address}/v2"), &extra_config);
            let gateway = Gateway::start_in(&directory, &config, |command| {
                command.env("SSL_CERT_FILE", "a.pem");
            });
            gateway.get("/api/x")
        };
        let received = send_request_as("inner.test:8443").parse_json();
        if protocol == "http2" {
            assert_eq!(received["path"], "https://inner.test:8443/v2/x");
        } else {
            assert_eq!(received["path"], "/v2/x");
            assert_eq!(received["headers"]["host"], "inner.test:8443");
        }
        assert_eq!(send_request_as("other.test").status, 502);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn probe_has_the_prefix_and_upstream_host() {
    let (uri_sender, uri_receiver) = mpsc::channel();
    let address =
        start_http2_upstream(h2::server::Builder::new(), move |request, mut responder| {
            let _ = uri_sender.send(request.uri().to_string());
            async move { drop(responder.send_response(http::Response::new(()), true)) }
        })
        .await;
    let extra_config = "protocol = 'http2'\nupstream_host = 'inner.test'\n\
        start = ['true']\nstop = ['true']\nready_path = '/healthz?deep'";
    let _gateway = Gateway::start(&build_url_config(&format!("http://{address}/v2"), extra_config));
    let probe_uri = uri_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!(probe_uri, "http://inner.test/v2/healthz?deep");
}

#[test]
fn request_that_restarts_its_function_has_the_prefix_once() {
    let port = find_free_port();
    let start_script = format!("PORT={port} timeout 60 {} -S function.py &", *PYTHON);
    let extra_config = format!("start = ['sh', '-c', '{start_script}']\nstop = ['true']");
    let url = format!("http://127.0.0.1:{port}/v2");
    let gateway = Gateway::start(&build_url_config(&url, &extra_config));
    for _ in 0..2 {
        let received = gateway.get("/api/x").parse_json();
        let pid = received["pid"].as_i64().unwrap() as i32;
        send_signal_to(pid, Signal::KILL);
        assert_eq!(received["path"], "/v2/x");
        wait_until("the port to close", || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_err()
        });
    }
}
