//! The gRPC-specific parts of proxying: the call's deadline, and a status for a failed response.

mod message_buffer;

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, response};
use wakegate_limit::Refusal;
use wakegate_limit::internal::ResponseFormat;

pub use message_buffer::MessageBuffer;

static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// The protocol limits the value of `grpc-timeout` to eight digits.
const MAX_TIMEOUT_VALUE: u32 = 99_999_999;
/// The units of `grpc-timeout`, from the finest.
const TIMEOUT_UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

/// The `grpc-timeout` in `headers`. A malformed one is left for the upstream to reject.
pub fn get_grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(&GRPC_TIMEOUT)?.to_str().ok()?;
    let (digits, unit) = TIMEOUT_UNITS
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))?;
    let value: u32 = digits.parse().ok()?;
    (value <= MAX_TIMEOUT_VALUE && !digits.starts_with('+')).then(|| unit * value)
}

/// Sets `grpc-timeout` in `headers` to `timeout`, rounded down to the finest unit that can hold it.
pub fn set_grpc_timeout(headers: &mut HeaderMap, timeout: Duration) {
    for (suffix, unit) in TIMEOUT_UNITS {
        let value = timeout.as_nanos() / unit.as_nanos();
        if value <= MAX_TIMEOUT_VALUE.into()
            && let Ok(value) = HeaderValue::try_from(format!("{value}{suffix}"))
        {
            headers.insert(&GRPC_TIMEOUT, value);
            return;
        }
    }
}

/// Whether a gRPC client reads the status of the response with `head` from its trailers.
pub fn expects_status_trailers(head: &response::Parts) -> bool {
    head.status == StatusCode::OK
        && ResponseFormat::from_request(&Method::POST, &head.headers).is_grpc
}

/// The trailers that end a gRPC response with `refusal`. `format` is that of the call.
pub fn build_status_trailers(refusal: &Refusal, format: ResponseFormat) -> HeaderMap {
    let response = format.render_refusal(refusal, None);
    let fields = response.headers().iter().filter(|(name, _)| name.as_str().starts_with("grpc-"));
    fields.map(|(name, value)| (name.clone(), value.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_timeout(text: &'static str) -> Option<Duration> {
        let field = (GRPC_TIMEOUT.clone(), HeaderValue::from_static(text));
        get_grpc_timeout(&HeaderMap::from_iter([field]))
    }

    #[test]
    fn timeout_is_parsed_in_every_unit() {
        for text in ["1H", "60M", "3600S", "3600000m"] {
            assert_eq!(parse_timeout(text), Some(Duration::from_secs(3600)), "{text}");
        }
        for text in ["5u", "5000n"] {
            assert_eq!(parse_timeout(text), Some(Duration::from_micros(5)), "{text}");
        }
    }

    #[test]
    fn malformed_timeout_is_ignored() {
        for text in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", "100000000n"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }

    #[test]
    fn timeout_is_written_with_at_most_eight_digits_and_never_rounded_up() {
        for (timeout, expected) in [
            (Duration::from_nanos(99_999_999), "99999999n"),
            (Duration::from_nanos(100_000_999), "100000u"),
            (Duration::from_secs(100), "100000m"),
            (Duration::from_secs(99_999_999 * 3600 - 1), "99999998H"),
        ] {
            let mut headers = HeaderMap::new();
            set_grpc_timeout(&mut headers, timeout);
            assert_eq!(headers[&GRPC_TIMEOUT], expected);
        }
    }
}
