//! A TCP stream whose small writes are sent in one batch with those of the thread's other streams.
//!
//! A `send` system call executes more code than the gateway does for a request, and may have to
//! wake the receiver. Consecutive calls find warm CPU caches and a receiver that is already running.
//! So a small write is copied to a buffer, and a batch task sends the buffers of all streams after
//! the tasks that are already runnable. No timer is involved: the delay is one scheduler pass.
//!
//! `poll_flush` and `poll_shutdown` are pending until the kernel has accepted the buffered bytes.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use rustix::net::SendFlags;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::AbortHandle;

/// The capacity limit of the write buffer. Copying a larger write costs more than batching saves.
const MAX_COALESCED_BYTES: usize = 4096;

const NO_FLAGS: SendFlags = SendFlags::empty();
/// `MSG_MORE` corks the socket, so that the last bytes and the FIN share a packet.
#[cfg(target_os = "linux")]
const FLAGS_BEFORE_FIN: SendFlags = SendFlags::MORE;
#[cfg(not(target_os = "linux"))]
const FLAGS_BEFORE_FIN: SendFlags = NO_FLAGS;

type SharedStream = Arc<Mutex<StreamState>>;

thread_local! {
    /// The streams that the next [`send_batch`] processes. That task exists while this is not empty.
    static BATCH: RefCell<Vec<SharedStream>> = const { RefCell::new(Vec::new()) };
}

/// A write-coalescing TCP stream for a single-threaded runtime.
///
/// Clones refer to the same socket. Only one task at a time may write.
#[derive(Clone)]
pub struct CoalescingStream {
    state: SharedStream,
}

struct StreamState {
    socket: TcpStream,
    /// While this is not empty, the stream is in [`BATCH`] or has a `retry_task`.
    write_buffer: Vec<u8>,
    /// The first send error. Every later write, flush and shutdown returns it.
    write_error: Option<io::ErrorKind>,
    /// Runs [`send_when_writable`] while the kernel's send buffer is full.
    retry_task: Option<AbortHandle>,
    /// The task to wake when `write_buffer` becomes empty.
    write_waker: Option<Waker>,
    close_phase: ClosePhase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClosePhase {
    /// A flush waits for the batch task.
    Open,
    /// A flush sends immediately with [`FLAGS_BEFORE_FIN`].
    Closing,
    /// Like `Closing`, and the kernel is holding flushed bytes. The stream is in [`BATCH`].
    Corked,
}

impl CoalescingStream {
    /// Wraps `socket`, which must be registered with the current runtime.
    pub fn new(socket: TcpStream) -> Self {
        let state = StreamState {
            socket,
            write_buffer: Vec::new(),
            write_error: None,
            retry_task: None,
            write_waker: None,
            close_phase: ClosePhase::Open,
        };
        Self { state: Arc::new(Mutex::new(state)) }
    }

    /// Calls `operation` with the underlying socket, for example to set a socket option.
    pub fn with_tcp_stream<T>(&self, operation: impl FnOnce(&TcpStream) -> T) -> T {
        operation(&self.state.lock().socket)
    }

    /// Hints that a shutdown follows the next flush, so that the last bytes and the FIN can share
    /// a packet.
    ///
    /// A wrong hint delays no data: if the shutdown has not happened one scheduler pass after the
    /// flush, the batch task uncorks the socket and clears the hint.
    pub fn set_closing(&self) {
        let mut state = self.state.lock();
        if state.close_phase == ClosePhase::Open {
            state.close_phase = ClosePhase::Closing;
        }
    }

    fn add_to_batch(&self) {
        BATCH.with_borrow_mut(|batch| {
            if batch.is_empty() {
                tokio::spawn(send_batch());
            }
            batch.push(self.state.clone());
        });
    }
}

impl StreamState {
    /// Sends `write_buffer` with `flags`. Returns `false` if the kernel's send buffer filled first.
    /// A send error discards the buffer and sets `write_error`.
    fn try_send_buffer(&mut self, flags: SendFlags) -> bool {
        while !self.write_buffer.is_empty() {
            let send = || Ok(rustix::net::send(&self.socket, &self.write_buffer, flags)?);
            match self.socket.try_io(Interest::WRITABLE, send) {
                Ok(sent_bytes) if sent_bytes < self.write_buffer.len() => {
                    self.write_buffer.drain(..sent_bytes);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                result => self.finish_send(result.err()),
            }
        }
        true
    }

    /// Records the result of sending `write_buffer`, and wakes the writer.
    fn finish_send(&mut self, error: Option<io::Error>) {
        // Frees the allocation, so that an idle connection holds no buffer.
        self.write_buffer = Vec::new();
        self.write_error = error.as_ref().map(io::Error::kind);
        if let Some(waker) = self.write_waker.take() {
            waker.wake();
        }
    }

    /// Waits until `write_buffer` is empty, and returns `write_error`. It does not send.
    fn poll_buffer_empty(&mut self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        if !self.write_buffer.is_empty() {
            self.write_waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        match self.write_error {
            Some(kind) => Poll::Ready(Err(kind.into())),
            None => Poll::Ready(Ok(())),
        }
    }

    /// Sends `write_buffer` with `flags` without waiting for the batch task.
    fn poll_send_buffer(&mut self, cx: &Context<'_>, flags: SendFlags) -> Poll<io::Result<()>> {
        self.try_send_buffer(flags);
        self.poll_buffer_empty(cx)
    }

    /// Transmits the bytes that `MSG_MORE` holds. The kernel would otherwise wait 200 ms or more.
    fn uncork_socket(&mut self) {
        self.close_phase = ClosePhase::Open;
        // Clearing `TCP_CORK` pushes pending segments even if the option was not set.
        #[cfg(target_os = "linux")]
        let _ = rustix::net::sockopt::set_tcp_cork(&self.socket, false);
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if let Some(retry_task) = &self.retry_task {
            retry_task.abort();
        }
    }
}

/// Sends the write buffer of every stream in [`BATCH`].
async fn send_batch() {
    BATCH.with_borrow_mut(|batch| {
        for stream in batch.drain(..) {
            let mut state = stream.lock();
            if !state.try_send_buffer(NO_FLAGS) && state.retry_task.is_none() {
                let retry_task = tokio::spawn(send_when_writable(Arc::downgrade(&stream)));
                state.retry_task = Some(retry_task.abort_handle());
            }
            if state.close_phase == ClosePhase::Corked {
                state.uncork_socket();
            }
        }
    });
}

/// Sends the rest of the write buffer of `stream`. The reference is weak, so that a peer that does
/// not read cannot keep a dropped stream's socket open.
async fn send_when_writable(stream: Weak<Mutex<StreamState>>) {
    poll_fn(|cx| {
        let Some(stream) = stream.upgrade() else { return Poll::Ready(()) };
        let mut state = stream.lock();
        while !state.try_send_buffer(NO_FLAGS) {
            if let Err(error) = ready!(state.socket.poll_write_ready(cx)) {
                state.finish_send(Some(error));
            }
        }
        state.retry_task = None;
        Poll::Ready(())
    })
    .await;
}

impl AsyncRead for CoalescingStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        let initial_remaining = buf.remaining();
        ready!(Pin::new(&mut state.socket).poll_read(cx, buf))?;
        // The kernel reports `ECONNRESET` once. If a send consumed it, the read returns EOF.
        let is_eof = buf.remaining() == initial_remaining;
        if is_eof && state.write_error == Some(io::ErrorKind::ConnectionReset) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CoalescingStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.state.lock();
        let buffered_bytes = state.write_buffer.len();
        let new_bytes = bufs.iter().map(|buf| buf.len()).sum();
        if buffered_bytes + new_bytes > MAX_COALESCED_BYTES || state.write_error.is_some() {
            ready!(state.poll_send_buffer(cx, NO_FLAGS))?;
            let result = ready!(Pin::new(&mut state.socket).poll_write_vectored(cx, bufs));
            state.write_error = result.as_ref().err().map(io::Error::kind);
            return Poll::Ready(result);
        }
        state.write_buffer.reserve(new_bytes);
        for buf in bufs {
            state.write_buffer.extend_from_slice(buf);
        }
        if buffered_bytes == 0 {
            self.add_to_batch();
        }
        Poll::Ready(Ok(new_bytes))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        // Without a `retry_task`, a stream with buffered bytes is in `BATCH`, as `Corked` requires.
        let is_batched = !state.write_buffer.is_empty() && state.retry_task.is_none();
        if is_batched && state.close_phase != ClosePhase::Open {
            state.close_phase = ClosePhase::Corked;
            return state.poll_send_buffer(cx, FLAGS_BEFORE_FIN);
        }
        state.poll_buffer_empty(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        ready!(state.poll_send_buffer(cx, FLAGS_BEFORE_FIN))?;
        // The FIN uncorks the socket, which saves the batch task a system call.
        state.close_phase = ClosePhase::Open;
        Pin::new(&mut state.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests;
