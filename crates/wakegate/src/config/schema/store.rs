//! `[store]`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::secret::Secret;
use crate::config::values::{ConfigDuration, OnFailure};

/// A Redis or Valkey primary that several gateways share.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["url"]))]
pub struct Store {
    /// A `redis://`, `rediss://`, `redis+sentinel://` or `rediss+sentinel://` URL.
    pub url: Secret,
    /// Prefix of every Redis key.
    pub prefix: String,
    /// Maximum time that a request waits for the store.
    pub timeout: ConfigDuration,
    /// Policy while the store is unavailable: limit on each node separately, or refuse requests.
    pub on_failure: OnFailure,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            url: Secret::default(),
            prefix: "wakegate".into(),
            timeout: ConfigDuration(Duration::from_millis(50)),
            on_failure: OnFailure::Local,
        }
    }
}
