//! The value of `X-Request-Id`.

use http::{HeaderMap, HeaderValue};
use wakegate_limit::internal::X_REQUEST_ID;

const MAX_REQUEST_ID_BYTES: usize = 128;

/// Returns the id in `headers` if `is_trusted_peer` and the id is valid, or else a random id.
pub fn get_or_create_request_id(headers: &HeaderMap, is_trusted_peer: bool) -> HeaderValue {
    let received_id = if is_trusted_peer { headers.get(&X_REQUEST_ID) } else { None };
    let mut id = match received_id {
        Some(id) if is_valid_request_id(id.as_bytes()) => id.clone(),
        _ => generate_request_id(),
    };
    // HPACK does not index sensitive values. A unique value would only evict reusable entries.
    id.set_sensitive(true);
    id
}

fn is_valid_request_id(id: &[u8]) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.iter().all(is_allowed)
}

/// Returns 128 bits in hex from `rand`'s thread-local CSPRNG, which makes a system call only to
/// reseed, after each 64 KiB of output.
fn generate_request_id() -> HeaderValue {
    let mut digits = [0; 32];
    hex::encode_to_slice(rand::random::<u128>().to_ne_bytes(), &mut digits)
        .expect("16 bytes encode to 32 digits");
    HeaderValue::from_bytes(&digits).expect("hex digits are printable ASCII")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn resolve_id(received_id: &str, is_trusted_peer: bool) -> HeaderValue {
        let value = received_id.parse().expect("valid header value");
        get_or_create_request_id(
            &HeaderMap::from_iter([(X_REQUEST_ID.clone(), value)]),
            is_trusted_peer,
        )
    }

    #[test]
    fn received_id_is_used_only_if_valid_and_from_trusted_peer() {
        assert_eq!(resolve_id("a-1_b.2", true), "a-1_b.2");
        assert_eq!(resolve_id("a-1_b.2", false).len(), 32);
        assert_eq!(resolve_id("a b", true).len(), 32);
        assert_eq!(resolve_id(&"a".repeat(129), true).len(), 32);
    }

    #[test]
    fn generated_ids_are_not_an_arithmetic_sequence() {
        let parse_id = |id: HeaderValue| u128::from_str_radix(id.to_str().ok()?, 16).ok();
        let ids: Vec<_> = (0..101).filter_map(|_| parse_id(generate_request_id())).collect();
        let differences: HashSet<_> =
            ids.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
        assert_eq!(differences.len(), 100);
    }
}
