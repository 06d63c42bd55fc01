//! Backends that run while their function is asleep.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;

const NO_OP_COMMANDS: &str = "start = ['true']\nstop = ['true']";

#[test]
fn backend_that_starts_after_the_gateway_is_adopted_and_stopped() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("idle_timeout = '1s'");
    start_externally(&backend);
    gateway.wait_for_log("adopted the running backend");
    wait_until("the stop", || get_stop_count(&gateway) == 1);
}

#[test]
fn discovery_sends_no_request() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("idle_timeout = '4s'");
    let listener = std::net::TcpListener::bind(("127.0.0.1", backend.port)).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            if stream.unwrap().read(&mut [0]).unwrap() > 0 {
                backend.directory.write("request", "received");
            }
        }
    });
    gateway.wait_for_state("app", "awake");
    assert_eq!(gateway.read("request"), "");
}

#[test]
fn request_waits_until_a_discovered_backend_is_ready() {
    let backend = StartStopBackend::new();
    let gateway = backend.start_gateway("idle_timeout = '4s'\nready_path = '/healthz'");
    gateway.write("broken", "export WARMING_TAKES=4");
    start_externally(&backend);
    gateway.write("start", "");
    gateway.wait_for_state("app", "awake");
    assert_eq!(gateway.get("/healthz").status, 200);
}

#[test]
fn proxy_without_a_backend_is_not_adopted() {
    for response in ["", "HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"] {
        let connection_count = Arc::new(AtomicUsize::new(0));
        let counter = connection_count.clone();
        let address = start_scripted_upstream(move |_, mut connection| {
            counter.fetch_add(1, SeqCst);
            if !response.is_empty()
                && connection.get_reader().read(&mut [0]).is_ok_and(|count| count > 0)
            {
                connection.write(response);
            }
        });
        let settings = format!("{NO_OP_COMMANDS}\nidle_timeout = '500ms'");
        let gateway = Gateway::start(&build_upstream_config(address, &settings));
        wait_until("several probes", || connection_count.load(SeqCst) > 5);
        assert!(!gateway.read_log().contains("adopted"));
    }
}

#[test]
fn backend_is_not_probed_while_asleep_if_adopt_is_false() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let settings = format!("{NO_OP_COMMANDS}\nidle_timeout = '200ms'\nadopt = false");
    let _gateway =
        Gateway::start(&build_upstream_config(listener.local_addr().unwrap(), &settings));
    // The duration is under test: it covers several poll intervals.
    sleep_for_millis(1000);
    assert!(listener.accept().is_err());
}

#[test]
fn function_does_not_adopt_the_backend_of_another_function_at_its_address() {
    for start in ["'start']", "'./start']"] {
        let backend = StartStopBackend::new();
        let other_config = backend
            .build_config("idle_timeout = '200ms'")
            .replace("'app'\nroutes = '/'", "'other'")
            .replace("'start']", start);
        let gateway = backend.start_gateway(&other_config);
        assert_eq!(gateway.get("/sleep/1.5").status, 200);
        assert!(!gateway.read_log().contains("adopted"));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn backend_of_a_killed_node_is_adopted_only_after_its_lease_expires() {
    let backend = StartStopBackend::new();
    let redis = Redis::start();
    let config = format!("idle_timeout = '500ms'{}", redis.build_store_config(""));
    let [surviving_gateway, mut killed_gateway] = [(); 2].map(|()| backend.start_gateway(&config));
    let _pending_request = killed_gateway.open_pending_request(1, "/hold");
    assert_eq!(killed_gateway.get("/sleep/1.5").status, 200);
    assert!(!surviving_gateway.read_log().contains("adopted"));
    killed_gateway.process.kill();
    wait_until("the stop", || get_stop_count(&surviving_gateway) == 1);
}
