//! Key digests that are the same on every node and in every release.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use wakegate_limit::internal::BucketKey;

/// A key with an encoding that is the same on every platform and in every release, which the output
/// of `Hash` is not.
///
/// Implement it for your own type by encoding each field in turn:
///
/// ```
/// use wakegate_limit_redis::{KeyEncoder, StableKey};
///
/// struct Login {
///     tenant_id: u64,
///     user_name: String,
/// }
///
/// impl StableKey for Login {
///     fn encode_key(&self, encoder: &mut KeyEncoder) {
///         self.tenant_id.encode_key(encoder);
///         self.user_name.encode_key(encoder);
///     }
/// }
/// ```
pub trait StableKey {
    /// Writes the fields that identify `self` to `encoder`. A borrowed form of the key must write
    /// the same fields.
    fn encode_key(&self, encoder: &mut KeyEncoder);
}

/// Receives the fields of a [`StableKey`].
#[derive(Clone, Debug)]
pub struct KeyEncoder {
    hasher: Sha256,
}

impl KeyEncoder {
    /// Writes `bytes` after their length, so that `("ab", "c")` differs from `("a", "bc")`.
    pub fn write_field(&mut self, bytes: &[u8]) {
        self.hasher.update((bytes.len() as u64).to_be_bytes());
        self.hasher.update(bytes);
    }
}

/// Returns the first 128 bits of the SHA-256 of the encoding of `key`.
pub fn digest_key(key: &(impl StableKey + ?Sized)) -> BucketKey {
    let mut encoder = KeyEncoder { hasher: Sha256::new() };
    key.encode_key(&mut encoder);
    truncate_digest(encoder.hasher)
}

/// Returns the first 128 bits of the SHA-256 of `domain`, a zero byte and `value`.
///
/// `domain` separates key spaces, such as those of function names and header values.
pub fn hash_stable_key(domain: &str, value: &[u8]) -> BucketKey {
    truncate_digest(Sha256::new().chain_update(domain).chain_update([0]).chain_update(value))
}

fn truncate_digest(hasher: Sha256) -> BucketKey {
    let prefix = *hasher.finalize().first_chunk().expect("a SHA-256 digest has 32 bytes");
    BucketKey::from_bits(u128::from_be_bytes(prefix))
}

/// Implements [`StableKey`] for each `$type` as the one field `$bytes`, computed from `$key`.
macro_rules! impl_single_field {
    ($($type:ty),+ => |$key:ident| $bytes:expr) => {
        $(impl StableKey for $type {
            fn encode_key(&self, encoder: &mut KeyEncoder) {
                let $key = self;
                encoder.write_field($bytes);
            }
        })+
    };
}

impl_single_field!(str, String => |key| key.as_bytes());
impl_single_field!([u8], Vec<u8> => |key| key);
impl_single_field!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128 => |key| &key.to_be_bytes());
impl_single_field!(usize => |key| &(*key as u64).to_be_bytes());
impl_single_field!(bool => |key| &[u8::from(*key)]);
impl_single_field!(Ipv4Addr, Ipv6Addr => |key| &key.octets());

impl StableKey for () {
    fn encode_key(&self, _: &mut KeyEncoder) {}
}

impl StableKey for IpAddr {
    fn encode_key(&self, encoder: &mut KeyEncoder) {
        match self {
            Self::V4(address) => address.encode_key(encoder),
            Self::V6(address) => address.encode_key(encoder),
        }
    }
}

impl<const LENGTH: usize> StableKey for [u8; LENGTH] {
    fn encode_key(&self, encoder: &mut KeyEncoder) {
        encoder.write_field(self);
    }
}

macro_rules! impl_pointer {
    ($($type:ty),+) => {
        $(impl<T: StableKey + ?Sized> StableKey for $type {
            fn encode_key(&self, encoder: &mut KeyEncoder) {
                T::encode_key(self, encoder);
            }
        })+
    };
}

impl_pointer!(&T, Box<T>, Arc<T>);

impl<A: StableKey, B: StableKey> StableKey for (A, B) {
    fn encode_key(&self, encoder: &mut KeyEncoder) {
        let (first, second) = self;
        first.encode_key(encoder);
        second.encode_key(encoder);
    }
}

impl<A: StableKey, B: StableKey, C: StableKey> StableKey for (A, B, C) {
    fn encode_key(&self, encoder: &mut KeyEncoder) {
        let (first, second, third) = self;
        ((first, second), third).encode_key(encoder);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are from Python's `hashlib`.
    #[test]
    fn digests_never_change() {
        assert_eq!(digest_key("alice").to_bits(), 0x6ea988ee737a68d0fb1d7bb76040e804);
        assert_eq!(digest_key(&7_u64).to_bits(), 0xc71a8c1ec77c7675dc4272f0e4ee7237);
        let address = IpAddr::from([192, 0, 2, 1]);
        assert_eq!(digest_key(&address).to_bits(), 0x331698ad30416fd6d7efd5adc55c9219);
    }

    #[test]
    fn borrowed_form_has_the_same_digest() {
        assert_eq!(digest_key(&String::from("alice")), digest_key("alice"));
        assert_eq!(digest_key(&Arc::<str>::from("alice")), digest_key("alice"));
        assert_eq!(digest_key(&[1_u8, 2]), digest_key(&vec![1_u8, 2]));
    }

    #[test]
    fn field_boundary_is_part_of_the_digest() {
        assert_ne!(digest_key(&("ab", "c")), digest_key(&("a", "bc")));
    }
}
