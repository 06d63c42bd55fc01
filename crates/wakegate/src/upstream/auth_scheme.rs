//! Detection of authentication schemes that authenticate a connection and not a request.

use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue};

use crate::http_util::headers::split_header_tokens;

/// Matched as case-insensitive prefixes: a false positive only prevents connection sharing.
const CONNECTION_BOUND_SCHEMES: [&[u8]; 3] = [b"NTLM", b"Negotiate", b"Kerberos"];
/// The base64 prefixes of the first token of a handshake: an NTLM `NEGOTIATE_MESSAGE`, and a
/// GSS-API `InitialContextToken`, whose tag is 0x60.
const INITIAL_TOKEN_PREFIXES: [&[u8]; 2] = [b"TlRMTVNTUAAB", b"Y"];

/// The connection-bound credentials of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credentials {
    Absent,
    /// They start a handshake, which any connection can carry.
    Initial,
    /// They may answer a challenge, which only the connection that issued it can verify.
    Continuation,
}

impl Credentials {
    /// Classifies the `Authorization` fields of `headers`.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        match headers.get_all(AUTHORIZATION).iter().flat_map(iter_tokens).next() {
            None => Self::Absent,
            Some(token) if is_initial_token(token) => Self::Initial,
            Some(_) => Self::Continuation,
        }
    }
}

/// The connection-bound challenge of a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Challenge {
    Absent,
    /// It only offers a scheme.
    WithoutToken,
    /// It is a step of a handshake.
    WithToken,
}

impl Challenge {
    /// Classifies the `WWW-Authenticate` fields of `headers`.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let tokens = headers.get_all(WWW_AUTHENTICATE).iter().flat_map(iter_tokens);
        let challenges =
            tokens.map(|token| if token.is_empty() { Self::WithoutToken } else { Self::WithToken });
        challenges.max().unwrap_or(Self::Absent)
    }
}

/// Yields the token, which may be empty, of each connection-bound scheme in the list `value`.
fn iter_tokens(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    split_header_tokens(value).filter_map(|item| {
        CONNECTION_BOUND_SCHEMES.iter().find_map(|scheme| {
            let (prefix, token) = item.split_at_checked(scheme.len())?;
            prefix.eq_ignore_ascii_case(scheme).then(|| token.trim_ascii())
        })
    })
}

fn is_initial_token(token: &[u8]) -> bool {
    INITIAL_TOKEN_PREFIXES.iter().any(|prefix| token.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use http::HeaderName;

    use super::*;

    fn build_headers(name: HeaderName, values: &[&'static str]) -> HeaderMap {
        values.iter().map(|value| (name.clone(), HeaderValue::from_static(value))).collect()
    }

    #[test]
    fn credentials_are_classified_by_scheme_and_token() {
        for (values, expected) in [
            (&[][..], Credentials::Absent),
            (&["Basic TlRMTQ=="], Credentials::Absent),
            (&["Bearer NTLM"], Credentials::Absent),
            (&["NTLM TlRMTVNTUAABAAAA"], Credentials::Initial),
            (&["negotiate\tYIIG"], Credentials::Initial),
            (&["ntlm TlRMTVNTUAADAAAA"], Credentials::Continuation),
            (&["Basic eA==", "KERBEROS oYIC"], Credentials::Continuation),
            (&["Basic eA==, Negotiate oYIC"], Credentials::Continuation),
        ] {
            let headers = build_headers(AUTHORIZATION, values);
            assert_eq!(Credentials::from_headers(&headers), expected, "{values:?}");
        }
    }

    #[test]
    fn challenges_are_found_in_any_field_and_list_position() {
        for (values, expected) in [
            (&["Basic realm=\"NTLM\""][..], Challenge::Absent),
            (&["Basic realm=\"a\", nTLM"], Challenge::WithoutToken),
            (&["Negotiate", "NTLM TlRMTVNTUAAC"], Challenge::WithToken),
        ] {
            let headers = build_headers(WWW_AUTHENTICATE, values);
            assert_eq!(Challenge::from_headers(&headers), expected, "{values:?}");
        }
    }
}
