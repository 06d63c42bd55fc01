//! The kind of a function, parsed from its `command`, `upstream`, `start` and `stop` keys.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Secret, UpstreamAddress};

/// How a function is started, stopped and reached. Every argv has a non-empty program name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A child process of the gateway, which listens on a port that the gateway allocates.
    Command { argv: Vec<String> },
    /// A service at `upstream`, controlled by the short-lived commands `start` and `stop`.
    StartStop { upstream: UpstreamAddress, start: Vec<String>, stop: Vec<String> },
    /// A service at `upstream` that the gateway neither starts nor stops.
    External { upstream: UpstreamAddress },
}

impl Backend {
    /// The configured address, or `None` for a `Command`, whose port is allocated at each start.
    pub fn get_upstream(&self) -> Option<&UpstreamAddress> {
        match self {
            Self::Command { .. } => None,
            Self::StartStop { upstream, .. } | Self::External { upstream } => Some(upstream),
        }
    }

    /// The argv that starts the function, or `None` for an `External` backend.
    pub fn get_start_argv(&self) -> Option<&[String]> {
        match self {
            Self::Command { argv } | Self::StartStop { start: argv, .. } => Some(argv),
            Self::External { .. } => None,
        }
    }
}

/// The process that starts a function. Two functions with equal specs start the same service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaunchSpec {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// Variables added to the inherited environment.
    pub env: Secret<BTreeMap<String, String>>,
    /// The working directory.
    pub directory: PathBuf,
}
