//! State file version 1 and Redis key format `v1`, which every later release must load.
//!
//! A gateway built from commit 514862a wrote the literals in this file. It had all of [`LIMITS`],
//! and admitted one request from 127.0.0.1 with [`API_KEY_HEADER`] to the function `app`.
//! The tests replace only the timestamps, since the buckets would otherwise have refilled.

use std::net::SocketAddr;

use wakegate::admission::rate_limit::hash_stable_key;

use crate::fixture::*;

const API_KEY_HEADER: &str = "X-Api-Key: one";

/// A limit of one token, and the bucket that it had in Redis.
struct Limit {
    config: &'static str,
    redis_key: &'static str,
    expected_problem: &'static str,
}

const LIMITS: [Limit; 5] = [
    Limit {
        config: "limits = { rate_per_min = 1, burst = 1 }",
        redis_key: "wakegate:v1:limits:629bcbcda19a5cd7817ea7e45f220faf",
        expected_problem: "rate-limited",
    },
    Limit {
        config: "wakes.per_client = '1/day'",
        redis_key: "wakegate:v1:wakes:client:56817f8fd92637815eb755c02bc3a448",
        expected_problem: "wake-budget",
    },
    Limit {
        config: "wakes.per_function = '1/day'",
        redis_key: "wakegate:v1:wakes:function:291bb17fac224e693fad2e096ca0de29",
        expected_problem: "wake-budget",
    },
    Limit {
        config: "[[rule]]\nname = 'keys'\nkey = 'header:X-Api-Key'\nrate = '1/hour'",
        redis_key: "wakegate:v1:rule:keys:47a59f7e53688feaeca9b476fb863897",
        expected_problem: "rate-limited",
    },
    Limit {
        config: "[[rule]]\nname = 'space'\nkey = 'namespace'\nrate = '1/hour'",
        redis_key: "wakegate:v1:rule:space:a942da20b83bf79c1d7e7626354cb880",
        expected_problem: "rate-limited",
    },
];

/// The header; the tables `limits`, `wakes:client`, `wakes:function`, `rule:keys`, `new-values:keys`
/// and `rule:space`, each followed by its one bucket; and the checksum.
const STATE_FILE_HEX: &str = "
    77616b65676174652d73746174650a 00000001 000000006b40b9341551d150
    0006 6c696d697473 000000000000003c00000000 00000001
    00000000000000000000ffff7f000001 000000000000003b3a6c8dba
    000c 77616b65733a636c69656e74 000000000001518000000000 00000001
    00000000000000000000ffff7f000001 000000000001517f3b4326a6
    000e 77616b65733a66756e6374696f6e 000000000001518000000000 00000001
    c6f3adb0abeb47d6862772b45fe8dd10 000000000001517f3b4326a6
    0009 72756c653a6b657973 0000000000000e1000000000 00000001
    6061c2d4b74952f0a1596e9696461108 0000000000000e0f3ac0cc4e
    000f 6e65772d76616c7565733a6b657973 00000000000000380ee6b280 00000001
    00000000000000000000ffff7f000001 00000000000000380db8763a
    000a 72756c653a7370616365 0000000000000e1000000000 00000001
    eb906646bc3ffdc2269f3607dd6f461c 0000000000000e0f3ac0cc4e
    fa206757";
/// The position of the seconds of the header's timestamp.
const STATE_FILE_TIMESTAMP: std::ops::Range<usize> = 19..27;

/// The timestamp, one consumed token and no accrued time. The five values differed only in the first.
const REDIS_BUCKET_HEX: &str = "43199231689999bc 3ff0000000000000 0000000000000000";

/// The settings from which the launch hash in [`LAUNCH_LEASES_KEY`] is derived.
const LAUNCH_CONFIG: &str = "start = ['true']\ndir = '/'\nenv = { A = 'b' }";
const LAUNCH_LEASES_KEY: &str = "wakegate:v1:leases:@9818260f513a93c44f0bb706063d7a10";
const NAME_LEASES_KEY: &str = "wakegate:v1:leases:app";
const LEASE_HOLDER_ID: &str = "b3c9effd108fe4c8";
/// The running marker of a backend at port 34335.
const RUNNING_KEY: &str = "wakegate:v1:running:app:22ec3ad70096e3dab9f51ba37a8f101b";

fn decode_hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let parse_byte = |offset: usize| u8::from_str_radix(&digits[offset..][..2], 16).unwrap();
    (0..digits.len()).step_by(2).map(parse_byte).collect()
}

fn get_unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Starts a gateway in `directory` with `top_level_config` and only `limit`, and asserts that it
/// refuses its first request.
fn assert_bucket_is_empty(directory: &TestDirectory, top_level_config: &str, limit: &Limit) {
    let function_config = build_upstream_config(start_echo_upstream(), "idle_timeout = '1m'");
    let config = format!("{top_level_config}\n{}{function_config}", limit.config);
    let response =
        Gateway::start_in(directory, &config, |_| {}).send_request("GET /", &[API_KEY_HEADER]);
    assert_eq!(response.status, 429, "{}", limit.config);
    assert_eq!(response.get_problem_type(), limit.expected_problem, "{}", limit.config);
}

#[test]
fn state_file_version_1_restores_every_kind_of_bucket() {
    let mut bytes = decode_hex(STATE_FILE_HEX);
    let (content, checksum) = bytes.split_last_chunk_mut().unwrap();
    assert_eq!(*checksum, crc32fast::hash(content).to_be_bytes());
    content[STATE_FILE_TIMESTAMP].copy_from_slice(&get_unix_seconds().to_be_bytes());
    *checksum = crc32fast::hash(content).to_be_bytes();
    for limit in &LIMITS {
        let directory = TestDirectory::new();
        directory.write("state", &bytes);
        assert_bucket_is_empty(&directory, "state_file = 'state'", limit);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn redis_format_v1_restores_every_kind_of_bucket() {
    let redis = Redis::start();
    let store_config =
        format!("store = {{ url = 'redis://127.0.0.1:{}', timeout = '2s' }}", redis.port);
    let mut value = decode_hex(REDIS_BUCKET_HEX);
    value[..8].copy_from_slice(&(get_unix_seconds() as f64 * 1e6).to_be_bytes());
    for limit in &LIMITS {
        redis.run_command::<()>("FLUSHALL");
        redis::cmd("SET")
            .arg(limit.redis_key)
            .arg(&value)
            .exec(&mut redis.open_connection())
            .unwrap();
        assert_bucket_is_empty(&TestDirectory::new(), &store_config, limit);
    }
}

/// Starts a gateway with a `start`/`stop` backend at `address`. `stop` records a `stop` event.
fn start_leasing_gateway(redis: &Redis, address: SocketAddr) -> Gateway {
    let directory = TestDirectory::new();
    let stop_script = format!("echo stop app 0 >> {}", directory.get_path("events").display());
    let backend_config =
        format!("{LAUNCH_CONFIG}\nstop = ['sh', '-c', {stop_script:?}]\nidle_timeout = '300ms'");
    let config = build_upstream_config(address, &backend_config) + &redis.build_store_config("");
    Gateway::start_in(&directory, &config, |_| {})
}

#[test]
#[ignore = "needs redis-server"]
fn redis_format_v1_lease_defers_the_stop_command() {
    for leases_key in [LAUNCH_LEASES_KEY, NAME_LEASES_KEY] {
        let redis = Redis::start();
        let expiry_millis = (get_unix_seconds() + 600) * 1000;
        redis.run_command::<()>(&format!("ZADD {leases_key} {expiry_millis} {LEASE_HOLDER_ID}"));
        let address = start_echo_upstream();
        let gateway = start_leasing_gateway(&redis, address);
        let mut connection = gateway.connect();
        connection.send_head("POST /echo", &["Transfer-Encoding: chunked"]);
        connection.write("1\r\na\r\n");
        assert_eq!(connection.read_head().status, 200);
        assert!(
            redis.run_command::<bool>(&format!("EXISTS {}", build_running_key(address.port())))
        );

        drop(connection);
        gateway.wait_for_state("app", "asleep");
        assert!(gateway.get_event_pids("stop").is_empty(), "{leases_key}");
        redis.run_command::<()>(&format!("ZREM {leases_key} {LEASE_HOLDER_ID}"));
        wait_until("the stop command", || gateway.get_event_pids("stop").len() == 1);
    }
}

/// Builds the key of the running marker for `port`, which differs between test runs.
fn build_running_key(port: u16) -> String {
    let upstream_hash = hash_stable_key("upstream", format!("http://127.0.0.1:{port}").as_bytes());
    format!("wakegate:v1:running:app:{:032x}", upstream_hash.to_bits())
}

#[test]
fn running_marker_key_matches_format_v1() {
    assert_eq!(build_running_key(34335), RUNNING_KEY);
}
