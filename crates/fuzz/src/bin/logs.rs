//! Replaying any log either fails with an error or counts each request exactly once.
#![no_main]

use std::sync::LazyLock;

use tempfile::NamedTempFile;
use wakegate::config::Config;
use wakegate::replay::{LogSet, ParseOptions, replay_logs};

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/config/whole.toml");
    Config::load(file.as_ref(), |_| {}).expect("the seed config is valid")
});

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let log_file = NamedTempFile::new().expect("failed to create a temporary file");
    std::fs::write(&log_file, text).expect("failed to write the temporary file");
    let log_paths = [log_file.path().into()];
    let progress = indicatif::ProgressBar::hidden();
    let logs = LogSet { paths: &log_paths, options: &ParseOptions::default(), progress: &progress };
    if let Ok(report) = replay_logs(CONFIG.clone(), &logs, true) {
        assert_eq!(report.requests, report.admitted + report.refused);
    }
});
