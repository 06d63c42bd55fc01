//! The `RateLimit` and `RateLimit-Policy` header fields.

use http::header::{HeaderMap, HeaderName, HeaderValue};

use super::text::{push_quoted, round_up_to_seconds};
use crate::clock::duration_to_nanos;
use crate::rate::allowance::Allowance;
use crate::rate::quota::Quota;

static RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
static RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// The largest integer of a structured field (RFC 9651).
const MAX_FIELD_INTEGER: u128 = 999_999_999_999_999;
/// Two quotes and two parameters, each with a 3-byte prefix and at most 20 digits.
const MAX_ITEM_OVERHEAD_BYTES: usize = 48;

/// Appends both fields to `headers` for an admitted request. The policy is named `rule`, else after
/// its quota, else `default`. An unlimited `allowance` appends nothing.
pub fn append_rate_limit_headers(
    headers: &mut HeaderMap,
    rule: Option<&str>,
    allowance: &Allowance,
) {
    if let Some(quota) = allowance.get_quota() {
        let reset_secs = round_up_to_seconds(duration_to_nanos(allowance.next_token_in()));
        append_quota_headers(headers, rule, quota, allowance.remaining(), reset_secs);
    }
}

/// Appends both fields for a bucket that has `remaining_tokens` and gains one in `reset_secs`.
pub(super) fn append_quota_headers(
    headers: &mut HeaderMap,
    rule: Option<&str>,
    quota: Quota,
    remaining_tokens: u32,
    reset_secs: u64,
) {
    let policy_name = rule.or(quota.get_name()).unwrap_or("default").as_bytes();
    let mut buffer = Vec::with_capacity(policy_name.len() + MAX_ITEM_OVERHEAD_BYTES);
    let mut build_item = |parameters: [(&str, u64); 2]| {
        buffer.clear();
        push_quoted(&mut buffer, policy_name);
        for (prefix, value) in parameters {
            buffer.extend(prefix.as_bytes());
            buffer.extend(itoa::Buffer::new().format(value).as_bytes());
        }
        HeaderValue::from_bytes(&buffer).expect("the item contains only printable ASCII")
    };
    let status = build_item([(";r=", remaining_tokens.into()), (";t=", reset_secs)]);
    let (token_count, window_secs) = scale_to_whole_seconds(quota);
    let policy = build_item([(";q=", token_count), (";w=", window_secs)]);
    // Both fields are lists, so appending preserves the values that the inner service set.
    headers.append(&RATE_LIMIT, status);
    headers.append(&RATE_LIMIT_POLICY, policy);
}

/// Returns the token count and window of `quota`, scaled so that the window is in whole seconds as
/// the field requires.
fn scale_to_whole_seconds(quota: Quota) -> (u64, u64) {
    let token_count = u64::from(quota.get_token_count());
    let period_nanos = quota.get_period_nanos();
    let window_secs = round_up_to_seconds(period_nanos);
    if period_nanos.is_multiple_of(1_000_000_000) {
        return (token_count, window_secs);
    }
    let window_nanos = u128::from(window_secs) * 1_000_000_000;
    let scaled_count = u128::from(token_count) * window_nanos / u128::from(period_nanos);
    (scaled_count.min(MAX_FIELD_INTEGER) as u64, window_secs)
}
