//! TLS and Unix socket upstreams, and name resolution.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use socket2::{Domain, Socket, Type};

use crate::fixture::forwarding::*;
use crate::fixture::*;

fn build_url_config(url: &str, extra_config: &str) -> String {
    format!("[[function]]\nname = 'app'\nroutes = '/'\nupstream = '{url}'\n{extra_config}")
}

/// Starts an HTTPS echo server with `config`, and returns its port.
async fn start_tls_upstream(config: Arc<ServerConfig>) -> u16 {
    let (listener, address) = bind_listener().await;
    let acceptor = tokio_rustls::TlsAcceptor::from(config);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                tokio::spawn(serve_echo_connection(stream, false));
            }
        }
    });
    address.port()
}

/// Sends a request through a gateway for `https://host:port` that trusts only `trusted_file`.
fn send_tls_request(
    directory: &TestDirectory,
    host: &str,
    port: u16,
    trusted_file: &str,
) -> TestResponse {
    let config = build_url_config(&format!("https://{host}:{port}"), "");
    let gateway = Gateway::start_in(directory, &config, |command| {
        command.env("SSL_CERT_FILE", trusted_file);
    });
    gateway.get("/")
}

#[tokio::test(flavor = "multi_thread")]
async fn https_upstream_must_have_a_trusted_certificate_for_its_host() {
    let directory = TestDirectory::new();
    let port = start_tls_upstream(
        Certificate::write(&directory, "real", "localhost").build_server_config(),
    )
    .await;
    Certificate::write(&directory, "other", "localhost");

    let received = send_tls_request(&directory, "localhost", port, "real.pem").parse_json();
    assert_eq!(received["headers"]["host"], format!("localhost:{port}"));
    assert_eq!(received["headers"]["x-forwarded-host"], "app.test");
    for (host, trusted_file) in [("localhost", "other.pem"), ("127.0.0.1", "real.pem")] {
        let response = send_tls_request(&directory, host, port, trusted_file);
        assert_eq!(response.get_problem_type(), "bad-gateway", "{host} {trusted_file}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs openssl"]
async fn self_signed_openssl_certificate_is_accepted_for_its_name() {
    for name_arguments in
        ["-subj /CN=localhost", "-subj /CN=app -addext subjectAltName=DNS:localhost"]
    {
        let directory = TestDirectory::new();
        let arguments =
            format!("req -x509 -newkey rsa:2048 -nodes -keyout a.key -out a.pem {name_arguments}");
        let output = Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(directory.get_root())
            .output();
        let (exit_code, _, stderr) = decode_output(output.unwrap());
        assert_eq!(exit_code, 0, "{stderr}");
        let certificate = CertificateDer::from_pem_file(directory.get_path("a.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(directory.get_path("a.key")).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key);
        let port = start_tls_upstream(config.unwrap().into()).await;

        assert_eq!(send_tls_request(&directory, "localhost", port, "a.pem").status, 200);
        assert_eq!(send_tls_request(&directory, "127.0.0.1", port, "a.pem").status, 502);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http1_client_reaches_an_http2_upstream_on_a_unix_socket() {
    let directory = TestDirectory::new();
    let listener = tokio::net::UnixListener::bind(directory.get_path("app.sock")).unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_echo_connection(stream, true));
        }
    });
    let config = build_url_config("unix:app.sock", "protocol = 'http2'");
    let gateway = Gateway::start_in(&directory, &config, |_| {});
    let received = gateway.connect().send_chunked_request("POST /a", &[3, 4]).parse_json();
    assert_eq!(received["path"], "http://app.test/a");
    assert_eq!(received["length"], 7);
}

/// Starts a gateway for `http://upstream.test:port` that resolves names from the file `hosts`.
fn start_gateway_with_hosts(hosts: &str, port: u16, extra_config: &str) -> Gateway {
    let directory = TestDirectory::new();
    directory.write("hosts", hosts);
    let config = build_url_config(&format!("http://upstream.test:{port}"), extra_config);
    Gateway::start_in(&directory, &config, |command| {
        command.env("LD_PRELOAD", "libnss_wrapper.so");
        command.env("NSS_WRAPPER_HOSTS", directory.get_path("hosts"));
    })
}

#[test]
#[ignore = "needs libnss-wrapper"]
fn address_that_drops_syns_is_skipped() {
    let port = start_echo_upstream().port();
    // Linux drops SYNs while the accept queue is full, and a backlog of 0 holds one entry.
    let full_address = SocketAddr::from(([127, 0, 0, 2], port));
    let full_listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    full_listener.bind(&full_address.into()).unwrap();
    full_listener.listen(0).unwrap();
    let _queued = TcpStream::connect(full_address).unwrap();

    let gateway =
        start_gateway_with_hosts("127.0.0.2 upstream.test\n127.0.0.1 upstream.test\n", port, "");
    assert_eq!(gateway.get("/").status, 200);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs libnss-wrapper"]
async fn busy_pool_follows_a_dns_change() {
    for protocol in ["http1", "http2"] {
        let is_http2 = protocol == "http2";
        let upstream = if is_http2 { start_http2_echo_upstream() } else { start_echo_upstream() };
        let port = upstream.port();
        let new_listener = TcpListener::bind(("127.0.0.2", port)).unwrap();
        new_listener.set_nonblocking(true).unwrap();
        let new_listener = tokio::net::TcpListener::from_std(new_listener).unwrap();
        let accepted = tokio::spawn(async move {
            tokio::spawn(serve_echo_connection(new_listener.accept().await.unwrap().0, is_http2));
        });
        let gateway = start_gateway_with_hosts(
            "127.0.0.1 upstream.test\n",
            port,
            &format!("protocol = '{protocol}'"),
        );
        let mut connection = gateway.connect();
        assert_eq!(connection.send_request("GET /", &[], b"").status, 200);

        // A new inode makes nss_wrapper read the file again, whatever its modification time.
        gateway.write("hosts.new", "127.0.0.2 upstream.test\n");
        std::fs::rename(gateway.get_path("hosts.new"), gateway.get_path("hosts")).unwrap();
        wait_until("a connection to the new address", || {
            assert_eq!(connection.send_request("GET /", &[], b"").status, 200);
            accepted.is_finished()
        });
    }
}
