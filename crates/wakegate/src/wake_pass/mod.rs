//! The wake pass: a signed cookie that shows that a client is a browser. The gateway stores nothing
//! per visitor. This module does no I/O, and takes the time as an argument.

pub mod cookie;
mod signer;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use signer::{PassSigner, SigningKey};

const DAY: Duration = Duration::from_secs(86_400);

/// How a pass was obtained, in ascending order of what it permits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PassKind {
    /// Set on the response to a navigation while the function was awake.
    Provisional = 0,
    /// Requested by the waiting page under `wake_on = "browser"`.
    Browser = 1,
    /// Requested by the waiting page's button under `wake_on = "click"`.
    Click = 2,
}

/// A pass with a valid signature that has not expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WakePass {
    pub kind: PassKind,
    /// The time since it was issued or last renewed.
    pub age: Duration,
}

impl PassKind {
    /// The name in the access log.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Provisional => "provisional",
            Self::Browser => "browser",
            Self::Click => "click",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Provisional, Self::Browser, Self::Click]
            .into_iter()
            .find(|kind| kind.get_name() == name)
    }

    pub fn get_lifetime(self) -> Duration {
        match self {
            Self::Provisional => DAY,
            Self::Browser | Self::Click => 30 * DAY,
        }
    }
}

impl WakePass {
    /// Whether the next response should carry a new pass of the same kind.
    pub fn needs_renewal(&self) -> bool {
        self.kind != PassKind::Provisional && self.age >= self.kind.get_lifetime() / 2
    }
}
