//! The limiter behind [`ClientLimiter`](crate::ClientLimiter) and
//! [`TargetLimiter`](crate::TargetLimiter).

use std::hash::Hash;

use super::allowance::Allowance;
use super::key::{BucketKey, KeyDigester};
use super::table::BucketTable;
use crate::builder::Builder;
use crate::clock::TimeSource;
use crate::config::Key;
use crate::refusal::{Refusal, RefusalCallback};

/// A table built from a [`Config`](crate::Config), with its clock and its refusal callback.
#[derive(Debug)]
pub(super) struct ConfiguredLimiter {
    pub table: BucketTable,
    time: TimeSource,
    digester: KeyDigester,
    on_refusal: RefusalCallback,
}

impl ConfiguredLimiter {
    /// Returns `None` unless the config of `builder` has a rate and its key is `expected_key`.
    pub fn from_builder<T>(builder: &Builder<T>, expected_key: Key) -> Option<Self> {
        if builder.config.key != expected_key {
            return None;
        }
        let rates = vec![builder.config.get_rate()?];
        let table = match expected_key {
            Key::ClientIp => BucketTable::from_rates(rates, builder.config.get_max_keys()),
            Key::Function => BucketTable::for_digests(rates, builder.config.get_max_keys()),
        };
        Some(Self {
            table,
            time: builder.time.clone(),
            digester: KeyDigester::new(),
            on_refusal: builder.on_refusal.clone(),
        })
    }

    /// Returns the bucket key of `name`.
    #[inline(always)]
    pub fn digest_name(&self, name: impl Hash) -> BucketKey {
        self.digester.digest_key(&name)
    }

    /// Acquires one token from the bucket of `key`.
    #[inline(always)]
    pub fn try_acquire(&self, key: BucketKey) -> Result<Allowance, Refusal> {
        if self.on_refusal.is_set() {
            // The binding keeps the call from writing the return value, as in `decide_tokens`.
            let mut result = None;
            self.try_acquire_and_report(key, &mut result);
            return result.expect("the call has set the result");
        }
        self.table.try_acquire_tokens(key, 1, &self.time)
    }

    /// Out of line, so that without a callback the result need not be stored in memory.
    #[inline(never)]
    fn try_acquire_and_report(
        &self,
        key: BucketKey,
        output: &mut Option<Result<Allowance, Refusal>>,
    ) {
        let result = self.table.try_acquire_tokens(key, 1, &self.time);
        *output = Some(result.inspect_err(|refusal| self.on_refusal.invoke(refusal)));
    }
}
