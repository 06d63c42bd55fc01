//! Connections to the store: idle timeouts, ACLs and Sentinel.

use std::slice;

use crate::docs::find_doc_example;
use crate::fixture::*;
use crate::store::{build_burst_config, start_gateways, wait_for_store_health};

/// Builds a config with a burst of 4 that refuses requests while the store at `url` is unavailable.
fn build_refusing_config(url: &str) -> String {
    build_burst_config(4, &format!("[store]\nurl = '{url}'\ntimeout = '2s'\non_failure = 'refuse'"))
}

fn start_four_workers(redis: &Redis) -> Gateway {
    let config = build_refusing_config(&format!("redis://127.0.0.1:{}", redis.port));
    Gateway::start(&format!("workers = 4\n{config}"))
}

fn assert_every_worker_is_served(gateway: &Gateway) {
    for worker_index in (0..4).rev() {
        let response = gateway.connect_to_worker(worker_index).send_request("GET /", &[], b"");
        assert_eq!(response.status, 200, "worker {worker_index}");
    }
    assert!(!gateway.read_log().contains("the store is down"), "{}", gateway.read_log());
}

#[test]
#[ignore = "needs redis-server"]
fn idle_timeout_of_the_store_closes_no_connection() {
    let redis = Redis::start_on(find_free_port(), "--timeout 2");
    let gateway = start_four_workers(&redis);
    let mut idle_connection = std::net::TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    // This returns when the store closes the connection, which is newer than the gateway's.
    assert_eq!(std::io::Read::read(&mut idle_connection, &mut [0]).unwrap(), 0);
    assert_every_worker_is_served(&gateway);
}

#[test]
#[ignore = "needs redis-server"]
fn connections_that_the_store_closed_are_replaced_without_an_outage() {
    let redis = Redis::start();
    let gateway = start_four_workers(&redis);
    assert_eq!(redis.run_command::<u32>("CLIENT KILL TYPE normal"), 4);
    wait_until("the reconnection", || gateway.read_log().matches("sharing limits").count() == 2);
    assert_every_worker_is_served(&gateway);
}

/// Creates the user of the manual, and returns its URL and the commands that it is granted.
fn create_documented_user(redis: &Redis) -> (String, Vec<String>) {
    let command_line = find_doc_example("several-gateways.md", "ACL SETUSER");
    redis.run_command::<()>(command_line.trim());
    let commands = command_line.split_whitespace().filter_map(|rule| rule.strip_prefix('+'));
    let url = format!("redis://wakegate:PASSWORD@127.0.0.1:{}/1", redis.port);
    (url, commands.map(String::from).collect())
}

#[test]
#[ignore = "needs redis-server"]
fn documented_acl_permits_buckets_leases_and_the_pass_key() {
    let redis = Redis::start();
    let (url, _) = create_documented_user(&redis);
    let backend = StartStopBackend::new();
    let config = format!(
        "store = {{ url = '{url}', timeout = '2s', on_failure = 'refuse' }}{}{}",
        backend.build_config("idle_timeout = '300ms'"),
        build_function_config("other", "", "wake_on = 'browser'")
    );
    let gateway = Gateway::start_in(&backend.directory, &config, |_| {});
    assert_eq!(gateway.get("/").status, 200);
    wait_until("the stop command", || gateway.get_event_pids("stop").len() == 1);
    // A client library's attempt to set its name is the only denial.
    let denials = format!("{:?}", redis.run_command::<redis::Value>("ACL LOG"));
    assert_eq!(
        denials.matches("\"object\"").count(),
        denials.matches("\"client|setinfo\"").count()
    );
    assert!(!gateway.read_log().contains("the store is down"), "{}", gateway.read_log());
}

#[test]
#[ignore = "needs redis-server"]
fn denied_command_marks_the_store_down_and_is_named() {
    let redis = Redis::start();
    let (url, commands) = create_documented_user(&redis);
    let config = build_refusing_config(&url);
    for command in commands.iter().filter(|command| *command != "info") {
        redis.run_command::<()>(&format!("ACL SETUSER wakegate -{command}"));
        let gateway = Gateway::start(&config);
        let metrics = gateway.send_admin_request("/metrics");
        assert!(metrics.get_text().contains("wakegate_store_up 0"), "{command}");
        gateway.wait_for_log(&format!("'{command}'"));
        redis.run_command::<()>(&format!("ACL SETUSER wakegate +{command}"));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn command_that_is_denied_later_marks_the_store_down_until_it_is_granted() {
    let redis = Redis::start();
    let gateway = Gateway::start(&build_refusing_config(&create_documented_user(&redis).0));
    redis.run_command::<()>("ACL SETUSER wakegate -time");
    assert_eq!(gateway.get("/").get_problem_type(), "store-unavailable");
    gateway.wait_for_log("TIME failed");
    assert_eq!(gateway.get_status()["store"]["healthy"], false);
    redis.run_command::<()>("ACL SETUSER wakegate +time");
    wait_for_store_health(slice::from_ref(&gateway), true);
    assert_eq!(gateway.get("/").status, 200);
}

#[test]
#[ignore = "needs redis-server"]
fn gateways_share_one_burst_across_a_sentinel_failover() {
    let mut primary = Redis::start_on(find_free_port(), "--repl-diskless-sync-delay 0");
    let replica =
        Redis::start_on(find_free_port(), &format!("--replicaof 127.0.0.1 {}", primary.port));
    wait_until("the replication", || {
        replica.run_command::<String>("INFO replication").contains("master_link_status:up")
    });
    let sentinel_config = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\n",
        primary.port
    );
    let sentinel = Redis::start_with_config(find_free_port(), &sentinel_config, "--sentinel");
    // The first Sentinel is unreachable.
    let url =
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", find_free_port(), sentinel.port);
    let gateways: [_; 3] = start_gateways(&build_refusing_config(&url));
    assert_eq!(gateways[0].collect_status_codes(1, "GET /", &[], 3), [200; 3]);
    wait_until("the Sentinel to find the replica", || {
        sentinel.run_command::<String>("INFO sentinel").contains("slaves=1")
    });
    // `WAIT` covers the writes up to the caller's own last one.
    let mut pipeline = redis::pipe();
    pipeline.set("marker", 1).ignore().cmd("WAIT").arg(1).arg(10_000);
    assert_eq!(pipeline.query(&mut primary.open_connection()), Ok((1,)));

    primary.process.kill();
    for gateway in &gateways {
        gateway.wait_for_log(&format!("primary=127.0.0.1:{}", replica.port));
    }
    let status_codes = [1, 2, 0].map(|index| gateways[index].get("/").status);
    assert_eq!(status_codes, [200, 429, 429]);
}

#[test]
#[ignore = "needs redis-server"]
fn sentinel_and_primary_are_reached_over_tls_with_separate_passwords() {
    let directory = TestDirectory::new();
    Certificate::write(&directory, "store", "127.0.0.1");
    let [cert, key] =
        ["store.pem", "store.key"].map(|file| directory.get_path(file).display().to_string());
    let build_tls_config = |port: u16| {
        format!(
            "tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}
            tls-auth-clients no\ntls-replication yes\n"
        )
    };
    let [primary_port, sentinel_port] = [find_free_port(), find_free_port()];
    let primary_config = build_tls_config(primary_port) + "requirepass hunter2/a\n";
    let _primary = Redis::start_with_config(find_free_port(), &primary_config, "");
    let sentinel_config = format!(
        "{}requirepass hunter2&b\nsentinel monitor main 127.0.0.1 {primary_port} 1
        sentinel auth-pass main hunter2/a\n",
        build_tls_config(sentinel_port)
    );
    let _sentinel = Redis::start_with_config(find_free_port(), &sentinel_config, "--sentinel");
    let start_with_password = |sentinel_password: &str| {
        let url = format!(
            "rediss+sentinel://:hunter2%2Fa@127.0.0.1:{sentinel_port}/main?sentinel_password={sentinel_password}"
        );
        Gateway::start_in(&directory, &build_refusing_config(&url), |command| {
            command.env("SSL_CERT_FILE", &cert);
        })
    };
    let gateways = ["hunter2%26b", "hunter2"].map(start_with_password);
    wait_for_store_health(&gateways[..1], true);
    assert_eq!(gateways[0].get("/").status, 200);
    gateways[1].wait_for_log("failed on every Sentinel");
    for gateway in &gateways {
        let output = gateway.read_log() + &gateway.get_status().to_string();
        assert!(!output.contains("hunter2"), "{output}");
    }
}
