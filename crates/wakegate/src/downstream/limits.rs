//! Fixed limits that several modules share. docs/deployment.md lists them.

use std::time::Duration;

/// The maximum size of a request head.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
/// The maximum number of concurrent streams on an HTTP/2 connection.
pub const MAX_STREAM_COUNT: usize = 128;
/// The maximum size of an HTTP/1 connection's read or write buffer, and the enlarged receive
/// window of an HTTP/2 stream.
pub const MAX_BUFFER_BYTES: usize = 256 << 10;
/// The receive window of an HTTP/2 stream until it is enlarged. It is the protocol's default, and
/// lets one client fill the windows of 256 requests within its memory budget.
pub const INITIAL_STREAM_WINDOW_BYTES: usize = 65_535;
/// The receive window of an HTTP/2 connection. At least 16 uploads can wait for a wake before they
/// block the other streams.
pub const CONNECTION_WINDOW_BYTES: usize = 16 * MAX_BUFFER_BYTES;
/// The number of bytes that an HTTP/2 connection reads before it yields to its streams.
pub const HTTP2_READ_QUOTA_BYTES: usize = 32 << 10;
/// The memory budget of one client's connections. The margin to the documented 128 MiB of resident
/// memory is for the upstream client's receive buffers, unreported usage and allocator overhead.
pub const MAX_CLIENT_MEMORY_BYTES: usize = 48 << 20;
/// The lowest transfer rate, in either direction, at which a client is not considered stalled.
const MIN_BYTES_PER_SECOND: u64 = 1024;

/// The time that `byte_count` bytes take at the minimum transfer rate.
pub fn get_allowed_wait(byte_count: u64) -> Duration {
    Duration::from_nanos(byte_count.saturating_mul(1_000_000_000 / MIN_BYTES_PER_SECOND))
}
