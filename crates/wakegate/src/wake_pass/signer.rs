//! Signs and verifies passes.
//!
//! A pass is the unpadded base64url of its kind (one byte), its Unix time of issue (a big-endian
//! `u64` of seconds), and the first 16 bytes of the HMAC-SHA-256 of those and the host.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::{PassKind, WakePass};
use crate::config::Secret;

const PAYLOAD_BYTES: usize = 9;
const TAG_BYTES: usize = 16;
const PASS_BYTES: usize = PAYLOAD_BYTES + TAG_BYTES;
const ENCODED_PASS_BYTES: usize = (PASS_BYTES * 4).div_ceil(3);

/// A secret, with the HMAC state that is precomputed from it.
#[derive(Clone)]
pub struct SigningKey {
    secret: Secret,
    mac: Hmac<Sha256>,
}

/// Signs with its current key. It also accepts the key before that, so that adopting the store's
/// key does not invalidate the passes that this node issued meanwhile.
pub struct PassSigner {
    /// The current key is first.
    keys: ArcSwap<Vec<SigningKey>>,
}

impl SigningKey {
    pub fn new(secret: Secret) -> Self {
        let mac = Hmac::new_from_slice(secret.expose().as_bytes());
        Self { secret, mac: mac.expect("HMAC accepts a key of any length") }
    }

    /// A key with 256 random bits.
    pub fn generate() -> Self {
        Self::new(BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()).into())
    }

    pub fn get_secret(&self) -> &Secret {
        &self.secret
    }

    fn start_mac(&self, payload: &[u8], host: &str) -> Hmac<Sha256> {
        self.mac.clone().chain_update(payload).chain_update(host)
    }
}

impl PassSigner {
    pub fn new(key: SigningKey) -> Self {
        Self { keys: ArcSwap::from_pointee(vec![key]) }
    }

    pub fn get_current_key(&self) -> SigningKey {
        self.keys.load()[0].clone()
    }

    /// Makes `key` the current key, unless it already is.
    pub fn rotate_key(&self, key: SigningKey) {
        let current_key = self.get_current_key();
        if key.secret != current_key.secret {
            self.keys.store(Arc::new(vec![key, current_key]));
        }
    }

    /// A pass of `kind` for the normalized `host`, issued at the Unix time `now`.
    pub fn sign_pass(&self, kind: PassKind, host: &str, now: Duration) -> String {
        let mut pass = vec![kind as u8];
        pass.extend(now.as_secs().to_be_bytes());
        let tag = self.keys.load()[0].start_mac(&pass, host).finalize().into_bytes();
        pass.extend(&tag[..TAG_BYTES]);
        BASE64_URL_SAFE_NO_PAD.encode(pass)
    }

    /// The pass in the cookie value `encoded`, if it is valid for the normalized `host` at the Unix
    /// time `now`.
    pub fn verify_pass(&self, encoded: &[u8], host: &str, now: Duration) -> Option<WakePass> {
        if encoded.len() != ENCODED_PASS_BYTES {
            return None;
        }
        let mut decoded = [0; PASS_BYTES];
        BASE64_URL_SAFE_NO_PAD.decode_slice(encoded, &mut decoded).ok()?;
        let (payload @ [kind, issued_at @ ..], tag) =
            decoded.split_first_chunk::<PAYLOAD_BYTES>()?;
        let kinds = [PassKind::Provisional, PassKind::Browser, PassKind::Click];
        let kind = *kinds.get(usize::from(*kind))?;
        // The issuing node's clock may be ahead.
        let age = now.saturating_sub(Duration::from_secs(u64::from_be_bytes(*issued_at)));
        let is_signed_by =
            |key: &SigningKey| key.start_mac(payload, host).verify_truncated_left(tag).is_ok();
        (age < kind.get_lifetime() && self.keys.load().iter().any(is_signed_by))
            .then_some(WakePass { kind, age })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "wiki.test";

    fn get_day(day: u64) -> Duration {
        Duration::from_secs((20_000 + day) * 86_400)
    }

    /// Issues a pass of `kind` on day 0, and verifies it on `day`.
    fn verify_on_day(kind: PassKind, day: u64) -> Option<WakePass> {
        let signer = PassSigner::new(SigningKey::generate());
        signer.verify_pass(signer.sign_pass(kind, HOST, get_day(0)).as_bytes(), HOST, get_day(day))
    }

    #[test]
    fn pass_is_renewed_after_15_days_and_expires_after_30() {
        let needs_renewal =
            |day| verify_on_day(PassKind::Click, day).map(|pass| pass.needs_renewal());
        assert_eq!(
            [14, 15, 29, 30].map(needs_renewal),
            [Some(false), Some(true), Some(true), None]
        );
    }

    #[test]
    fn provisional_pass_expires_after_a_day_and_is_never_renewed() {
        assert_eq!(verify_on_day(PassKind::Provisional, 0).unwrap().kind, PassKind::Provisional);
        assert_eq!(verify_on_day(PassKind::Provisional, 1), None);
        assert!(!WakePass { kind: PassKind::Provisional, age: get_day(0) }.needs_renewal());
    }

    #[test]
    fn pass_is_invalid_for_another_host() {
        let signer = PassSigner::new(SigningKey::generate());
        let pass = signer.sign_pass(PassKind::Browser, HOST, get_day(0));
        assert_eq!(signer.verify_pass(pass.as_bytes(), "other.test", get_day(0)), None);
    }

    #[test]
    fn changing_any_character_invalidates_a_pass() {
        let signer = PassSigner::new(SigningKey::generate());
        let pass = signer.sign_pass(PassKind::Provisional, HOST, get_day(0)).into_bytes();
        for index in 0..pass.len() {
            for byte in (0..=u8::MAX).filter(|&byte| byte != pass[index]) {
                let mut forged = pass.clone();
                forged[index] = byte;
                assert_eq!(signer.verify_pass(&forged, HOST, get_day(0)), None, "{index} {byte}");
            }
        }
    }

    #[test]
    fn only_the_current_and_the_previous_key_are_accepted() {
        let signer = PassSigner::new(SigningKey::generate());
        let pass = signer.sign_pass(PassKind::Browser, HOST, get_day(0));
        signer.rotate_key(SigningKey::generate());
        signer.rotate_key(signer.get_current_key());
        assert!(signer.verify_pass(pass.as_bytes(), HOST, get_day(0)).is_some());
        signer.rotate_key(SigningKey::generate());
        assert_eq!(signer.verify_pass(pass.as_bytes(), HOST, get_day(0)), None);
    }
}
