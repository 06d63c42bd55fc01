//! `wakegate replay`. The parsers have unit tests; these run the binary.

mod formats;
mod input;
mod live_agreement;
mod report;
mod wake_policy;

use std::net::Ipv4Addr;

use serde_json::Value;

use crate::fixture::*;

const LIMITS: &str = "[limits]\nrate_per_min = 1\nburst = 2\n";
const FUNCTION: &str =
    "[[function]]\nname = 'app'\nroutes = 'app.test'\ncommand = ['touch', 'started']\n";

fn build_config() -> String {
    format!("{LIMITS}{FUNCTION}")
}

/// Builds a combined line from 10.0.0.0 + `client_index`, `offset_secs` after 10:00:00 UTC.
fn build_line(client_index: u32, offset_secs: u32, user_agent: &str) -> String {
    let client = Ipv4Addr::from_bits(10 << 24 | client_index);
    let hour = 10 + offset_secs / 3600;
    let time = format!("{hour}:{:02}:{:02}", offset_secs / 60 % 60, offset_secs % 60);
    format!(
        "{client} - - [17/May/2015:{time} +0000] \"GET /a?b HTTP/1.1\" 200 5 \"-\" \"{user_agent}\"\n"
    )
}

/// Client 1 sends three requests at once, client 2 one an hour later, and client 3 one a minute
/// after that.
fn build_sample_lines() -> Vec<String> {
    [(1, 0), (1, 0), (1, 1), (2, 3600), (3, 3660)]
        .map(|(client_index, offset_secs)| build_line(client_index, offset_secs, "<b>bot"))
        .into()
}

/// Creates a directory with `config` in `w.toml` and `log` in `log`.
fn write_inputs(config: &str, log: impl AsRef<[u8]>) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write("w.toml", config);
    directory.write("log", log);
    directory
}

/// Runs `replay --json` with `arguments` in `directory`, and returns the report.
#[track_caller]
fn run_replay(directory: &TestDirectory, arguments: &str) -> Value {
    let (exit_code, stdout, stderr) =
        directory.run_wakegate(&format!("replay -c w.toml --json {arguments}"));
    assert_eq!(exit_code, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

#[track_caller]
fn replay_log(config: &str, log: impl AsRef<[u8]>) -> Value {
    run_replay(&write_inputs(config, log), "log")
}

/// Asserts that replaying `log` fails, and returns the error message.
#[track_caller]
fn get_replay_error(log: &str) -> String {
    let (exit_code, _, stderr) =
        write_inputs(&build_config(), log).run_wakegate("replay -c w.toml log");
    assert_eq!(exit_code, 1, "{stderr}");
    stderr
}

/// Returns the request, skipped, admitted, refused and wake counts of `report`.
fn get_counts(report: &Value) -> [u64; 5] {
    ["requests", "skipped", "admitted", "refused", "wakes"].map(|key| report[key].as_u64().unwrap())
}

#[track_caller]
fn assert_has_note(report: &Value, expected: &str) {
    assert!(report["notes"].to_string().contains(expected), "{}", report["notes"]);
}
