//! The HTTP/2 client.
//!
//! It uses h2 directly, because hyper's client cannot cancel a request body that is waiting for
//! flow-control capacity.

mod body;
mod body_sender;
mod connection;
mod liveness;
mod pool;
mod replay;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use h2::Reason;
use http::Request;
use http::header::HOST;
use http::uri::{Authority, Scheme, Uri};

pub use body::ResponseBody;
pub use pool::Pool;

use super::attempt::{
    AttemptError, AttemptOptions, AttemptResult, clone_request_head, is_safe_to_repeat,
};
use super::connect::Connector;
use super::error::ProxyError;
use super::request_body::{RequestBody, RequestBodyTask};
use body_sender::BodySender;
use connection::StreamPermit;

/// `REFUSED_STREAM` can mean overload, so the retry is not immediate.
const REFUSED_STREAM_RETRY_DELAY: Duration = Duration::from_millis(10);

/// Sends `request` as a stream on a connection of `pool`. `connector` opens new connections.
pub async fn send_request(
    pool: &Arc<Pool>,
    connector: &Arc<Connector>,
    mut request: Request<RequestBody>,
    options: AttemptOptions,
) -> AttemptResult<ResponseBody> {
    let (permit, is_reused) = match pool.acquire_stream(connector, options).await {
        Ok(acquired) => acquired,
        Err(error) => return Err(ProxyError::from_connect(error, request).into()),
    };
    let is_repeatable = is_reused && is_safe_to_repeat(&request);
    let has_body = request.body().is_present();
    let head = build_request_head(&request, connector.is_tls());
    let (mut response, stream) = match permit.send_head(head, !has_body) {
        Ok(opened) => opened,
        Err(error) if error.is_io() || error.is_go_away() => {
            return Err(build_not_processed_error(request, error));
        }
        Err(error) => return Err(ProxyError::from_protocol(error).into()),
    };

    // The body is sent from this future until the response arrives, so it usually needs no task.
    let mut sender = BodySender::new(std::mem::take(request.body_mut()), stream);
    let result = poll_fn(|cx| {
        if let Poll::Ready(Err(refusal)) = sender.poll_send(cx) {
            return Poll::Ready(Err(ProxyError::from_request_body(refusal)));
        }
        Pin::new(&mut response).poll(cx).map(Ok)
    });
    let error = match result.await? {
        Ok(response) => {
            let task = spawn_body_sender(sender, &permit);
            return Ok((response.map(|stream| ResponseBody::new(stream, permit)), task));
        }
        Err(error) => error,
    };
    drop(permit);

    // These two errors guarantee that the request was not processed (RFC 9113, section 8.7). h2
    // reports a remote GOAWAY only to the streams above its last stream id.
    let is_refused = error.is_reset() && error.reason() == Some(Reason::REFUSED_STREAM);
    if error.is_remote()
        && (is_refused || error.is_go_away())
        && let Some(body) = sender.into_replay_body()
    {
        if is_refused {
            tokio::time::sleep(REFUSED_STREAM_RETRY_DELAY).await;
        }
        *request.body_mut() = body;
        return Err(build_not_processed_error(request, error));
    }
    if is_repeatable && (error.is_io() || error.is_go_away()) {
        return Err(AttemptError::Retryable(Box::new(request)));
    }
    Err(ProxyError::from_protocol(error).into())
}

/// Copies the head of `request`, with `Host` moved to the `:authority` pseudo-header.
fn build_request_head(request: &Request<RequestBody>, is_tls: bool) -> Request<()> {
    let mut head = clone_request_head(request);
    let host = head.headers_mut().remove(HOST);
    let authority = host.and_then(|host| Authority::from_maybe_shared(host).ok());
    let mut target = std::mem::take(head.uri_mut()).into_parts();
    target.scheme = Some(if is_tls { Scheme::HTTPS } else { Scheme::HTTP });
    // HTTP/1.1 allows an empty `Host`, but `:authority` must not be empty.
    target.authority = Some(authority.unwrap_or_else(|| Authority::from_static("localhost")));
    *head.uri_mut() = Uri::from_parts(target).unwrap_or_else(|_| request.uri().clone());
    head
}

/// Moves `sender` to a task if it has not finished. The task holds a clone of `permit`.
fn spawn_body_sender(mut sender: BodySender, permit: &StreamPermit) -> Option<RequestBodyTask> {
    if sender.is_finished() {
        return None;
    }
    sender.discard_replay_buffer();
    let permit = permit.clone();
    RequestBodyTask::spawn_if_pending(async move {
        let _permit = permit;
        poll_fn(|cx| sender.poll_send(cx)).await
    })
}

fn build_not_processed_error(request: Request<RequestBody>, error: h2::Error) -> AttemptError {
    AttemptError::NotProcessed {
        request: Box::new(request),
        error: ProxyError::from_protocol(error),
    }
}
