//! Reads the kernel's state of a TCP socket.

use std::time::Duration;

use tokio::net::TcpStream;

/// Returns the time since the kernel last sent data on `stream`, or `None` if it is unknown.
/// Acknowledgements and zero-window probes are not data.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "neither rustix nor socket2 exposes TCP_INFO")]
pub fn get_time_since_last_send(stream: &TcpStream) -> Option<Duration> {
    use std::os::fd::AsRawFd;

    // SAFETY: `tcp_info` consists of integers, for which zero is a valid value.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    let buffer = (&raw mut info).cast();
    // SAFETY: `stream` keeps the descriptor open, and `buffer` is valid for `length` bytes.
    let result = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, buffer, &mut length)
    };
    (result == 0).then(|| Duration::from_millis(info.tcpi_last_data_sent.into()))
}

/// Returns `None`, because `TCP_INFO` is not portable.
#[cfg(not(target_os = "linux"))]
pub fn get_time_since_last_send(_stream: &TcpStream) -> Option<Duration> {
    None
}
