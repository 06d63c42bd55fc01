//! The error of a connection attempt.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::config::ConfigDuration;

/// A failed connection attempt. It is `Clone` because HTTP/2 requests share an attempt.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("failed to resolve host {host}")]
    Resolve { host: String, source: Arc<io::Error> },
    #[error("timed out after {}", ConfigDuration(*.0))]
    Timeout(Duration),
    #[error(transparent)]
    Io(Arc<io::Error>),
}

impl ConnectError {
    /// Whether the upstream address has no listener. A container's name stops resolving when the
    /// container stops, and resolvers differ in whether they report that as a temporary failure.
    pub fn is_not_listening(&self) -> bool {
        match self {
            Self::Resolve { source, .. } => !is_resource_exhaustion(source),
            Self::Timeout(_) => false,
            Self::Io(error) => {
                matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
            }
        }
    }
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

/// Whether `error` means that this process lacks descriptors or memory.
fn is_resource_exhaustion(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
