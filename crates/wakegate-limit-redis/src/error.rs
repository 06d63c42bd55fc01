//! The error for invalid settings.

use wakegate_limit::ConfigError;

/// An invalid setting of a store or a limiter. An unreachable store is not an error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The URL violates the contained requirement. It is not quoted, since it can hold a password.
    #[error("the store URL {0}")]
    InvalidUrl(&'static str),
    /// The store's `timeout` is zero.
    #[error("timeout must be above zero, got 0 ns")]
    ZeroTimeout,
    /// A limiter's name is not 1 to 128 ASCII letters, digits and `-_.`.
    #[error("a limiter name must match [A-Za-z0-9._-]{{1,128}}, got {0:?}")]
    InvalidName(String),
    /// A quota or `max_keys` is invalid.
    #[error(transparent)]
    Config(#[from] ConfigError),
}
