//! The TLS listener.

use std::io::BufReader;
use std::net::{SocketAddr, TcpStream};

use http::Request;
use rustls::{ClientConnection, StreamOwned};

use crate::fixture::forwarding::*;
use crate::fixture::*;

const TLS_CONFIG: &str = "[tls]\nlisten = '127.0.0.1:0'\n\
    certificates = [{ cert = 'a.pem', key = 'a.key' }, { cert = 'b.pem', key = 'b.key' }]";

/// A gateway with an echo upstream, and certificates for `a.test` and `*.b.test`.
struct TlsGateway {
    gateway: Gateway,
    config: String,
    certificate_a: Certificate,
    certificate_b: Certificate,
}

impl TlsGateway {
    fn start(top_level_config: &str) -> Self {
        let directory = TestDirectory::new();
        let certificate_a = Certificate::write(&directory, "a", "a.test");
        let certificate_b = Certificate::write(&directory, "b", "*.b.test");
        let function_config = build_upstream_config(start_echo_upstream(), "");
        let config = format!("{top_level_config}\n{TLS_CONFIG}{function_config}");
        let gateway = Gateway::start_in(&directory, &config, |_| {});
        Self { gateway, config, certificate_a, certificate_b }
    }

    fn get_tls_address(&self) -> SocketAddr {
        self.gateway.get_logged_address("listening on https://")
    }

    /// Connects with `server_name` as SNI, and trusts only `trusted`.
    fn connect_tls(
        &self,
        trusted: &Certificate,
        server_name: &'static str,
    ) -> Connection<StreamOwned<ClientConnection, TcpStream>> {
        let session = ClientConnection::new(
            trusted.build_client_config("http/1.1"),
            server_name.try_into().unwrap(),
        );
        let stream = TcpStream::connect(self.get_tls_address()).unwrap();
        Connection(BufReader::new(StreamOwned::new(session.unwrap(), stream)))
    }
}

#[test]
fn certificate_is_selected_by_sni() {
    let server = TlsGateway::start("");
    for (certificate, server_name) in
        [(&server.certificate_a, "a.test"), (&server.certificate_b, "www.b.test")]
    {
        let response = server.connect_tls(certificate, server_name).send_request("GET /", &[], b"");
        assert_eq!(response.parse_json()["headers"]["x-forwarded-proto"], "https");
    }
}

#[test]
fn reload_reads_a_renewed_certificate_and_keeps_open_connections() {
    let server = TlsGateway::start("");
    let mut old_connection = server.connect_tls(&server.certificate_a, "a.test");
    assert_eq!(old_connection.send_request("GET /", &[], b"").status, 200);

    let directory = &server.gateway.directory;
    let renewed = Certificate::write(directory, "a", "a.test");
    directory.write("a.pem", format!("\u{feff}{}", directory.read("a.pem").replace('\n', "\r\n")));
    server.gateway.reload(&server.config);
    assert_eq!(server.connect_tls(&renewed, "a.test").send_request("GET /", &[], b"").status, 200);
    assert_eq!(old_connection.send_request("GET /", &[], b"").status, 200);
}

#[test]
fn check_rejects_a_key_that_does_not_match_its_certificate() {
    let gateway = TlsGateway::start("").gateway;
    gateway.write("a.key", gateway.read("b.key"));
    let (exit_code, _, stderr) =
        gateway.run_wakegate(&format!("check -c {}", gateway.get_config_file_name()));
    assert_eq!(exit_code, 2);
    assert!(stderr.contains("a.key"), "{stderr}");
}

#[test]
fn client_that_writes_its_whole_body_first_receives_the_refusal() {
    let server = TlsGateway::start("limits.max_body_bytes = 1");
    let mut connection = server.connect_tls(&server.certificate_a, "a.test");
    let response = connection.send_request("POST /", &[], &vec![0; 20_000_000]);
    assert_eq!(response.get_problem_type(), "body-too-large");
}

#[test]
fn connection_without_a_client_hello_is_closed() {
    let server = TlsGateway::start("timeouts.header = '1s'");
    assert_eq!(Connection::open(server.get_tls_address(), 1).read_until_closed(), b"");
}

#[tokio::test(flavor = "multi_thread")]
async fn http2_is_negotiated_by_alpn_and_translated_for_an_http1_upstream() {
    let server = TlsGateway::start("");
    let stream = tokio::net::TcpStream::connect(server.get_tls_address()).await.unwrap();
    let connector =
        tokio_rustls::TlsConnector::from(server.certificate_a.build_client_config("h2"));
    let stream = connector.connect("a.test".try_into().unwrap(), stream).await.unwrap();
    let mut client = start_http2_client(&h2::client::Builder::new(), stream).await;

    let request =
        Request::post("https://a.test/x?y").header("cookie", "a=1").header("cookie", "b=2");
    let (response, mut request_body) =
        client.send_request(request.body(()).unwrap(), false).unwrap();
    request_body.send_data("hello".into(), true).unwrap();
    let body = read_http2_body(response.await.unwrap().body_mut()).await.unwrap();
    let received: serde_json::Value = serde_json::from_slice(&body).unwrap();
    assert_eq!(received["path"], "/x?y");
    assert_eq!(received["length"], 5);
    assert_eq!(received["headers"]["host"], "a.test");
    assert_eq!(received["headers"]["cookie"], "a=1; b=2");
    assert_eq!(client.current_max_send_streams(), 128);
}
