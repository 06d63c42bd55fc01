//! `wakegate reload`.

use std::path::Path;

use crate::config::ConfigErrors;
use crate::server::{ReloadOutcome, send_reload_request};

/// Reloads the gateway that listens at `control_socket_path`, and returns the text to print. A
/// rejected config is a [`ConfigErrors`].
pub fn reload_gateway(control_socket_path: &Path) -> anyhow::Result<String> {
    match send_reload_request(control_socket_path)? {
        ReloadOutcome::Applied { warning } => {
            if let Some(warning) = warning {
                eprintln!("warning: {warning}");
            }
            Ok("reloaded\n".into())
        }
        ReloadOutcome::Rejected { error } => {
            let message = format!("{error}\nthe previous config remains active");
            Err(ConfigErrors::from_message(message).into())
        }
    }
}
