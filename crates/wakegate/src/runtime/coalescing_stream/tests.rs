use std::io::Read;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Returns a writable stream and its blocking peer. A read on the peer blocks the runtime, so it
/// returns only bytes that the kernel already has.
async fn connect_pair() -> (CoalescingStream, std::net::TcpStream) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (peer, _) = listener.accept().unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    (CoalescingStream::new(socket), peer)
}

fn read_bytes(peer: &mut std::net::TcpStream, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    peer.read_exact(&mut bytes).unwrap();
    bytes
}

fn read_to_eof(mut peer: std::net::TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    peer.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Writes zeros until the kernel's send buffer is full. Returns the byte count.
fn fill_send_buffer(stream: &CoalescingStream) -> usize {
    let mut byte_count = 0;
    while let Ok(length) = stream.with_tcp_stream(|socket| socket.try_write(&[0; 1 << 16])) {
        byte_count += length;
    }
    byte_count
}

/// Closes `peer` with a reset, and waits until `stream` has received it.
async fn reset_connection(stream: &CoalescingStream, peer: std::net::TcpStream) {
    socket2::SockRef::from(&peer).set_linger(Some(Duration::ZERO)).unwrap();
    drop(peer);
    poll_fn(|cx| stream.with_tcp_stream(|socket| socket.poll_read_ready(cx))).await.unwrap();
}

#[tokio::test]
async fn flush_is_pending_until_the_batch_task_has_sent() {
    let (mut stream, mut peer) = connect_pair().await;
    stream.write_all(b"abc").await.unwrap();
    assert!(stream.flush().now_or_never().is_none());
    stream.flush().await.unwrap();
    assert_eq!(read_bytes(&mut peer, 3), b"abc");
}

#[tokio::test]
async fn flush_of_an_empty_buffer_is_ready() {
    let (mut stream, _peer) = connect_pair().await;
    assert!(matches!(stream.flush().now_or_never(), Some(Ok(()))));
}

#[tokio::test]
async fn flush_waits_for_space_in_the_send_buffer() {
    let (mut stream, mut peer) = connect_pair().await;
    let zero_count = fill_send_buffer(&stream);
    stream.write_all(b"abc").await.unwrap();
    send_batch().await;
    assert!(stream.flush().now_or_never().is_none());

    let reader = std::thread::spawn(move || read_bytes(&mut peer, zero_count + 3));
    stream.flush().await.unwrap();
    assert!(reader.join().unwrap().ends_with(b"abc"));
}

#[tokio::test]
async fn flush_returns_the_send_error() {
    let (mut stream, peer) = connect_pair().await;
    reset_connection(&stream, peer).await;
    stream.write_all(b"abc").await.unwrap();
    assert_eq!(stream.flush().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn read_reports_a_reset_that_a_send_consumed() {
    let (mut stream, peer) = connect_pair().await;
    reset_connection(&stream, peer).await;
    stream.write_all(b"abc").await.unwrap();
    stream.flush().await.unwrap_err();
    assert_eq!(stream.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn large_write_is_sent_after_the_buffered_bytes() {
    let (mut stream, peer) = connect_pair().await;
    let writes = [&b"first"[..], &[b'x'; MAX_COALESCED_BYTES + 1], b"last"];
    for bytes in writes {
        stream.write_all(bytes).await.unwrap();
    }
    stream.shutdown().await.unwrap();
    assert_eq!(read_to_eof(peer), writes.concat());
}

#[tokio::test]
async fn batch_task_sends_the_buffer_of_a_dropped_stream() {
    let (mut stream, peer) = connect_pair().await;
    stream.write_all(b"abc").await.unwrap();
    drop(stream);
    assert_eq!(tokio::task::spawn_blocking(|| read_to_eof(peer)).await.unwrap(), b"abc");
}

#[tokio::test]
async fn closing_stream_flushes_without_the_batch_task() {
    let (mut stream, peer) = connect_pair().await;
    stream.set_closing();
    stream.write_all(b"abc").await.unwrap();
    assert!(matches!(stream.flush().now_or_never(), Some(Ok(()))));
    stream.shutdown().await.unwrap();
    assert_eq!(read_to_eof(peer), b"abc");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn batch_task_uncorks_a_closing_stream_that_is_not_shut_down() {
    let (mut stream, peer) = connect_pair().await;
    stream.set_closing();
    stream.write_all(b"abc").await.unwrap();
    stream.flush().await.unwrap();
    // Loopback delivers a transmitted segment before the system call returns.
    assert_eq!(rustix::io::ioctl_fionread(&peer).unwrap(), 0);
    send_batch().await;
    assert_eq!(rustix::io::ioctl_fionread(&peer).unwrap(), 3);
}
