//! Verifies the token that an `auth` rule requires.

use std::sync::Arc;

use ahash::AHashMap;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use wakegate_limit::internal::BucketKey;
use wakegate_limit::{Refusal, RefusalKind};

use super::rate_limit::hash_stable_key;
use crate::config::Auth;
use crate::http_util::headers::get_single_header;

/// It starts a comment in a `tokens_file`, so no name contains it.
const DUPLICATE_NAME_SEPARATOR: &str = " #";

/// A token that is in a rule's `tokens_file`.
#[derive(Clone, Debug)]
pub struct VerifiedToken {
    /// The key of its buckets and slots under `key = "token"`.
    pub key: BucketKey,
    pub name: Arc<str>,
    /// The number of tokens with `name` in its file, up to and including this one.
    pub name_ordinal: u32,
}

impl VerifiedToken {
    /// `name`, followed by ` #N` if it is the Nth token of that name and N exceeds 1.
    pub fn format_unique_name(&self) -> String {
        match self.name_ordinal {
            1 => self.name.to_string(),
            ordinal => format!("{}{DUPLICATE_NAME_SEPARATOR}{ordinal}", self.name),
        }
    }

    /// The token with `key` for which [`Self::format_unique_name`] gave `unique_name`.
    pub fn from_unique_name(key: BucketKey, unique_name: &str) -> Self {
        let (name, ordinal) =
            unique_name.split_once(DUPLICATE_NAME_SEPARATOR).unwrap_or((unique_name, ""));
        Self { key, name: name.into(), name_ordinal: ordinal.parse().unwrap_or(1) }
    }
}

/// The tokens of one `auth` rule.
pub struct TokenVerifier {
    config: Auth,
    /// Tokens are looked up by digest, so the time of a lookup reveals nothing about their bytes.
    token_by_digest: AHashMap<BucketKey, VerifiedToken>,
}

impl TokenVerifier {
    pub fn new(config: &Auth) -> Self {
        let mut token_by_digest = AHashMap::new();
        let mut count_by_name = AHashMap::new();
        for entry in config.get_tokens() {
            let name = entry.name.clone();
            let count = count_by_name.entry(&entry.name).or_insert(0_u32);
            *count += 1;
            let key = hash_token(entry.token.expose().as_bytes());
            token_by_digest.insert(key, VerifiedToken { key, name, name_ordinal: *count });
        }
        Self { config: config.clone(), token_by_digest }
    }

    /// Fails with `unauthorized` if the token in `headers` is missing or unknown, and with
    /// `bad-request` if its header is repeated.
    pub fn verify_token(&self, headers: &HeaderMap) -> Result<VerifiedToken, Refusal> {
        let header_name = self.config.get_header_name();
        let mut token =
            get_single_header(headers, header_name).map_err(|_| RefusalKind::BadRequest)?;
        if header_name == AUTHORIZATION {
            // With an explicit `header`, the whole value can be the token.
            let whole_value = token.filter(|_| self.config.header.is_some());
            token = token.and_then(strip_bearer_scheme).or(whole_value);
        }
        let key = hash_token(token.ok_or(RefusalKind::Unauthorized)?);
        Ok(self.token_by_digest.get(&key).ok_or(RefusalKind::Unauthorized)?.clone())
    }
}

fn hash_token(token: &[u8]) -> BucketKey {
    hash_stable_key("token", token)
}

fn strip_bearer_scheme(credentials: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = credentials.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii_start())
}
