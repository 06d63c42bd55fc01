//! Upstreams that authenticate a connection, as NTLM, Negotiate and Kerberos do.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::fixture::forwarding::*;
use crate::fixture::*;

const PROTOCOLS: [&str; 2] = ["http1", "http2"];
/// The base64 prefix of an NTLM `NEGOTIATE_MESSAGE`.
const INITIAL_TOKEN: &str = "TlRMTVNTUAAB";

/// The authentication state of one connection of the upstream.
#[derive(Default)]
struct Session {
    is_challenged: bool,
    user: Option<String>,
}

/// A gateway whose upstream expects [`INITIAL_TOKEN`] and then a user name on one connection. It
/// returns that name in `x-user` from then on, and the connection's index in `x-connection`.
struct AuthGateway {
    gateway: Gateway,
    open_count: Arc<AtomicUsize>,
}

impl AuthGateway {
    async fn start(protocol: &'static str, top_level_config: &str, function_config: &str) -> Self {
        let (listener, upstream) = bind_listener().await;
        let open_count = Arc::new(AtomicUsize::new(0));
        let counter = open_count.clone();
        tokio::spawn(async move {
            for index in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                stream.set_nodelay(true).unwrap();
                counter.fetch_add(1, SeqCst);
                let counter = counter.clone();
                tokio::spawn(async move {
                    serve_connection(stream, protocol, index).await;
                    counter.fetch_sub(1, SeqCst);
                });
            }
        });
        let function_config =
            build_upstream_config(upstream, &format!("protocol = '{protocol}'\n{function_config}"));
        let gateway = Gateway::start(&format!("workers = 1\n{top_level_config}{function_config}"));
        Self { gateway, open_count }
    }

    #[track_caller]
    fn wait_for_open_count(&self, expected: usize) {
        wait_until("the upstream's connection count", || self.open_count.load(SeqCst) == expected);
    }
}

async fn serve_connection(stream: tokio::net::TcpStream, protocol: &str, index: usize) {
    let session = Arc::<Mutex<Session>>::default();
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let mut response = authenticate_request(&request, &mut session.lock().unwrap());
        response.headers_mut().insert("x-connection", index.into());
        // The response does not wait for the request body.
        tokio::spawn(request.into_body().collect());
        std::future::ready(hyper::Result::Ok(response))
    });
    let io = TokioIo::new(stream);
    let _ = match protocol {
        "http2" => http2::Builder::new(TokioExecutor::new()).serve_connection(io, service).await,
        _ => http1::Builder::new().serve_connection(io, service).await,
    };
}

/// The path `/public` needs no authentication. Only the last `Authorization` field counts.
fn authenticate_request(
    request: &Request<Incoming>,
    session: &mut Session,
) -> Response<Empty<Bytes>> {
    let authorization = request.headers().get_all("authorization").iter().next_back();
    let token = authorization.map(|value| value.to_str().unwrap().split_once(' ').unwrap().1);
    let was_challenged =
        std::mem::replace(&mut session.is_challenged, token == Some(INITIAL_TOKEN));
    if let Some(token) = token {
        session.user = (was_challenged && token != INITIAL_TOKEN).then(|| token.to_owned());
    }
    let response = match &session.user {
        Some(user) => Response::builder().header("x-user", user),
        None if request.uri().path() == "/public" => Response::builder(),
        None => Response::builder()
            .status(401)
            .header("www-authenticate", "Basic realm=\"app\"")
            .header(
                "www-authenticate",
                if session.is_challenged { "NTLM challenge" } else { "Digest, ntlm" },
            ),
    };
    response.body(Empty::new()).unwrap()
}

/// Sends `token` with `scheme`, after `headers`.
fn send_token(
    connection: &mut Connection,
    headers: &[&str],
    scheme: &str,
    token: &str,
) -> TestResponse {
    let authorization = format!("Authorization: {scheme} {token}");
    connection.send_request("GET /", &[headers, &[&authorization]].concat(), b"")
}

/// Performs a handshake as the user `alice`.
#[track_caller]
fn sign_in(connection: &mut Connection, headers: &[&str], scheme: &str) {
    assert_eq!(send_token(connection, headers, scheme, INITIAL_TOKEN).status, 401);
    assert_eq!(
        send_token(connection, headers, scheme, "alice").get_header("x-user"),
        Some("alice")
    );
}

/// Returns the user as whom a request with `headers` and no credentials is served.
fn get_user(connection: &mut Connection, headers: &[&str]) -> Option<String> {
    let response = connection.send_request("GET /", headers, b"");
    let user = response.get_header("x-user");
    assert_eq!(response.status, if user.is_some() { 200 } else { 401 });
    user.map(String::from)
}

#[tokio::test(flavor = "multi_thread")]
async fn authenticated_connection_serves_only_its_downstream_connection() {
    for protocol in PROTOCOLS {
        let server = AuthGateway::start(protocol, "", "").await;
        for (headers, scheme) in [
            (&[][..], "NTLM"),
            (&[], "negotiate"),
            (&[], "KERBEROS"),
            (&["Authorization: Basic eA=="], "Ntlm"),
        ] {
            let mut connection = server.gateway.connect();
            sign_in(&mut connection, headers, scheme);
            assert_eq!(get_user(&mut server.gateway.connect(), &[]), None, "{protocol} {scheme}");
            assert_eq!(get_user(&mut connection, &[]).as_deref(), Some("alice"));
            drop(connection);
            assert_eq!(get_user(&mut server.gateway.connect(), &[]), None, "{protocol} {scheme}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_of_a_trusted_proxy_do_not_share_an_authenticated_connection() {
    for protocol in PROTOCOLS {
        let server =
            AuthGateway::start(protocol, "clients.trusted_proxies = ['127.0.0.1']", "").await;
        let first_client = ["X-Forwarded-For: 2001:db8::1"];
        let second_client = ["X-Forwarded-For: 2001:db8::2"];
        let mut proxy = server.gateway.connect();
        sign_in(&mut proxy, &first_client, "NTLM");
        assert_eq!(get_user(&mut proxy, &second_client), None, "{protocol}");
        assert_eq!(get_user(&mut proxy, &first_client).as_deref(), Some("alice"), "{protocol}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn connection_that_carried_a_challenge_leaves_the_shared_pool() {
    for protocol in PROTOCOLS {
        let server = AuthGateway::start(protocol, "", "").await;
        let challenge = server.gateway.get("/");
        assert_eq!(challenge.status, 401);
        let response = server.gateway.get("/public");
        assert_ne!(response.get_header("x-connection"), challenge.get_header("x-connection"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn handshake_and_session_outlast_the_idle_timeout_of_the_shared_pool() {
    for protocol in PROTOCOLS {
        let server = AuthGateway::start(protocol, "", "").await;
        let mut signed_in = server.gateway.connect();
        sign_in(&mut signed_in, &[], "NTLM");
        let mut in_handshake = server.gateway.connect();
        send_token(&mut in_handshake, &[], "NTLM", INITIAL_TOKEN);
        // This opens a shared connection, which becomes idle after the other two.
        assert_eq!(server.gateway.get("/public").get_header("x-connection"), Some("2"));
        server.wait_for_open_count(2);
        assert_eq!(get_user(&mut signed_in, &[]).as_deref(), Some("alice"));
        assert_eq!(
            send_token(&mut in_handshake, &[], "NTLM", "bob").get_header("x-user"),
            Some("bob")
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn restarted_handshake_and_handshake_with_a_large_body_succeed() {
    let server = AuthGateway::start("http1", "", "").await;
    let mut connection = server.gateway.connect();
    send_token(&mut connection, &[], "NTLM", INITIAL_TOKEN);
    let authorization = format!("Authorization: NTLM {INITIAL_TOKEN}");
    let challenge = connection.send_request("POST /", &[&authorization], &vec![0; 3_000_000]);
    let response = send_token(&mut connection, &[], "NTLM", "alice");
    assert_eq!(response.get_header("x-user"), Some("alice"));
    assert_eq!(response.get_header("x-connection"), challenge.get_header("x-connection"));
}

#[tokio::test(flavor = "multi_thread")]
async fn authenticated_connection_closes_with_its_downstream_connection() {
    for protocol in PROTOCOLS {
        let server = AuthGateway::start(protocol, "", "").await;
        let mut connection = server.gateway.connect();
        sign_in(&mut connection, &[], "NTLM");
        drop(connection);
        server.wait_for_open_count(0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn authenticated_connection_closes_when_the_function_stops() {
    for protocol in PROTOCOLS {
        let server = AuthGateway::start(protocol, "", "idle_timeout = '2s'").await;
        let mut connection = server.gateway.connect();
        sign_in(&mut connection, &[], "NTLM");
        server.gateway.wait_for_state("app", "asleep");
        server.wait_for_open_count(0);
        assert_eq!(get_user(&mut connection, &[]), None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn private_connections_are_limited_without_evicting_other_clients() {
    let config = "clients.trusted_proxies = ['127.0.0.1']";
    let server = AuthGateway::start("http1", config, "").await;
    let mut signed_in = server.gateway.connect_as(2);
    sign_in(&mut signed_in, &[], "NTLM");
    let _connections = [(); 300].map(|()| {
        let mut connection = server.gateway.connect();
        assert_eq!(get_user(&mut connection, &["X-Forwarded-For: 192.0.2.1"]), None);
        connection
    });
    server.wait_for_open_count(256);
    assert_eq!(get_user(&mut signed_in, &[]).as_deref(), Some("alice"));
}

#[tokio::test(flavor = "multi_thread")]
async fn interleaved_http2_streams_complete_their_handshakes() {
    let server = AuthGateway::start("http1", "", "").await;
    let client = connect_h2c(&server.gateway).await;
    let send_stream = async |token: Option<&str>| {
        let mut request = Request::get("http://app.test/");
        if let Some(token) = token {
            request = request.header("authorization", format!("NTLM {token}"));
        }
        let (response, _) = client.clone().send_request(request.body(()).unwrap(), true).unwrap();
        let response = await_with_timeout(response).await.unwrap();
        response.headers().get("x-user").map(|user| user.to_str().unwrap().to_owned())
    };
    assert_eq!(send_stream(Some(INITIAL_TOKEN)).await, None);
    assert_eq!(send_stream(None).await, None);
    assert_eq!(send_stream(Some(INITIAL_TOKEN)).await, None);
    let users = tokio::join!(send_stream(Some("alice")), send_stream(Some("alice")));
    assert_eq!(users, (Some("alice".into()), Some("alice".into())));
    assert_eq!(send_stream(None).await.as_deref(), Some("alice"));
    assert_eq!(get_user(&mut server.gateway.connect(), &[]), None);
}

#[test]
fn connection_opened_for_a_retry_stays_private() {
    // Each connection responds with its index. The first closes after reading its second request.
    let upstream = start_scripted_upstream(|index, mut connection| {
        for request_index in 0.. {
            if read_request_head(&mut connection).is_none() || (index, request_index) == (0, 1) {
                return;
            }
            connection.write(format!("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n{index}"));
        }
    });
    let gateway = Gateway::start(&format!("workers = 1{}", build_upstream_config(upstream, "")));
    let mut connection = gateway.connect();
    assert_eq!(send_token(&mut connection, &[], "Negotiate", "ticket").get_text(), "0");
    assert_eq!(send_token(&mut connection, &[], "Negotiate", "ticket").get_text(), "1");
    assert_eq!(gateway.get("/").get_text(), "2");
}
