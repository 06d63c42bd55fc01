//! The key under which a bucket is stored, and its derivation from any `Hash` value.

use std::hash::{BuildHasher, Hash, Hasher};

use ahash::{AHasher, RandomState};

/// The identity of a bucket in a table: an IPv4-mapped address, an IPv6 prefix or a digest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BucketKey(u128);

impl BucketKey {
    /// Creates the key with `bits`.
    #[inline]
    pub const fn from_bits(bits: u128) -> Self {
        Self(bits)
    }

    /// The inverse of [`Self::from_bits`].
    #[inline]
    pub const fn to_bits(self) -> u128 {
        self.0
    }
}

/// Computes a 128-bit digest from two independently keyed hashes. The keys are random and no digest
/// is exposed, so a client cannot search for a collision.
#[derive(Debug)]
pub(crate) struct KeyDigester {
    low: RandomState,
    high: RandomState,
}

impl KeyDigester {
    pub fn new() -> Self {
        let random = std::hash::RandomState::new();
        let build_state = |half: u8| {
            let [first, second, third, fourth] =
                [0, 1, 2, 3].map(|index: u8| random.hash_one((half, index)));
            RandomState::with_seeds(first, second, third, fourth)
        };
        Self { low: build_state(0), high: build_state(1) }
    }

    /// Returns the digest of the data that the `Hash` implementation of `key` writes.
    #[inline(always)]
    #[allow(clippy::manual_hash_one, reason = "`hash_one` is not always inlined")]
    pub fn digest_key<Q: Hash + ?Sized>(&self, key: &Q) -> BucketKey {
        let compute_half = |state: &RandomState| {
            let mut hasher: AHasher = state.build_hasher();
            key.hash(&mut hasher);
            u128::from(hasher.finish())
        };
        BucketKey(compute_half(&self.high) << 64 | compute_half(&self.low))
    }
}
