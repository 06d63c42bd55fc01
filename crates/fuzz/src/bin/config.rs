//! Any config file either loads and can be summarized, or yields at least one error.
#![no_main]

use tempfile::NamedTempFile;
use wakegate::config::{Config, collect_warnings, describe_functions, describe_limits};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Skip inputs that could set `listen`, because a host name there causes a DNS lookup.
    if text.contains("listen") || text.contains('\\') {
        return;
    }
    let file = NamedTempFile::new().expect("failed to create a temporary file");
    std::fs::write(&file, text).expect("failed to write the temporary file");
    match Config::load(file.path(), |_| {}) {
        Ok(config) => {
            drop((describe_limits(&config), describe_functions(&config), collect_warnings(&config)))
        }
        Err(errors) => assert!(!errors.0.is_empty()),
    }
});
