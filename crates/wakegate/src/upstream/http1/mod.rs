//! The HTTP/1.1 client.
//!
//! A connection has no task of its own. The request that holds it drives it, so dropping the
//! request closes the connection immediately. The exception is a response that arrives before the
//! request body is sent: its connection moves to a task and is not reused.

mod body;
mod connection;
mod io;
mod pool;

use std::sync::Arc;

use http::Request;

pub use body::ResponseBody;
pub use pool::Pool;

use super::attempt::{
    AttemptError, AttemptOptions, AttemptResult, clone_request_head, is_safe_to_repeat,
};
use super::connect::Connector;
use super::error::ProxyError;
use super::request_body::RequestBody;
use connection::Connection;

/// Sends `request` on an idle connection of `pool`, or on a new one from `connector`.
pub async fn send_request(
    pool: &Arc<Pool>,
    connector: &Connector,
    request: Box<Request<RequestBody>>,
    options: AttemptOptions,
) -> AttemptResult<ResponseBody> {
    let idle = if options.may_reuse { pool.take_connection(options) } else { None };
    let is_reused = idle.is_some();
    let mut connection = match idle {
        Some(connection) => connection,
        None => match Box::pin(Connection::open(connector)).await {
            Ok(connection) => connection,
            Err(error) => return Err(ProxyError::from_connect(error, *request).into()),
        },
    };
    let has_body = request.body().is_present();
    let retry_request =
        (is_reused && is_safe_to_repeat(&request)).then(|| clone_request_head(&request));

    let response = match connection.send_request(request, options).await {
        Ok(response) => response,
        Err(mut error) => {
            let unsent_request = error.take_message();
            let error = error.into_error();
            return Err(match (unsent_request, retry_request) {
                (Some(request), _) if is_reused => AttemptError::NotProcessed {
                    request: Box::new(request),
                    error: ProxyError::from_protocol(error),
                },
                (_, Some(request)) if !error.is_parse() => {
                    AttemptError::Retryable(Box::new(request))
                }
                _ => ProxyError::from_protocol(error).into(),
            });
        }
    };
    connection.update_auth_state(options.credentials, &response);
    if has_body && connection.is_sending() && !Box::pin(connection.finish_handshake_request()).await
    {
        let task = connection.into_request_body_task();
        return Ok((response.map(|incoming| ResponseBody::new(incoming, None)), task));
    }
    let connection = pool.wrap_connection(connection);
    Ok((response.map(|incoming| ResponseBody::new(incoming, Some(connection))), None))
}
