//! The nginx and HAProxy recipes of `docs/clients.md`.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use crate::docs::find_doc_example;
use crate::fixture::forwarding::bind_listener;
use crate::fixture::*;

const PROXY_PROGRAMS: [&str; 2] = ["nginx", "haproxy"];

/// Runs nginx in `directory` with `http_config` inside its `http` block, and waits until `port`
/// accepts connections. `configure_command` can modify the command.
pub fn start_nginx(
    directory: &TestDirectory,
    http_config: &str,
    port: u16,
    configure_command: impl FnOnce(&mut Command),
) -> Process {
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    directory.write(
        "nginx.conf",
        format!(
            "daemon off; master_process off; pid pid; events {{}}
             http {{ access_log off; client_header_timeout 1h; {temp_paths}\n{http_config} }}"
        ),
    );
    let mut command = Command::new("nginx");
    command.args(["-p", ".", "-e", "stderr", "-c", "nginx.conf"]).current_dir(directory.get_root());
    configure_command(&mut command);
    let process = Process::start(&mut command);
    wait_until("nginx to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    process
}

/// A gateway behind a proxy, both configured as in the manual except for their addresses.
struct ProxiedGateway {
    _proxy: Process,
    _gateway: Gateway,
    proxy_address: SocketAddr,
}

impl ProxiedGateway {
    /// `program` is one of [`PROXY_PROGRAMS`]. `config` is appended to the gateway's recipe.
    fn start(program: &str, config: &str) -> Self {
        Self::start_with(program, config, |_| {})
    }

    fn start_with(program: &str, config: &str, configure_nginx: impl FnOnce(&mut Command)) -> Self {
        let recipe = find_doc_example("clients.md", &format!("# wakegate.toml, behind {program}"));
        let gateway = Gateway::start(&(recipe + config));
        let proxy_address = SocketAddr::from(([127, 0, 0, 1], find_free_port()));
        let proxy_config = find_doc_example("clients.md", &format!("# {program}."))
            .replace("127.0.0.1:8080", &gateway.address.to_string())
            .replace("*:80", &proxy_address.to_string());
        let proxy = if program == "nginx" {
            start_nginx(&gateway, &proxy_config, proxy_address.port(), configure_nginx)
        } else {
            gateway.write("haproxy.cfg", proxy_config);
            Process::start_server(&gateway, "haproxy -db -f haproxy.cfg", proxy_address.port())
        };
        Self { _proxy: proxy, _gateway: gateway, proxy_address }
    }

    /// Connects to the proxy from 127.0.0.`client`.
    fn connect_as(&self, client: u8) -> Connection {
        Connection::open(self.proxy_address, client)
    }
}

fn build_echo_config() -> String {
    build_upstream_config(start_echo_upstream(), "")
}

#[test]
#[ignore = "needs nginx and haproxy"]
fn client_address_is_preserved_and_spoofed_headers_are_replaced() {
    let spoofed_headers = [
        "X-Forwarded-For",
        "X-Forwarded-Host",
        "X-Forwarded-Port",
        "X-Forwarded-Prefix",
        "X-Request-Id",
    ]
    .map(|name| format!("{name}: 192.0.2.6"));
    let spoofed_headers = spoofed_headers.each_ref().map(String::as_str);
    for program in PROXY_PROGRAMS {
        let config = format!("[limits]\nrate_per_min = 1{}", build_echo_config());
        let proxied = ProxiedGateway::start(program, &config);
        let send_request =
            |client| proxied.connect_as(client).send_request("GET /", &spoofed_headers, b"");
        let headers = &send_request(2).parse_json()["headers"];
        assert_eq!(headers["x-forwarded-for"], "127.0.0.2", "{program}");
        assert!(!headers.to_string().contains("192.0.2.6"), "{program}: {headers}");
        assert_eq!([send_request(2).status, send_request(3).status], [429, 200], "{program}");
    }
}

#[test]
#[ignore = "needs nginx and haproxy"]
fn body_size_is_limited_only_by_the_gateway() {
    for program in PROXY_PROGRAMS {
        let proxied = ProxiedGateway::start(program, &build_echo_config());
        let response = proxied.connect_as(2).send_request("POST /", &[], &vec![0; 2_000_000]);
        assert_eq!(response.parse_json()["length"], 2_000_000, "{program}");
        let mut connection = proxied.connect_as(2);
        connection.send_head("POST /", &["Content-Length: 20000000"]);
        assert_eq!(connection.read_response().get_problem_type(), "body-too-large", "{program}");
    }
}

#[test]
#[ignore = "needs nginx and haproxy"]
fn request_and_response_bodies_are_streamed() {
    for program in PROXY_PROGRAMS {
        let proxied = ProxiedGateway::start(program, &build_echo_config());
        let mut connection = proxied.connect_as(2);
        // The request never ends, so a proxy that buffers either body returns nothing.
        connection.write(
            "POST /echo HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n",
        );
        assert_eq!(connection.read_head().status, 200, "{program}");
        assert_eq!(connection.read_chunk().unwrap().unwrap(), b"first", "{program}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx and haproxy"]
async fn websocket_messages_are_echoed() {
    let (listener, upstream) = bind_listener().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (sink, messages) = tokio_tungstenite::accept_async(stream).await.unwrap().split();
            tokio::spawn(messages.forward(sink));
        }
    });
    for program in PROXY_PROGRAMS {
        let proxied = ProxiedGateway::start(program, &build_upstream_config(upstream, ""));
        let stream = tokio::net::TcpStream::connect(proxied.proxy_address).await.unwrap();
        let (mut websocket, _) =
            tokio_tungstenite::client_async("ws://app.test/", stream).await.unwrap();
        websocket.send(Message::text("hello")).await.unwrap();
        assert_eq!(websocket.next().await.unwrap().unwrap(), Message::text("hello"), "{program}");
    }
}

#[test]
#[ignore = "needs nginx and libfaketime"]
fn nginx_outlasts_the_default_wake_timeout() {
    // On nginx's clock, the boot takes 150 s.
    let config = build_command_config("BOOT_TAKES = '3'", "");
    let proxied = ProxiedGateway::start_with("nginx", &config, |command| {
        command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketime.so.1").env("FAKETIME", "+0 x50");
    });
    let response = proxied.connect_as(2).send_request("GET /", &[], b"");
    assert_eq!(response.status, 200);
    let nginx_time = httpdate::parse_http_date(response.get_header("date").unwrap()).unwrap();
    let clock_lead = nginx_time.duration_since(std::time::SystemTime::now()).unwrap();
    assert!(clock_lead.as_secs() > 120, "{clock_lead:?}");
}
