//! The process's soft `RLIMIT_NOFILE`, before and after it is raised.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_DESCRIPTOR_LIMIT: u64 = 1 << 20;

/// Read before the first change of the limit, whichever caller comes first.
static ORIGINAL_LIMIT: LazyLock<Rlimit> = LazyLock::new(|| getrlimit(Resource::Nofile));

/// Returns the soft limit with which the process was started. `u64::MAX` means unlimited.
pub fn get_original_descriptor_limit() -> u64 {
    ORIGINAL_LIMIT.current.unwrap_or(u64::MAX)
}

/// Raises the soft limit to the hard limit, and returns the limit in effect.
pub fn raise_descriptor_limit() -> u32 {
    let Rlimit { current, maximum } = *ORIGINAL_LIMIT;
    let clamp_limit = |limit: Option<u64>| limit.unwrap_or(u64::MAX).min(MAX_DESCRIPTOR_LIMIT);
    let desired = clamp_limit(maximum);
    match setrlimit(Resource::Nofile, Rlimit { current: Some(desired), maximum }) {
        Ok(()) => desired as u32,
        Err(_) => clamp_limit(current) as u32,
    }
}
