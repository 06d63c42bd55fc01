//! Helpers for the tests that put a gateway under load.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fixture::*;

/// Longer than `TEST_TIMEOUT`, so that no timeout ends the load for the gateway.
pub const LONG_TIMEOUTS: &str = "timeouts = { header = '2m', keep_alive = '2m', stall = '2m' }\n";
/// The last byte of an address that sends no load.
const VISITOR: u8 = 254;

/// Starts a gateway with `config`, and an HTTP/1.1 echo upstream on every path.
pub fn start_echo_gateway(config: &str) -> Gateway {
    raise_descriptor_limit();
    Gateway::start(&format!("{config}{}", build_upstream_config(start_echo_upstream(), "")))
}

/// Starts a gateway with `config` whose soft and hard descriptor limits are `descriptor_limit`.
pub fn start_gateway_with_descriptor_limit(descriptor_limit: u32, config: &str) -> Gateway {
    raise_descriptor_limit();
    let directory = TestDirectory::new();
    let listeners = "listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\nworkers = 2\n";
    directory.write("limited.toml", format!("{listeners}{LONG_TIMEOUTS}{config}"));
    let script = format!("ulimit -n {descriptor_limit}; exec \"$0\" serve -c limited.toml");
    let mut command = Command::new("sh");
    command.args(["-c", &script, PROGRAM]).current_dir(directory.get_root());
    Gateway::launch(&directory, "limited".into(), command)
}

/// Raises the test process's own soft descriptor limit to its hard limit.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Asserts that a new client gets a 200 for `/`, and that `/healthz` answers, within one second.
/// All of three attempts must succeed, but only the fastest is timed, since other tests are running.
#[track_caller]
pub fn assert_visitor_is_served(gateway: &Gateway) {
    let durations = [(); 3].map(|()| {
        let started_at = Instant::now();
        let response = gateway.connect_as(VISITOR).send_request("GET /", &[], b"");
        assert_eq!(response.status, 200, "{}", response.get_text());
        assert_eq!(gateway.send_admin_request("/healthz").status, 200);
        started_at.elapsed()
    });
    assert!(durations.iter().any(|duration| duration < &Duration::from_secs(1)), "{durations:?}");
}
