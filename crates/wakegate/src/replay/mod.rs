//! Runs access logs through the gateway's router, admission control, wake policy and scheduler, on
//! the logs' clock.

mod client;
mod input;
mod notes;
mod report;
mod report_builder;
mod sessions;
mod simulation;
mod simulation_set;
mod suggest;

use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use anyhow::bail;

pub use input::{DurationUnit, LinePattern, LogSet, ParseOptions};
pub use report::Report;

use crate::config::Config;
use input::LogRecord;
use simulation_set::SimulationSet;

/// The reader sends a batch when its records occupy this many bytes.
const BATCH_BYTES: usize = 256 << 10;
const MAX_QUEUED_BATCHES: usize = 8;

/// Replays `logs` under `config`. If `suggest` is set, the report also has suggestions.
pub fn replay_logs(config: Config, logs: &LogSet<'_>, suggest: bool) -> anyhow::Result<Report> {
    let config = Arc::new(config);
    let mut simulations = SimulationSet::new(&config, suggest);
    let summary = match run_simulations(&mut simulations, |consume| logs.read_streaming(consume))? {
        Some(summary) => summary,
        None => {
            simulations = SimulationSet::new(&config, suggest);
            run_simulations(&mut simulations, |consume| logs.read_sorted(consume))?
        }
    };
    logs.progress.finish_and_clear();

    let mut report = simulations.build_report();
    if report.requests == 0 {
        bail!(summary.describe_missing_entries());
    }
    report.skipped = summary.unreadable_count + summary.non_request_count;
    report.non_requests = summary.non_request_count;
    report.unreadable = summary.unreadable_samples;
    report.notes.extend(summary.notes);
    if report.non_requests > 0 {
        report.notes.push(format!(
            "{} lines were skipped because they are diagnostics or have no HTTP request",
            report.non_requests
        ));
    }
    Ok(report)
}

/// Runs `read_records` on a second thread, applies the records that it produces to `simulations`,
/// and returns its result.
fn run_simulations<T: Send>(
    simulations: &mut SimulationSet,
    read_records: impl FnOnce(&mut dyn FnMut(LogRecord)) -> T + Send,
) -> T {
    std::thread::scope(|scope| {
        let (sender, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let reader = scope.spawn(move || {
            let mut batch = Vec::new();
            let mut batch_bytes = 0;
            // A send fails only if the simulation has panicked, which the scope propagates.
            let result = read_records(&mut |record| {
                batch_bytes += record.get_memory_size();
                batch.push(record);
                if batch_bytes >= BATCH_BYTES {
                    let next_batch = Vec::with_capacity(batch.len());
                    let _ = sender.send(std::mem::replace(&mut batch, next_batch));
                    batch_bytes = 0;
                }
            });
            let _ = sender.send(batch);
            result
        });
        for batch in receiver {
            simulations.apply_records(batch);
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
