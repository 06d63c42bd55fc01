//! Concurrent load and fault injection, for 8 s or `WAKEGATE_SOAK_SECONDS`. `scripts/soak` runs it
//! for 20 minutes.

use std::fs::DirEntry;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::fixture::*;

const MEMORY_LIMIT_KILOBYTES: u64 = 512 << 10;
const METERED_REQUESTS_PER_SECOND: u64 = 20;
/// The growth between the second and the last quarter of the run that does not count as a leak.
const GROWTH_TOLERANCE: ResourceUsage =
    ResourceUsage { memory_kilobytes: 16 << 10, descriptor_count: 40, child_count: 1 };

/// What one thread of the test does in a loop.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Workload {
    Admitted,
    Refused,
    Metered,
    FunctionCrash,
    Disconnect,
    ReloadAndStoreRestart,
    UsageSampling,
}

const WORKLOADS: [Workload; 9] = [
    Workload::Admitted,
    Workload::Admitted,
    Workload::Refused,
    Workload::Refused,
    Workload::Metered,
    Workload::FunctionCrash,
    Workload::Disconnect,
    Workload::ReloadAndStoreRestart,
    Workload::UsageSampling,
];

#[derive(Clone, Copy, Debug)]
struct ResourceUsage {
    memory_kilobytes: u64,
    descriptor_count: usize,
    child_count: usize,
}

#[test]
#[ignore = "needs redis-server"]
fn concurrent_faults_cause_no_leak_excess_admission_or_wake() {
    let seconds = std::env::var("WAKEGATE_SOAK_SECONDS").map_or(8, |text| text.parse().unwrap());
    let redis = Redis::start();
    let echo_address = start_echo_upstream();
    let started_at = Instant::now();
    let store_config = redis.build_store_config("");
    let mut gateway = start_with_memory_limit(&build_config(20_000, echo_address, &store_config));
    assert_eq!(gateway.get("/protected").status, 200);
    let initial_usage = measure_usage(&gateway);

    let deadline = Instant::now() + Duration::from_secs(seconds);
    let redis = Mutex::new(redis);
    let samples = Mutex::new(Vec::new());
    // Each count is a number of iterations, except that `Metered` counts admitted requests.
    let counts = run_in_parallel(WORKLOADS.len(), |index| {
        let mut rng = Rng::with_seed(index as u64);
        let mut connection = gateway.connect();
        let mut count = 0;
        while Instant::now() < deadline {
            match WORKLOADS[index] {
                Workload::Admitted => send_admitted_request(&mut connection, &mut rng),
                Workload::Refused => {
                    send_refused_request(&mut connection, count * 2 + index as u32)
                }
                Workload::Metered => {
                    if send_metered_request(&mut connection, &mut rng) != 200 {
                        continue;
                    }
                }
                Workload::FunctionCrash => send_request_that_may_crash(&gateway, &mut rng),
                Workload::Disconnect => disconnect_during_request(&gateway, &mut rng),
                Workload::ReloadAndStoreRestart => {
                    sleep_for_millis(rng.u64(200..1500));
                    if count % 2 == 0 {
                        // A different `max_keys` makes the reload migrate every table.
                        let max_keys = 20_001 + count % 4;
                        gateway.reload(&build_config(max_keys, echo_address, &store_config));
                    } else {
                        restart_redis(&mut redis.lock().unwrap(), rng.u64(0..500));
                    }
                }
                Workload::UsageSampling => {
                    sleep_for_millis(100);
                    samples.lock().unwrap().push(measure_usage(&gateway));
                }
            }
            count += 1;
        }
        (WORKLOADS[index], count)
    });

    let metered_limit =
        METERED_REQUESTS_PER_SECOND as f64 * (1.0 + started_at.elapsed().as_secs_f64());
    println!("counts: {counts:?}; metered limit: {metered_limit:.0}");
    println!("function starts: {}", gateway.get_start_count());
    for (workload, count) in counts {
        assert!(count > 0, "{workload:?} made no progress");
        if workload == Workload::Metered {
            assert!(f64::from(count) <= metered_limit);
        }
    }
    assert_eq!(gateway.get_event_pids("start protected").len(), 1);
    assert_no_growth(&samples.into_inner().unwrap());
    wait_for_resource_release(&gateway, initial_usage);
    assert_eq!(gateway.terminate(), 0);
}

/// Compares the peaks of the second and the last quarter of `samples`. The first is warm-up.
fn assert_no_growth(samples: &[ResourceUsage]) {
    let peaks: Vec<_> = samples.chunks(samples.len().div_ceil(4)).map(get_peak_usage).collect();
    println!("peak usage per quarter: {peaks:?}");
    let [_, early, _, late] = peaks[..] else { panic!("only {} samples", samples.len()) };
    assert!(late.memory_kilobytes <= early.memory_kilobytes + GROWTH_TOLERANCE.memory_kilobytes);
    assert!(late.descriptor_count <= early.descriptor_count + GROWTH_TOLERANCE.descriptor_count);
    assert!(late.child_count <= early.child_count + GROWTH_TOLERANCE.child_count);
}

/// Waits until `gateway` has no slot in use, no child, and no more descriptors than `initial_usage`.
fn wait_for_resource_release(gateway: &Gateway, initial_usage: ResourceUsage) {
    gateway.wait_for_slots(0);
    wait_until("the tunnels to close", || gateway.get_usage("slots", "tunnels") == 0);
    // Process ids are reused in a long run, so functions are identified by their working directory.
    let is_in_test_directory = |process: &DirEntry| {
        process.path().join("cwd").read_link().is_ok_and(|path| path == gateway.get_root())
    };
    wait_until("every process but the gateway to exit", || {
        std::fs::read_dir("/proc").unwrap().flatten().filter(is_in_test_directory).count() == 1
    });
    wait_until("the descriptors to close and the shims to be reaped", || {
        let usage = measure_usage(gateway);
        usage.child_count == 0 && usage.descriptor_count <= initial_usage.descriptor_count
    });
}

fn build_config(max_keys: u32, echo_address: SocketAddr, store_config: &str) -> String {
    let flaky = build_function_config(
        "flaky",
        "",
        "routes = '/flaky'\nstrip_prefix = true\nidle_timeout = '20ms'",
    );
    let protected =
        build_function_config("protected", "", "routes = '/protected'\nidle_timeout = '100ms'");
    let echo = build_upstream_config(echo_address, "");
    format!(
        "state_file = 'state'\naccess_log = '/dev/null'
        limits = {{ rate_per_min = 6000, max_body_bytes = '1MiB', max_keys = {max_keys} }}
        clients.trusted_proxies = '127.0.0.1'
        {flaky}{protected}{echo}{store_config}
        [[rule]]\nname = 'once'\nmatch.function = 'protected'\nrate = '1/day'\nkey = 'function'
        [[rule]]\nname = 'secret'\nmatch.path = '/protected/secret'\ndeny = true
        [[rule]]\nname = 'metered'\nmatch.path = '/metered'\nrate = '{METERED_REQUESTS_PER_SECOND}/s'\nkey = 'function'"
    )
}

fn start_with_memory_limit(config: &str) -> Gateway {
    Gateway::start_in(&TestDirectory::new(), config, |command| {
        let script = format!("ulimit -d {MEMORY_LIMIT_KILOBYTES}; exec \"$0\" \"$@\"");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, PROGRAM]);
        shell.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
        *command = shell;
    })
}

/// Builds an `X-Forwarded-For` line with the address that `client_index` selects out of 2²⁰.
fn build_client_header(client_index: u32) -> String {
    format!("X-Forwarded-For: {}", Ipv4Addr::from_bits((10 << 24) + client_index % (1 << 20)))
}

fn send_admitted_request(connection: &mut Connection, rng: &mut Rng) {
    let body = vec![b'a'; if rng.bool() { 0 } else { rng.usize(..50_000) }];
    let response =
        connection.send_request("POST /", &[&build_client_header(rng.u32(..5000))], &body);
    assert_eq!(response.status, 200);
    assert_eq!(response.parse_json()["length"], body.len());
}

fn send_refused_request(connection: &mut Connection, client_index: u32) {
    let cases = [("GET /protected", "rate-limited"), ("GET /protected/secret", "forbidden")];
    let (request_line, expected_problem) = cases[client_index as usize / 2 % 2];
    let response =
        connection.send_request(request_line, &[&build_client_header(client_index)], b"");
    assert_eq!(response.get_problem_type(), expected_problem);
}

/// Returns the status code, which is 200 or 429.
fn send_metered_request(connection: &mut Connection, rng: &mut Rng) -> u16 {
    sleep_for_millis(2);
    let client_header = build_client_header(rng.u32(..));
    let status = connection.send_request("GET /metered", &[&client_header], b"").status;
    assert!(status == 200 || status == 429, "{status}");
    status
}

fn send_request_that_may_crash(gateway: &Gateway, rng: &mut Rng) {
    sleep_for_millis(rng.u64(..100));
    let request_line = if rng.u8(..8) == 0 { "GET /flaky/crash" } else { "GET /flaky/" };
    let response = gateway.send_request(request_line, &[&build_client_header(rng.u32(..))]);
    if response.status != 200 {
        // Consecutive early crashes start the backoff, during which a wake is refused.
        let problem_type = response.get_problem_type();
        let is_crash_result = matches!(problem_type.as_str(), "bad-gateway" | "wake-failed");
        assert!(is_crash_result, "{}", response.get_text());
    }
}

fn disconnect_during_request(gateway: &Gateway, rng: &mut Rng) {
    let mut connection = gateway.connect();
    let client = build_client_header(rng.u32(..));
    match rng.u8(..7) {
        0 => connection.write("GET / HT"),
        1 => connection.send_head("POST /", &[&client, "Content-Length: 9"]),
        2 => connection.send_head("POST /protected", &[&client, "Content-Length: 9999999"]),
        3 => connection.send_head("GET /zeros/1000", &[&client]),
        4 => connection.send_head("GET /flaky/hold", &[&client]),
        5 => connection.send_head("POST /flaky/", &[&client, "Transfer-Encoding: chunked"]),
        _ => {
            connection.send_head("GET /flaky/", &[&client, "Connection: upgrade", "Upgrade: echo"])
        }
    }
    sleep_for_millis(rng.u64(..30));
}

fn restart_redis(redis: &mut Redis, downtime_millis: u64) {
    redis.process.kill();
    sleep_for_millis(downtime_millis);
    *redis = Redis::start_on(redis.port, "");
}

fn measure_usage(gateway: &Gateway) -> ResourceUsage {
    let pid = gateway.process.get_pid();
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    ResourceUsage {
        memory_kilobytes: gateway.process.get_status_kilobytes("RssAnon"),
        descriptor_count: std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        child_count: children.split_whitespace().count(),
    }
}

fn get_peak_usage(samples: &[ResourceUsage]) -> ResourceUsage {
    ResourceUsage {
        memory_kilobytes: samples.iter().map(|sample| sample.memory_kilobytes).max().unwrap(),
        descriptor_count: samples.iter().map(|sample| sample.descriptor_count).max().unwrap(),
        child_count: samples.iter().map(|sample| sample.child_count).max().unwrap(),
    }
}
