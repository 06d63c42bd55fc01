//! The process log, on standard error.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use parking_lot::RwLock;

use super::NonBlockingWriter;

static LOGGED_WARNINGS: RwLock<Vec<&'static str>> = RwLock::new(Vec::new());

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Installs the global subscriber, which drops events less severe than `level`. The caller must
/// flush the returned writer before the process exits.
pub fn init_logging(
    format: LogFormat,
    level: tracing::Level,
) -> io::Result<Arc<NonBlockingWriter>> {
    let writer = NonBlockingWriter::start(Box::new(io::stderr()))?;
    let subscriber = tracing_subscriber::fmt()
        .with_writer(writer.clone())
        .with_target(false)
        .with_max_level(level);
    let use_color = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    match format {
        LogFormat::Text => subscriber.with_ansi(use_color).init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
    Ok(writer)
}

/// Logs `message` on its first occurrence only, and retains it for `/status.json`.
pub fn warn_once(message: &'static str) {
    if LOGGED_WARNINGS.read().contains(&message) {
        return;
    }
    let mut warnings = LOGGED_WARNINGS.write();
    if !warnings.contains(&message) {
        warnings.push(message);
        tracing::warn!("{message}");
    }
}

/// Every message passed to [`warn_once`].
pub fn get_logged_warnings() -> Vec<&'static str> {
    LOGGED_WARNINGS.read().clone()
}
