//! Redis processes, and limiters on them.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use wakegate_limit::Quota;
use wakegate_limit_redis::{RedisRateLimiter, RedisStore, RedisStoreBuilder};

pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub type Limiter = RedisRateLimiter<u64>;

/// A server or a Sentinel that is killed on drop.
pub struct Redis {
    pub port: u16,
    process: Child,
    _directory: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_on(find_free_port(), "", &[])
    }

    /// Starts a server on `port`, with a config file that ends in `config`, and `arguments`.
    pub fn start_on(port: u16, config: &str, arguments: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let config = format!("bind 127.0.0.1\nport {port}\nsave ''\n{config}\n");
        std::fs::write(directory.path().join("redis.conf"), config).unwrap();
        let program = std::env::var("WAKEGATE_TEST_REDIS").unwrap_or("redis-server".into());
        let mut command = Command::new(program);
        command.arg("redis.conf").args(arguments).current_dir(&directory).stdout(Stdio::null());
        let process = command.spawn().expect("cannot run the server (scripts/test installs it)");
        let redis = Self { port, process, _directory: directory };
        let started_at = Instant::now();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(started_at.elapsed() < TEST_TIMEOUT, "the server does not listen on {port}");
            std::thread::sleep(POLL_INTERVAL);
        }
        redis
    }

    pub fn get_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Returns a builder whose timeout tolerates a loaded machine.
    pub fn configure_store(&self) -> RedisStoreBuilder {
        RedisStore::builder(&self.get_url()).timeout(TEST_TIMEOUT)
    }

    /// Creates a limiter for `quotas` with its own connection and cache, as another process would.
    pub async fn start_node(&self, quotas: &[Quota]) -> Limiter {
        Limiter::new(&self.configure_store().connect().await.unwrap(), "test", quotas).unwrap()
    }

    pub fn open_connection(&self) -> redis::Connection {
        redis::Client::open(self.get_url()).unwrap().get_connection().unwrap()
    }

    /// Runs the Redis command `command_line`, which is split at spaces.
    pub fn run_command<T: redis::FromRedisValue>(&self, command_line: &str) -> T {
        let argv: Vec<_> = command_line.split(' ').collect();
        redis::cmd(argv[0]).arg(&argv[1..]).query(&mut self.open_connection()).unwrap()
    }

    /// Makes the slow log record every command, for [`Self::count_operations`].
    pub fn log_commands(&self) {
        self.run_command::<()>("CONFIG SET slowlog-max-len 100000");
        self.run_command::<()>("CONFIG SET slowlog-log-slower-than 0");
    }

    /// Counts the script calls for `operation` since [`Self::log_commands`].
    pub fn count_operations(&self, operation: &str) -> usize {
        let log: redis::Value = self.run_command("SLOWLOG GET 100000");
        format!("{log:?}").matches(&format!("\"{operation}\"")).count()
    }

    pub fn kill_process(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill_process();
    }
}

/// Returns an unused port below the ephemeral range, so that no bind to port 0 can take it.
pub fn find_free_port() -> u16 {
    static NEXT_OFFSET: AtomicU16 = AtomicU16::new(0);
    // Concurrent test processes start at different ports.
    let base_port = 12_000 + (std::process::id() % 50) as u16 * 100;
    loop {
        let port = base_port + NEXT_OFFSET.fetch_add(1, Relaxed);
        // A trial listener could outlive this call in a child that another thread is spawning.
        if TcpStream::connect(("127.0.0.1", port)).is_err() {
            return port;
        }
    }
}

/// Polls `condition` until it holds, and panics with `description` after [`TEST_TIMEOUT`].
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    while !condition().await {
        assert!(started_at.elapsed() < TEST_TIMEOUT, "timed out waiting for {description}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Counts how many of `attempt_count` acquisitions of one token `limiter` admits for `key`.
pub async fn count_admissions(limiter: &Limiter, key: u64, attempt_count: usize) -> usize {
    let mut admission_count = 0;
    for _ in 0..attempt_count {
        admission_count += usize::from(limiter.try_acquire_tokens(&key, 1).await.is_ok());
    }
    admission_count
}
