//! Access control for the admin listener.

use std::net::IpAddr;

use headers::authorization::{Basic, Bearer};
use headers::{Authorization, HeaderMapExt};
use http::{HeaderMap, request::Parts};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::Secret;
use crate::http_util::{path, request_head};

/// Whether the request's host is `localhost` or a loopback address. A listener without a token
/// requires this, to prevent DNS rebinding.
pub(super) fn has_loopback_host(head: &Parts) -> bool {
    let Some(host) = request_head::get_host(head) else { return false };
    let host = path::normalize_host(host);
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// Whether `headers` carry `token` as a bearer token, or as the Basic password of any user. Basic
/// is supported because browsers prompt for it.
pub(super) fn has_valid_token(headers: &HeaderMap, token: &Secret) -> bool {
    if let Some(bearer) = headers.typed_get::<Authorization<Bearer>>() {
        return matches_token(bearer.token(), token);
    }
    let basic = headers.typed_get::<Authorization<Basic>>();
    basic.is_some_and(|basic| matches_token(basic.password(), token))
}

/// Compares in constant time. Hashing first hides the length of `token`, which `ct_eq` does not.
fn matches_token(candidate: &str, token: &Secret) -> bool {
    Sha256::digest(candidate).ct_eq(&Sha256::digest(token.expose())).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_authorized(authorization: &str) -> bool {
        let value =
            http::HeaderValue::from_bytes(authorization.as_bytes()).expect("valid header value");
        let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, value)]);
        has_valid_token(&headers, &Secret::from("s:e".to_owned()))
    }

    #[test]
    fn bearer_token_is_accepted_with_scheme_in_any_case() {
        for value in ["Bearer s:e", "bearer s:e", "BEARER   s:e"] {
            assert!(is_authorized(value), "{value}");
        }
    }

    #[test]
    fn basic_password_is_accepted_with_any_user() {
        // Base64 of ":s:e" and "admin:s:e".
        for value in ["Basic OnM6ZQ==", "basic YWRtaW46czpl", "BASIC   YWRtaW46czpl"] {
            assert!(is_authorized(value), "{value}");
        }
    }

    #[test]
    fn incorrect_or_malformed_credentials_are_rejected() {
        let values = [
            "",
            "s:e",
            "Bearer",
            "Bearer ",
            "Bearer s:",
            "Bearer s:ee",
            "Bearer S:E",
            "Bearer é",
            "Basic",
            "Basic ",
            "Basic s:e",
            "Basic czpl",
            "Digest OnM6ZQ==",
        ];
        for value in values {
            assert!(!is_authorized(value), "{value}");
        }
    }
}
