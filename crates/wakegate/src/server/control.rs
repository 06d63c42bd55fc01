//! The channel through which the running server receives commands.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

/// The server handles each command without waiting, so the channel stays almost empty.
const CHANNEL_CAPACITY: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlCommand {
    /// Load and apply the config again.
    Reload,
    /// Begin a graceful shutdown. During one, skip the wait in progress.
    Shutdown,
}

/// The receiving end. Each source of commands is a task that owns a sender.
pub struct ControlChannel {
    receiver: mpsc::Receiver<ControlCommand>,
}

impl ControlChannel {
    /// Creates a channel on which SIGHUP sends `Reload`, and SIGTERM and SIGINT send `Shutdown`.
    pub fn from_signals() -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel(CHANNEL_CAPACITY);
        for (kind, command) in [
            (SignalKind::hangup(), ControlCommand::Reload),
            (SignalKind::terminate(), ControlCommand::Shutdown),
            (SignalKind::interrupt(), ControlCommand::Shutdown),
        ] {
            tokio::spawn(forward_signal(signal(kind)?, command, sender.clone()));
        }
        Ok(Self { receiver })
    }

    /// Waits for the next command.
    pub async fn receive_command(&mut self) -> ControlCommand {
        self.receiver.recv().await.unwrap_or(ControlCommand::Shutdown)
    }

    /// Waits for the next `Shutdown`, and discards other commands.
    pub async fn wait_for_shutdown(&mut self) {
        while self.receive_command().await != ControlCommand::Shutdown {}
    }
}

/// Sends `command` to `sender` each time that `signal` is delivered.
async fn forward_signal(
    mut signal: Signal,
    command: ControlCommand,
    sender: mpsc::Sender<ControlCommand>,
) {
    while signal.recv().await.is_some() {
        if sender.send(command).await.is_err() {
            return;
        }
    }
}
