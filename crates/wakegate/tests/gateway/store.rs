//! Buckets that several gateways share through Redis, and store outages.

use rustix::process::Signal;

use crate::fixture::*;

pub fn start_gateways<const COUNT: usize>(config: &str) -> [Gateway; COUNT] {
    std::array::from_fn(|_| Gateway::start(config))
}

/// Builds a config that admits `burst` requests per client, followed by `store_config`.
pub fn build_burst_config(burst: u32, store_config: &str) -> String {
    let limits =
        format!("[limits]\nrate_per_min = 1\nburst = {burst}\n[clients]\npace_floods = false");
    format!("{limits}{}{store_config}", build_upstream_config(start_echo_upstream(), ""))
}

/// Counts the acquisitions in the slow log of `redis`, which must log every command.
fn get_acquisition_count(redis: &Redis) -> usize {
    let log: redis::Value = redis.run_command("SLOWLOG GET 10000");
    format!("{log:?}").matches("\"acquire\"").count()
}

#[track_caller]
pub fn wait_for_store_health(gateways: &[Gateway], is_healthy: bool) {
    wait_until(&format!("store.healthy = {is_healthy}"), || {
        gateways.iter().all(|gateway| gateway.get_status()["store"]["healthy"] == is_healthy)
    });
}

#[test]
#[ignore = "needs redis-server"]
fn three_gateways_admit_exactly_the_burst() {
    let redis = Redis::start();
    let gateways: [_; 3] = start_gateways(&build_burst_config(50, &redis.build_store_config("")));
    let status_codes = run_in_parallel(200, |index| gateways[index % 3].get("/").status);
    let count_status = |expected| status_codes.iter().filter(|&&code| code == expected).count();
    assert_eq!(count_status(200), 50);
    assert_eq!(count_status(429), 150);
}

#[test]
#[ignore = "needs redis-server"]
fn empty_bucket_costs_each_gateway_at_most_one_round_trip() {
    let redis =
        Redis::start_on(find_free_port(), "--slowlog-log-slower-than 0 --slowlog-max-len 10000");
    let gateways: [_; 2] = start_gateways(&build_burst_config(1, &redis.build_store_config("")));
    assert_eq!(gateways[0].get("/").status, 200);
    let initial_count = get_acquisition_count(&redis);
    for gateway in &gateways {
        assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 100), [429; 100]);
    }
    // Only the second gateway has not cached the empty bucket yet.
    assert_eq!(get_acquisition_count(&redis), initial_count + 1);
}

#[test]
#[ignore = "needs redis-server"]
fn two_gateways_with_a_store_respond_like_one_without() {
    let config = format!(
        "[limits]\nrate_per_min = 1\nburst = 6\n[clients]\nrate_headers = 'all'\npace_floods = false\nexempt = '127.0.0.9'\n{}
        [[rule]]\nname = 'each'\nmatch.path = '/a'\nrate = '2/hour'
        [[rule]]\nname = 'all'\nmatch.path = ['/a', '/b']\nrate = '7/day'\nkey = 'function'
        [[rule]]\nname = 'key'\nmatch.path = '/c'\nrate = '3/hour'\nkey = 'header:Key'
        [[rule]]\nname = 'dry'\nrate = '1/day'\ndry_run = true\n",
        build_upstream_config(start_echo_upstream(), "")
    );
    let redis = Redis::start();
    let standalone = Gateway::start(&config);
    let gateways: [_; 2] = start_gateways(&(config + &redis.build_store_config("")));
    let get_remaining_quota = |response: &TestResponse| {
        Some(response.get_header("ratelimit")?.split(";t=").next()?.to_owned())
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..80 {
        // Until the coarse clock has passed a new bucket's creation, its count can be 1 too low.
        sleep_for_millis(25);
        let client = rng.u8(1..10);
        let request_line = format!("GET /{}", rng.char('a'..='d'));
        let key_header = format!("Key: secret-{}", rng.u8(..3));
        let [expected, actual] = [&standalone, &gateways[step % 2]].map(|gateway| {
            gateway.connect_as(client).send_request(&request_line, &[&key_header], b"")
        });
        assert_eq!(actual.status, expected.status, "step {step}");
        if actual.status == 200 {
            assert_eq!(get_remaining_quota(&actual), get_remaining_quota(&expected), "step {step}");
        } else if actual.parse_json()["rule"] == expected.parse_json()["rule"] {
            assert!(
                actual.get_retry_after().abs_diff(expected.get_retry_after()) <= 1,
                "step {step}"
            );
        }
    }
    for key in redis.run_command::<Vec<String>>("KEYS *") {
        assert!(key.starts_with("wakegate:v1:"), "{key}");
        assert!(!key.contains("secret"), "{key}");
        assert_ne!(redis.run_command::<i64>(&format!("PTTL {key}")), -1, "{key} has no TTL");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn wake_budgets_are_shared() {
    let redis = Redis::start();
    let [first, second] = start_gateways(&format!(
        "wakes.per_client = '1/day'{}{}",
        build_command_config("", ""),
        redis.build_store_config("")
    ));
    assert_eq!(first.get("/").status, 200);
    assert_eq!(second.get("/").get_problem_type(), "wake-budget");
    assert_eq!(second.get_start_count(), 0);
    assert_eq!(second.collect_status_codes(2, "GET /", &[], 1), [200]);
}

#[test]
#[ignore = "needs redis-server and libfaketime"]
fn gateways_with_clock_skew_share_one_burst() {
    let redis = Redis::start();
    let config = build_burst_config(4, &redis.build_store_config(""))
        .replace("rate_per_min = 1", "rate_per_min = 12");
    let skewed_gateway = Gateway::start_in(&TestDirectory::new(), &config, |command| {
        command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1").env("FAKETIME", "+10s");
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    });
    let gateways = [Gateway::start(&config), skewed_gateway];
    let [real_time, skewed_time] = gateways.each_ref().map(|gateway| {
        gateway.get_status()["now"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
    });
    assert!(skewed_time.duration_since(real_time).as_secs() >= 9, "libfaketime was not loaded");
    assert_eq!((0..12).filter(|index| gateways[index % 2].get("/").status == 200).count(), 4);
}

#[test]
#[ignore = "needs redis-server"]
fn store_outage_applies_failure_policy_and_recovers() {
    let mut redis = Redis::start();
    let gateways = ["local", "refuse"].map(|policy| {
        Gateway::start(&build_burst_config(
            2,
            &redis.build_store_config(&format!("on_failure = '{policy}'")).replace("2s", "300ms"),
        ))
    });
    let [local_gateway, refusing_gateway] = &gateways;
    type RedisAction = fn(&mut Redis);
    // Each pair causes an outage and ends it.
    let outages: [(RedisAction, RedisAction); 3] = [
        (|redis| redis.process.kill(), |redis| *redis = Redis::start_on(redis.port, "")),
        (
            |redis| redis.process.send_signal(Signal::STOP),
            |redis| redis.process.send_signal(Signal::CONT),
        ),
        (
            |redis| redis.run_command(&format!("REPLICAOF 127.0.0.1 {}", find_free_port())),
            |redis| redis.run_command("REPLICAOF NO ONE"),
        ),
    ];
    let is_shared = |client| {
        local_gateway.collect_status_codes(client, "GET /", &[], 2) == [200; 2]
            && refusing_gateway.collect_status_codes(client, "GET /", &[], 1) == [429]
    };
    for (round, (begin_outage, end_outage)) in (1..).zip(outages) {
        assert_eq!(local_gateway.collect_status_codes(10 * round, "GET /", &[], 1), [200]);
        begin_outage(&mut redis);
        assert_eq!(
            local_gateway.collect_status_codes(10 * round, "GET /", &[], 2),
            [200, 429],
            "the local table has the token consumed before the outage"
        );
        assert_eq!(
            refusing_gateway
                .connect_as(10 * round + 1)
                .send_request("GET /", &[], b"")
                .get_problem_type(),
            "store-unavailable"
        );
        wait_for_store_health(&gateways, false);
        end_outage(&mut redis);
        wait_for_store_health(&gateways, true);
        assert!(is_shared(10 * round + 2), "round {round}");
    }
    redis.run_command::<()>("SCRIPT FLUSH");
    assert!(is_shared(2));
}

#[test]
#[ignore = "needs redis-server"]
fn gateway_starts_while_the_store_is_down_and_never_shows_its_password() {
    let port = find_free_port();
    let store_config = format!("[store]\nurl = 'redis://:hunter2@127.0.0.1:{port}'");
    let gateway = Gateway::start(&build_burst_config(2, &store_config));
    assert_eq!(gateway.collect_status_codes(1, "GET /", &[], 3), [200, 200, 429]);
    let _redis = Redis::start_on(port, "--requirepass hunter2");
    wait_for_store_health(std::slice::from_ref(&gateway), true);
    let output = gateway.read_log() + &gateway.get_status().to_string();
    assert!(!output.contains("hunter2"), "{output}");
}

#[test]
#[ignore = "needs redis-server"]
fn store_that_evicts_keys_causes_a_warning() {
    let redis = Redis::start_on(find_free_port(), "--maxmemory-policy volatile-lru");
    Gateway::start(&redis.build_store_config("")).wait_for_log("noeviction");
}

#[test]
#[ignore = "needs redis-server"]
fn tls_connection_to_the_store_verifies_its_certificate() {
    let directory = TestDirectory::new();
    let port = find_free_port();
    Certificate::write(&directory, "store", "localhost");
    Certificate::write(&directory, "other", "localhost");
    let [cert, key] =
        ["store.pem", "store.key"].map(|file| directory.get_path(file).display().to_string());
    let options = format!(
        "--tls-port {port} --tls-cert-file {cert} --tls-key-file {key} --tls-auth-clients no"
    );
    let _redis = Redis::start_on(find_free_port(), &options);
    let config = build_burst_config(2, &format!("[store]\nurl = 'rediss://localhost:{port}'"));
    let start_with_ca_file = |ca_file| {
        [Gateway::start_in(&directory, &config, |command| {
            command.env("SSL_CERT_FILE", ca_file);
        })]
    };
    wait_for_store_health(&start_with_ca_file("store.pem"), true);
    start_with_ca_file("other.pem")[0].wait_for_log("certificate");
}
