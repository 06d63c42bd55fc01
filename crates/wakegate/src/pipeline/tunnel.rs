//! Transfers the data of an upgraded connection, such as a WebSocket.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncRead, ReadBuf};

use crate::downstream::ConnectionState;

/// Copies data between `downstream` and `upstream` after a 101, until both close or `connection`
/// times out. Returns the number of bytes read from `upstream`.
pub async fn run_tunnel(
    connection: &ConnectionState,
    downstream: OnUpgrade,
    upstream: Option<OnUpgrade>,
) -> u64 {
    let Some(upstream) = upstream else { return 0 };
    let (Ok(downstream), Ok(upstream)) = (downstream.await, upstream.await) else { return 0 };
    let (reader, writer) = io::split(TokioIo::new(upstream));
    let mut upstream = io::join(CountingReader { reader, byte_count: 0 }, writer);
    let mut downstream = TokioIo::new(downstream);
    connection.run_tunnel(io::copy_bidirectional(&mut downstream, &mut upstream)).await;
    upstream.reader().byte_count
}

/// Counts the bytes read. `copy_bidirectional` returns no count if it fails or is cancelled.
struct CountingReader<R> {
    reader: R,
    byte_count: u64,
}

impl<R: AsyncRead + Unpin> AsyncRead for CountingReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let initial_length = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(cx, buffer))?;
        self.byte_count += (buffer.filled().len() - initial_length) as u64;
        Poll::Ready(Ok(()))
    }
}
