//! A connection pool of either protocol, and the retry loop.

use std::sync::Arc;

use http::{Request, Response};

use super::attempt::{AttemptError, AttemptOptions, PoolScope};
use super::body::ProtocolBody;
use super::connect::Connector;
use super::error::ProxyError;
use super::request_body::{RequestBody, RequestBodyTask};
use super::{http1, http2};
use crate::config::Protocol;

/// The limit on the attempts for a request that the upstream does not process.
const MAX_ATTEMPTS: usize = 16;

/// A handle to a pool. The connections close when the last handle is dropped and their requests
/// have ended.
#[derive(Clone)]
pub enum Pool {
    Http1(Arc<http1::Pool>),
    Http2(Arc<http2::Pool>),
}

impl Pool {
    pub fn new(protocol: Protocol, scope: PoolScope) -> Self {
        match protocol {
            Protocol::Http1 => Self::Http1(http1::Pool::new(scope)),
            Protocol::Http2 => Self::Http2(http2::Pool::new(scope)),
        }
    }

    /// The number of connections, excluding the HTTP/1.1 connections that requests hold.
    pub fn get_connection_count(&self) -> usize {
        match self {
            Self::Http1(pool) => pool.get_idle_count(),
            Self::Http2(pool) => pool.get_connection_count(),
        }
    }

    /// Sends `request`, and retries it as [`AttemptError`] allows. `connector` opens connections.
    pub async fn send_with_retries(
        &self,
        connector: &Arc<Connector>,
        mut request: Box<Request<RequestBody>>,
        mut options: AttemptOptions,
    ) -> Result<(Response<ProtocolBody>, Option<RequestBodyTask>), ProxyError> {
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let result = match self {
                Self::Http1(pool) => http1::send_request(pool, connector, request, options)
                    .await
                    .map(|(response, task)| (response.map(ProtocolBody::Http1), task)),
                // Boxed so that it does not enlarge the future of every HTTP/1.1 request.
                Self::Http2(pool) => {
                    Box::pin(http2::send_request(pool, connector, *request, options))
                        .await
                        .map(|(response, task)| (response.map(ProtocolBody::Http2), task))
                }
            };
            match result {
                Ok(response) => return Ok(response),
                Err(AttemptError::NotProcessed { request: unprocessed, error }) => {
                    if attempt_count >= MAX_ATTEMPTS {
                        return Err(error);
                    }
                    request = unprocessed;
                    // Every pooled connection may be closed, so the later attempts use new ones.
                    options.may_reuse &= attempt_count < MAX_ATTEMPTS / 2;
                }
                Err(AttemptError::Retryable(clone)) => {
                    request = clone;
                    options.may_reuse = false;
                }
                Err(AttemptError::Fatal(error)) => return Err(error),
            }
        }
    }
}
