//! Saves the state file periodically, off the request path.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;

use crate::admission::rate_limit::state_file;
use crate::runtime::clock::SYSTEM_CLOCK;
use crate::state::{ConfigSnapshot, Gateway, WarningTopic};

/// Including the time of a write, a crash loses less than 10 s of state.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// Loads and saves the `state_file` of the current config. Without one, it does nothing.
#[derive(Clone)]
pub struct StateFileWriter {
    gateway: Gateway,
    /// Locked during each write.
    last_save: Arc<Mutex<Option<SaveRecord>>>,
}

struct SaveRecord {
    path: PathBuf,
    /// The total of admitted and refused requests at the time of the save, or `None` if the file
    /// has been loaded but not saved yet.
    request_count: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SaveMode {
    Always,
    /// Skip the write if there has been no request since the last one.
    IfChanged,
}

impl StateFileWriter {
    /// Loads the file, saves it immediately to detect an unwritable path, and spawns the periodic
    /// task. A fault of the disk, such as a lack of space, is only a warning.
    pub async fn start(gateway: Gateway) -> anyhow::Result<Self> {
        let writer = Self { gateway, last_save: Arc::default() };
        match writer.try_save(SaveMode::Always).await {
            Err(error) if is_invalid_path(&error) => return Err(error),
            result => writer.report_result(result),
        }
        let periodic_writer = writer.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SAVE_INTERVAL).await;
                periodic_writer.save_and_report(SaveMode::IfChanged).await;
            }
        });
        Ok(writer)
    }

    /// Saves the file even if it is up to date, and logs any error.
    pub async fn save_now(&self) {
        self.save_and_report(SaveMode::Always).await;
    }

    async fn save_and_report(&self, mode: SaveMode) {
        self.report_result(self.try_save(mode).await);
    }

    /// Logs the error of a save, and sets or clears its warning in status.
    fn report_result(&self, result: anyhow::Result<()>) {
        let warning = result.err().map(|error| format!("{error:#}"));
        if let Some(warning) = &warning {
            tracing::error!("{warning}");
        }
        self.gateway.load_snapshot().shared.set_warning(WarningTopic::StateFileSave, warning);
    }

    async fn try_save(&self, mode: SaveMode) -> anyhow::Result<()> {
        let snapshot = self.gateway.load_snapshot();
        let Some(path) = snapshot.config.state_file.clone() else { return Ok(()) };
        let writer = self.clone();
        tokio::task::spawn_blocking(move || {
            writer
                .save_blocking(&snapshot, &path, mode)
                .with_context(|| format!("cannot use the state file {}", path.display()))
        })
        .await?
    }

    /// Saves the tables of `snapshot` to `path`. A file that has not been loaded yet, as after a
    /// reload that changes `state_file`, is loaded first so that its contents are not lost.
    fn save_blocking(
        &self,
        snapshot: &ConfigSnapshot,
        path: &Path,
        mode: SaveMode,
    ) -> io::Result<()> {
        let mut last_save = self.last_save.lock();
        let shared = &snapshot.shared;
        let tables = &snapshot.admission.tables;
        let totals = shared.metrics.get_totals();
        let request_count = totals.admitted + totals.refused;
        match &*last_save {
            Some(record) if record.path == path => {
                // An in-flight request has consumed tokens, but is not in the totals yet.
                let is_changed = record.request_count != Some(request_count)
                    || shared.concurrency.public.get_in_flight_count() > 0;
                if mode == SaveMode::IfChanged && !is_changed {
                    return Ok(());
                }
            }
            _ => {
                if let Some(warning) = state_file::load_state(path, tables, &SYSTEM_CLOCK)? {
                    tracing::warn!("{warning}");
                    shared.set_warning(WarningTopic::StateFileLoad, Some(warning));
                }
                *last_save = Some(SaveRecord { path: path.into(), request_count: None });
            }
        }
        state_file::save_state(path, tables, &SYSTEM_CLOCK)?;
        *last_save = Some(SaveRecord { path: path.into(), request_count: Some(request_count) });
        Ok(())
    }
}

/// Whether `error` shows that `state_file` is misconfigured, so that no retry can succeed.
fn is_invalid_path(error: &anyhow::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.downcast_ref().map(io::Error::kind),
        Some(
            NotFound
                | NotADirectory
                | IsADirectory
                | InvalidFilename
                | PermissionDenied
                | ReadOnlyFilesystem
        )
    )
}
