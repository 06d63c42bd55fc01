//! Serves HTTP/2 with the h2 crate.
//!
//! hyper's server gives no access to h2's receive streams and send queue. The gateway needs both
//! to bound a connection's memory and to time out a stream whose client has stopped reading.

mod head;
mod io;
mod stream;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream};
use http::{Request, StatusCode, Version};
use tokio::io::{AsyncRead, AsyncWrite};

use super::body::{BodySource, DownstreamRequestBody};
use super::connection_state::ConnectionState;
use super::frame_inspector::{InspectedBody, SharedInspector};
use super::handler::{Handler, MalformedRequest, Peer};
use super::limits::{
    CONNECTION_WINDOW_BYTES, HTTP2_READ_QUOTA_BYTES, INITIAL_STREAM_WINDOW_BYTES, MAX_BUFFER_BYTES,
    MAX_HEAD_BYTES, MAX_STREAM_COUNT,
};
use super::malformed::MalformedRequestReporter;
use super::stream_state::{QueuedChunk, StreamState};
use crate::http_util::h2_body::{DATA_FRAME_BUDGET, ReadQuotaIo, ReceiveBuffers};
use crate::runtime::clock::MonotonicTime;
use io::Http2Io;
use stream::{StreamResponder, StreamService};

/// Serves HTTP/2 on `io` until `connection` closes.
pub async fn serve_http2<T, H>(
    io: T,
    connection: &Arc<ConnectionState>,
    peer: Arc<Peer>,
    handler: H,
) where
    T: AsyncRead + AsyncWrite + Unpin,
    H: Handler,
{
    let inspector = SharedInspector::new(connection.clone());
    let receive_buffers = ReceiveBuffers::new(HTTP2_READ_QUOTA_BYTES);
    let io = receive_buffers.wrap_io(Http2Io {
        io,
        inspector: inspector.clone(),
        reporter: MalformedRequestReporter::new(handler.clone(), peer.clone()),
    });
    // h2's defaults limit the streams that either side resets.
    let mut handshake = Box::pin(
        Builder::new()
            .max_concurrent_streams(MAX_STREAM_COUNT as u32)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_send_buffer_size(MAX_BUFFER_BYTES)
            .initial_window_size(INITIAL_STREAM_WINDOW_BYTES as u32)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES as u32)
            .data_frame_budget(DATA_FRAME_BUDGET)
            .handshake(io),
    );
    let h2_connection = match connection.run_with_timeouts(handshake.as_mut(), None).await {
        Some(Ok(h2_connection)) => h2_connection,
        Some(Err(error)) if error.reason() == Some(Reason::PROTOCOL_ERROR) => {
            let request =
                MalformedRequest { version: Version::HTTP_2, status: StatusCode::BAD_REQUEST };
            if let Some(mut delay) = handler.handle_malformed_request(request, &peer) {
                connection.run_with_timeouts(Pin::new(&mut delay), None).await;
            }
            return;
        }
        Some(Err(_)) | None => return,
    };
    drop(handshake);
    let http2 = pin!(Http2Connection {
        h2_connection,
        connection: connection.clone(),
        service: Box::new(StreamService { handler, peer }),
        inspector,
        receive_buffers,
        has_received_body: false,
        selected_window_bytes: INITIAL_STREAM_WINDOW_BYTES,
        announced_window_bytes: INITIAL_STREAM_WINDOW_BYTES,
    });
    connection.run_with_timeouts(http2, Some(Http2Connection::graceful_shutdown)).await;
}

/// A future that drives an h2 connection, and spawns a task for each stream.
struct Http2Connection<T, H> {
    h2_connection: Connection<ReadQuotaIo<Http2Io<T, H>>, QueuedChunk>,
    connection: Arc<ConnectionState>,
    service: Box<StreamService<H>>,
    inspector: SharedInspector,
    receive_buffers: Arc<ReceiveBuffers>,
    has_received_body: bool,
    selected_window_bytes: usize,
    /// The stream window in the last SETTINGS frame.
    announced_window_bytes: usize,
}

impl<T: AsyncRead + AsyncWrite + Unpin, H: Handler> Http2Connection<T, H> {
    /// Sends a GOAWAY, and closes the connection after its active streams.
    fn graceful_shutdown(mut self: Pin<&mut Self>) {
        if self.connection.lock().activity.is_head_timed_out(MonotonicTime::now()) {
            // No stream was accepted, so this GOAWAY tells the client that it may retry any.
            self.h2_connection.abrupt_shutdown(Reason::NO_ERROR);
        } else {
            self.h2_connection.graceful_shutdown();
        }
    }

    /// Enlarges the streams' receive window for an upload, or reduces it under memory pressure.
    fn update_stream_window(&mut self) {
        let is_under_memory_pressure = || self.connection.guard.is_under_memory_pressure();
        let window_bytes = (self.inspector)
            .update(|inspector| inspector.select_stream_window(is_under_memory_pressure))
            .unwrap_or(self.selected_window_bytes);
        self.selected_window_bytes = window_bytes;
        // This fails until the previous SETTINGS frame is acknowledged. A later poll retries it.
        if window_bytes != self.announced_window_bytes
            && self.h2_connection.set_initial_window_size(window_bytes as u32).is_ok()
        {
            self.announced_window_bytes = window_bytes;
        }
    }

    fn spawn_stream(&mut self, request: Request<RecvStream>, sender: SendResponse<QueuedChunk>) {
        let (head, receiver) = request.into_parts();
        let stream_id = receiver.stream_id().as_u32();
        let has_body = !receiver.is_end_stream();
        self.has_received_body |= has_body;
        let stream_count = self.connection.lock().activity.active_count as usize + 1;
        self.inspector.update(|inspector| {
            inspector.record_accepted_stream(stream_id, stream_count);
            if !has_body {
                inspector.record_dropped_body(stream_id);
            }
        });
        let source = if has_body {
            BodySource::Http2(InspectedBody {
                body: self.receive_buffers.wrap_stream(receiver),
                inspector: self.inspector.clone(),
                stream_id,
                remaining_length: head::get_content_length(&head.headers),
            })
        } else {
            BodySource::Empty
        };
        let head_bytes = head::estimate_head_memory(&head);
        let stream = StreamState::new(self.connection.clone(), head_bytes, has_body);
        let (body, guard) =
            DownstreamRequestBody::begin_request(source, &self.connection, Some(&stream));
        let responder = StreamResponder { sender, stream, guard };
        self.service.spawn_response(Request::from_parts(head, body), responder);
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin, H: Handler> Future for Http2Connection<T, H> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.receive_buffers.begin_poll();
        if self.has_received_body {
            self.update_stream_window();
        }
        while let Some(Ok((request, sender))) = ready!(self.h2_connection.poll_accept(cx)) {
            self.spawn_stream(request, sender);
        }
        Poll::Ready(())
    }
}
