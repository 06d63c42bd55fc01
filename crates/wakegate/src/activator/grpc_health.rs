//! The `grpc.health.v1.Health/Check` call, whose two messages have one field each.

use bytes::{BufMut, Bytes};
use http::header::{CONTENT_TYPE, TE};
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, Request, Response};
use http_body_util::{BodyExt, Full, Limited};

use crate::config::ReadyPath;
use crate::upstream::{RequestBody, UpstreamBody};

/// The protobuf tag of `HealthCheckRequest.service`: field 1, length-delimited.
const SERVICE_TAG: u8 = 0x0a;
/// The protobuf tag of `HealthCheckResponse.status`: field 1, varint.
const STATUS_TAG: u8 = 0x08;
const MAX_RESPONSE_BYTES: usize = 1024;

/// Builds the call for the service that `path` names, or for the whole server.
pub fn build_request(path: &ReadyPath) -> Request<RequestBody> {
    let message = Full::new(encode_request(path.get_grpc_service()));
    let mut request =
        Request::new(RequestBody::new(Box::new(message.map_err(|never| match never {}))));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = PathAndQuery::from_static(ReadyPath::GRPC_HEALTH_CHECK).into();
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
    request
}

/// Succeeds if `response` reports `SERVING`. The error describes what it reports instead.
pub async fn check_response(response: Response<UpstreamBody>) -> Result<(), String> {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
    let body = body.map_err(|error| format!("an unreadable body: {error}"))?;
    // A call that fails without a message has its status in the headers.
    let grpc_status = body.trailers().unwrap_or(&head.headers).get("grpc-status");
    match grpc_status.and_then(|value| value.to_str().ok()?.parse::<u8>().ok()) {
        Some(0) => {}
        Some(code) => return Err(format!("grpc-status {code}")),
        None => return Err("no valid grpc-status".into()),
    }
    match body.to_bytes()[..] {
        [0, _, _, _, _, STATUS_TAG, 1, ..] => Ok(()),
        [0, _, _, _, _, STATUS_TAG, 2, ..] => Err("NOT_SERVING".into()),
        _ => Err("an unknown serving status".into()),
    }
}

/// Encodes an uncompressed, length-prefixed `HealthCheckRequest` for `service`.
fn encode_request(service: &str) -> Bytes {
    // postcard encodes a string as protobuf does: a varint length, and then the bytes.
    let message = postcard::to_stdvec(&(SERVICE_TAG, service)).expect("a Vec has no size limit");
    let mut frame = vec![0];
    frame.put_u32(message.len() as u32);
    frame.extend(message);
    frame.into()
}
