//! The gRPC status of a refusal.

use http::{HeaderMap, HeaderValue, header::RETRY_AFTER};

use super::Refusal;
use super::text::round_up_to_seconds;

/// The trailer by which a server overrides a gRPC client's retry backoff.
const RETRY_PUSHBACK: &str = "grpc-retry-pushback-ms";

impl Refusal {
    /// Inserts `grpc-status`, `grpc-message` and the retry delay into `fields`.
    pub(crate) fn insert_grpc_status(&self, fields: &mut HeaderMap) {
        let message = self.to_string().try_into().expect("a detail is printable ASCII");
        fields.insert("grpc-status", self.kind.get_grpc_code().into());
        fields.insert("grpc-message", message);
        self.insert_grpc_retry_delay(fields);
    }

    fn insert_grpc_retry_delay(&self, fields: &mut HeaderMap) {
        if self.retry_after_nanos > 0 {
            // Clients parse the value as an `i32`, and do not retry if that fails.
            let delay_millis = self.retry_after_nanos.div_ceil(1_000_000).min(i32::MAX as u64);
            fields.insert(RETRY_PUSHBACK, HeaderValue::from(delay_millis));
            fields.insert(RETRY_AFTER, round_up_to_seconds(self.retry_after_nanos).into());
        }
    }
}

/// The metadata has the retry delay, as `retry-after` and `grpc-retry-pushback-ms`.
#[cfg(feature = "tonic")]
impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        let mut fields = HeaderMap::new();
        refusal.insert_grpc_retry_delay(&mut fields);
        Self::with_metadata(
            i32::from(refusal.kind.get_grpc_code()).into(),
            refusal.to_string(),
            tonic::metadata::MetadataMap::from_headers(fields),
        )
    }
}
