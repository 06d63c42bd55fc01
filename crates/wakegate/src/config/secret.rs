//! A wrapper that keeps credentials out of `Debug` output.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use subtle::ConstantTimeEq;

/// A value that may contain credentials. `Debug` redacts it, and there is no `Display`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Secret<T = String>(T);

impl<T> Secret<T> {
    /// The plaintext value. Callers must not log it or include it in an error.
    pub fn expose(&self) -> &T {
        &self.0
    }
}

impl Secret {
    /// Whether `candidate` equals the value. The time taken depends only on the lengths.
    pub fn matches(&self, candidate: &[u8]) -> bool {
        self.expose().as_bytes().ct_eq(candidate).into()
    }
}

impl<T> From<T> for Secret<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("[redacted]")
    }
}
