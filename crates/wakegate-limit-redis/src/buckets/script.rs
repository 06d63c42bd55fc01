//! The Redis keys, arguments and replies of `bucket.lua` and `announce.lua`.

use std::time::Duration;

use redis::{Script, ScriptInvocation};
use wakegate_limit::internal::{Bucket, BucketKey, Rate};

use super::operation::Operation;
use crate::key::hash_stable_key;

/// The capacity of the invalidation log.
pub const MAX_LOG_ENTRIES: u32 = 65_536;
/// The length of the hexadecimal digest that ends a bucket's Redis key.
const DIGEST_LENGTH: usize = 32;

/// Rewrites the source of a script, so that a test can replace its clock.
pub type ScriptTransform = fn(&str) -> String;

/// The scripts, and the prefix of the keys that they access.
pub struct BucketScripts {
    key_prefix: String,
    bucket_script: Script,
    announce_script: Script,
}

/// The arguments of `bucket.lua` for one bucket.
pub struct BucketArguments<'a> {
    pub table_name: &'a str,
    pub redis_key: String,
    pub rates: &'a [Rate],
    pub cost: u32,
    /// Empty unless the operation returns tokens.
    pub log_entry: String,
}

impl BucketScripts {
    /// Passes each script's source through `transform`. Every key starts with `key_prefix`.
    pub fn new(key_prefix: &str, transform: ScriptTransform) -> Self {
        Self {
            key_prefix: key_prefix.into(),
            bucket_script: Script::new(&transform(include_str!("bucket.lua"))),
            announce_script: Script::new(&transform(include_str!("announce.lua"))),
        }
    }

    /// Builds the Redis key of the bucket for `key` in the table `table_name`.
    pub(super) fn build_bucket_key(&self, table_name: &str, key: BucketKey) -> String {
        let digest = hash_stable_key(table_name, &key.to_bits().to_be_bytes()).to_bits();
        format!("{}:{table_name}:{digest:032x}", self.key_prefix)
    }

    /// Returns the table name in `redis_key`, if that has the form of a bucket's key.
    pub(super) fn parse_table_name<'a>(&self, redis_key: &'a str) -> Option<&'a str> {
        let suffix = redis_key.strip_prefix(&self.key_prefix)?.strip_prefix(':')?;
        let (table_name, digest) = suffix.rsplit_once(':')?;
        let is_digest =
            digest.len() == DIGEST_LENGTH && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_digest.then_some(table_name)
    }

    /// Builds the `SCAN` pattern that matches every key with the prefix.
    pub(super) fn build_scan_pattern(&self) -> String {
        let mut pattern = String::new();
        for character in self.key_prefix.chars() {
            if r"*?[]\".contains(character) {
                pattern.push('\\');
            }
            pattern.push(character);
        }
        pattern + ":*"
    }

    pub(super) fn build_log_key(&self) -> String {
        format!("{}:invalidations", self.key_prefix)
    }

    fn build_announcement_key(&self, table_name: &str) -> String {
        format!("{}:rates:{table_name}", self.key_prefix)
    }

    /// Builds the call of `bucket.lua` that applies `operation` to `buckets`.
    pub(super) fn prepare_operation<'a>(
        &self,
        operation: Operation,
        buckets: impl IntoIterator<Item = BucketArguments<'a>>,
    ) -> ScriptInvocation<'_> {
        let max_wait_nanos = match operation {
            Operation::Acquire { max_wait } => max_wait.as_nanos().try_into().unwrap_or(u64::MAX),
            _ => 0,
        };
        let mut invocation = self.bucket_script.prepare_invoke();
        invocation.arg(operation.get_name()).arg(max_wait_nanos).arg(MAX_LOG_ENTRIES);
        for BucketArguments { table_name, redis_key, rates, cost, log_entry } in buckets {
            invocation.key(redis_key).key(self.build_announcement_key(table_name));
            invocation.arg(encode_rates(rates)).arg(cost).arg(log_entry);
        }
        if operation.returns_tokens() {
            invocation.key(self.build_log_key());
        }
        invocation
    }

    /// Builds the call of `announce.lua` for the `rates` of the table `table_name`.
    /// `is_conversion_end` records that its buckets have been converted.
    pub(super) fn prepare_announcement(
        &self,
        table_name: &str,
        rates: &[Rate],
        is_conversion_end: bool,
    ) -> ScriptInvocation<'_> {
        let refill_period = rates.iter().map(Rate::get_refill_period).max().unwrap_or_default();
        let mut invocation = self.announce_script.key(self.build_announcement_key(table_name));
        invocation.arg(encode_rates(rates)).arg(refill_period.as_millis()).arg(is_conversion_end);
        invocation
    }
}

/// Encodes each of `rates` as four big-endian doubles: the emission interval and the burst, and the
/// period and the name's hash, by which quotas are paired after a change.
fn encode_rates(rates: &[Rate]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(rates.len() * size_of::<[f64; 4]>());
    for rate in rates {
        let quota = rate.get_quota();
        let name_hash =
            quota.get_name().map_or(0, |name| hash_stable_key("quota", name.as_bytes()).to_bits());
        let fields = [
            rate.get_emission_interval().as_nanos(),
            rate.get_burst().into(),
            quota.get_period().as_nanos(),
            name_hash,
        ];
        for field in fields {
            bytes.extend((field as f64).to_be_bytes());
        }
    }
    bytes
}

/// Takes two numbers for each of `rates` from the `reply` of `bucket.lua`, and returns that bucket
/// at time 0. Returns `None` if `reply` is too short.
pub fn decode_bucket<'a>(
    rates: &'a [Rate],
    reply: &mut impl Iterator<Item = u64>,
) -> Option<Bucket<'a>> {
    let mut bucket = Bucket::new(rates);
    for (index, rate) in rates.iter().enumerate() {
        let consumed_tokens = u128::from(reply.next()?);
        let accrued_nanos = u128::from(reply.next()?);
        let refill_nanos = rate.get_emission_interval().as_nanos().saturating_mul(consumed_tokens);
        let nanos = refill_nanos.saturating_sub(accrued_nanos);
        let seconds = (nanos / 1_000_000_000).try_into().unwrap_or(u64::MAX);
        bucket.set_time_to_full(index, Duration::new(seconds, (nanos % 1_000_000_000) as u32), 0);
    }
    Some(bucket)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes `reply` at one token per second.
    fn decode_time_to_full(reply: &[u64]) -> Option<Duration> {
        let rates = [Rate::new(1, 1, 10).unwrap()];
        Some(decode_bucket(&rates, &mut reply.iter().copied())?.get_time_to_full(0, 0))
    }

    #[test]
    fn time_to_full_is_the_refill_time_less_the_accrued_time() {
        assert_eq!(decode_time_to_full(&[3, 250_000_000]), Some(Duration::from_millis(2750)));
    }

    #[test]
    fn short_reply_is_rejected() {
        assert_eq!(decode_time_to_full(&[]), None);
        assert_eq!(decode_time_to_full(&[1]), None);
    }

    #[test]
    fn token_count_that_overflows_saturates() {
        let century = Duration::from_secs(100 * 365 * 86_400);
        assert!(decode_time_to_full(&[u64::MAX, 0]) > Some(century));
    }

    #[test]
    fn only_a_bucket_key_has_a_table_name() {
        let scripts = BucketScripts::new("app:v1", str::to_owned);
        let bucket_key = scripts.build_bucket_key("rule:login", BucketKey::from_bits(1));
        assert_eq!(scripts.parse_table_name(&bucket_key), Some("rule:login"));
        for key in ["app:v1:probe", "app:v1:rates:limits", &bucket_key[1..]] {
            assert_eq!(scripts.parse_table_name(key), None, "{key}");
        }
    }

    #[test]
    fn scan_pattern_escapes_the_prefix() {
        let scripts = BucketScripts::new("a[1]*:v1", str::to_owned);
        assert_eq!(scripts.build_scan_pattern(), r"a\[1\]\*:v1:*");
    }
}
