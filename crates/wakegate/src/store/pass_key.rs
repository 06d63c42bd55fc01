//! Shares the generated key that signs wake passes.

use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;

use super::client::Store;
use crate::config::Secret;

/// Twice the lifetime of a pass. Every call renews it.
const KEY_LIFETIME: Duration = Duration::from_secs(60 * 86_400);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(1);

static GET_OR_SET_SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "redis.call('SET', KEYS[1], ARGV[1], 'NX')
         redis.call('PEXPIRE', KEYS[1], ARGV[2])
         return redis.call('GET', KEYS[1])",
    )
});

impl Store {
    /// Stores `candidate` unless the store already has a key, and returns the stored key. Returns
    /// `None` if the store is unavailable.
    pub async fn get_or_set_pass_key(&self, candidate: &Secret) -> Option<Secret> {
        let mut invocation = GET_OR_SET_SCRIPT.key(format!("{}:pass-key", self.get_key_prefix()));
        invocation.arg(candidate.expose()).arg(KEY_LIFETIME.as_millis() as u64);
        self.invoke_script::<String>(&invocation, SCRIPT_TIMEOUT).await.map(Secret::from)
    }
}
