//! The `replicas` example, over real sockets.

use std::net::SocketAddr;

use futures_util::future::join_all;
use redis::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

use crate::fixture::*;

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../examples/replicas.rs"]
mod example;

async fn start_replicas(store_url: &str) -> Vec<SocketAddr> {
    let starts = (0..3).map(|_| async { example::start_replica(store_url).await.unwrap() });
    join_all(starts).await
}

/// Sends a request from 127.0.0.`client` to `address`, and returns whether it was admitted.
async fn send_request(address: SocketAddr, client: u8) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, client], 0).into()).unwrap();
    let mut stream = socket.connect(address).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    let is_admitted = response.starts_with("HTTP/1.1 200");
    assert!(is_admitted || response.starts_with("HTTP/1.1 429"), "{response}");
    is_admitted
}

/// Spreads `request_count` concurrent requests of `client` over `replicas`, and counts the 200s.
async fn count_admitted_requests(
    replicas: &[SocketAddr],
    client: u8,
    request_count: usize,
) -> usize {
    let addresses = replicas.iter().cycle().take(request_count);
    let results = join_all(addresses.map(|&address| send_request(address, client))).await;
    results.into_iter().filter(|&is_admitted| is_admitted).count()
}

/// A primary, its replica and their Sentinels.
struct SentinelDeployment {
    primary: Redis,
    standby: Redis,
    sentinels: Vec<Redis>,
}

impl SentinelDeployment {
    /// Starts `sentinel_count` Sentinels, each of which can start a failover alone.
    async fn start(sentinel_count: usize) -> Self {
        let primary = Redis::start_on(find_free_port(), "repl-diskless-sync-delay 0", &[]);
        let standby_config = format!("replicaof 127.0.0.1 {}", primary.port);
        let standby = Redis::start_on(find_free_port(), &standby_config, &[]);
        let is_replicating =
            async || standby.run_command::<String>("INFO replication").contains("link_status:up");
        wait_until("the replication", is_replicating).await;
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000",
            primary.port
        );
        let start_sentinel = |_| Redis::start_on(find_free_port(), &config, &["--sentinel"]);
        let sentinels: Vec<_> = (0..sentinel_count).map(start_sentinel).collect();
        let has_standby =
            async || sentinels[0].run_command::<String>("INFO sentinel").contains("slaves=1");
        wait_until("the Sentinel to find the standby", has_standby).await;
        Self { primary, standby, sentinels }
    }

    fn get_url(&self) -> String {
        let get_address = |sentinel: &Redis| format!("127.0.0.1:{}", sentinel.port);
        let addresses: Vec<_> = self.sentinels.iter().map(get_address).collect();
        format!("redis+sentinel://{}/main", addresses.join(","))
    }

    /// `WAIT` covers the writes up to the caller's own last one.
    fn wait_for_replication(&self) {
        let mut pipeline = redis::pipe();
        pipeline.set("marker", 1).ignore().cmd("WAIT").arg(1).arg(TEST_TIMEOUT.as_millis());
        assert_eq!(pipeline.query(&mut self.primary.open_connection()), Ok((1,)));
    }
}

/// Waits until three nodes use `redis`. A node reads the invalidation log only through
/// connections that have passed the health check, and ends each read with `ZCARD`.
async fn wait_for_three_nodes(redis: &Redis) {
    let mut client_ids = std::collections::HashSet::new();
    wait_until("three connected nodes", async || {
        // A promotion closes every connection, including this one.
        let result = Client::open(redis.get_url())
            .and_then(|client| client.get_connection())
            .and_then(|mut connection| redis::cmd("CLIENT").arg("LIST").query(&mut connection));
        let clients: String = result.unwrap_or_default();
        let readers = clients.lines().filter(|line| line.contains("cmd=zcard"));
        client_ids.extend(readers.map(|line| line.split(' ').next().unwrap().to_owned()));
        client_ids.iter().filter(|id| clients.contains(&format!("{id} "))).count() == 3
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn three_replicas_admit_exactly_the_burst() {
    let redis = Redis::start();
    let replicas = start_replicas(&redis.get_url()).await;
    wait_for_three_nodes(&redis).await;
    assert_eq!(count_admitted_requests(&replicas, 1, 90).await, 10);
    assert_eq!(count_admitted_requests(&replicas, 2, 90).await, 10);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn replicas_keep_limiting_while_sentinel_replaces_a_killed_primary() {
    let mut deployment = SentinelDeployment::start(1).await;
    let replicas = start_replicas(&deployment.get_url()).await;
    wait_for_three_nodes(&deployment.primary).await;
    assert_eq!(count_admitted_requests(&replicas[..1], 1, 6).await, 6);
    assert_eq!(count_admitted_requests(&replicas, 2, 60).await, 10);
    deployment.wait_for_replication();

    deployment.primary.kill_process();
    assert_eq!(count_admitted_requests(&replicas, 2, 30).await, 0, "a drained client");
    assert_eq!(count_admitted_requests(&replicas[..1], 3, 30).await, 10, "the local fallback");

    wait_for_three_nodes(&deployment.standby).await;
    assert_eq!(count_admitted_requests(&replicas[1..], 1, 30).await, 4, "the rest of the burst");
    assert_eq!(count_admitted_requests(&replicas, 4, 60).await, 10, "a new client");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn replicas_leave_a_replaced_primary_that_still_responds() {
    let deployment = SentinelDeployment::start(3).await;
    let replicas = start_replicas(&deployment.get_url()).await;
    wait_for_three_nodes(&deployment.primary).await;
    assert_eq!(count_admitted_requests(&replicas[..1], 1, 6).await, 6);
    deployment.wait_for_replication();

    // Without `REPLICAOF`, the Sentinels cannot demote the old primary, so it accepts writes.
    deployment.primary.run_command::<()>("ACL SETUSER default -replicaof -slaveof");
    let mut command = redis::cmd("SENTINEL");
    command.arg("FAILOVER").arg("main");
    let start_failover =
        async || command.exec(&mut deployment.sentinels[0].open_connection()).is_ok();
    wait_until("the failover to start", start_failover).await;

    wait_for_three_nodes(&deployment.standby).await;
    assert_eq!(count_admitted_requests(&replicas[1..], 1, 30).await, 4);
    assert_eq!(count_admitted_requests(&replicas, 2, 60).await, 10);
    let count_buckets =
        |redis: &Redis| redis.run_command::<Vec<String>>("KEYS *:v1:limiter:*").len();
    assert_eq!([&deployment.primary, &deployment.standby].map(count_buckets), [1, 2]);
}
