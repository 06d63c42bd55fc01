//! What precedes HTTP: inherited sockets, the PROXY header and certificate selection.

use std::io::BufReader;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::Command;

use rustls::{ClientConnection, StreamOwned};

use super::load::start_echo_gateway;
use crate::fixture::*;

/// Sends `GET /` over TLS to `address` with `server_name` as SNI, trusting only `trusted`.
fn get_over_tls(address: SocketAddr, trusted: &Certificate, server_name: &'static str) -> u16 {
    let session = ClientConnection::new(
        trusted.build_client_config("http/1.1"),
        server_name.try_into().unwrap(),
    );
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let mut connection = Connection(BufReader::new(StreamOwned::new(session.unwrap(), stream)));
    connection.send_request("GET /", &[], b"").status
}

#[test]
fn unmatched_inherited_socket_serves_tls_if_plain_http_is_disabled() {
    let directory = TestDirectory::new();
    let certificate = Certificate::write(&directory, "a", "a.test");
    let tls = "[tls]\nlisten = '127.0.0.1:0'\ncertificates = [{ cert = 'a.pem', key = 'a.key' }]";
    let function = build_upstream_config(start_echo_upstream(), "");
    directory.write("tls.toml", format!("listen = []\n{tls}{function}"));
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let script = "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" serve -c tls.toml 3<&0 </dev/null 2>log";
    let mut command = Command::new("sh");
    command.args(["-c", script, PROGRAM]).current_dir(directory.get_root());
    let _process = Process::start(command.stdin(OwnedFd::from(socket)));

    let mut plain_connection = Connection::open(address, 1);
    plain_connection.send_head("GET /", &["Connection: close"]);
    assert!(!plain_connection.read_until_closed().starts_with(b"HTTP/"));
    assert_eq!(get_over_tls(address, &certificate, "a.test"), 200);
}

#[test]
fn exact_certificate_is_preferred_to_an_earlier_wildcard() {
    let directory = TestDirectory::new();
    let wildcard = Certificate::write(&directory, "wildcard", "*.a.test");
    let exact = Certificate::write(&directory, "exact", "www.a.test");
    let tls = "[tls]\nlisten = '127.0.0.1:0'\ncertificates = [\
        { cert = 'wildcard.pem', key = 'wildcard.key' }, { cert = 'exact.pem', key = 'exact.key' }]";
    let function = build_upstream_config(start_echo_upstream(), "");
    let gateway = Gateway::start_in(&directory, &format!("{tls}{function}"), |_| {});
    let address = gateway.get_logged_address("listening on https://");
    assert_eq!(get_over_tls(address, &exact, "WWW.a.test"), 200);
    assert_eq!(get_over_tls(address, &wildcard, "other.a.test"), 200);
}

#[test]
fn proxy_header_with_an_unspecified_source_falls_back_to_the_peer() {
    let gateway =
        start_echo_gateway("clients = { trusted_proxies = '127.0.0.2', proxy_protocol = true }");
    for addresses in ["TCP4 0.0.0.0 127.0.0.1", "TCP6 :: ::1", "TCP6 ::ffff:0:0 ::1"] {
        let mut connection = gateway.connect_as(2);
        connection.write(format!("PROXY {addresses} 1000 80\r\n"));
        let received = connection.send_request("GET /", &[], b"").parse_json();
        assert_eq!(received["headers"]["x-forwarded-for"], "127.0.0.2", "{addresses}");
    }
}
