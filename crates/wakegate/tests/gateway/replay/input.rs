//! Encodings, wrappers, ordering and skipped lines.

use std::fs::File;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use super::*;

#[test]
fn report_is_independent_of_line_endings_and_compression() {
    let log = build_sample_lines().concat();
    let expected = replay_log(&build_config(), &log);
    for variant in [
        log.replace('\n', "\r\n"),
        format!("\u{feff}{log}"),
        log.replace('\n', "\n\n \n"),
        log.trim().into(),
    ] {
        assert_eq!(replay_log(&build_config(), &variant), expected, "{variant}");
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(log.as_bytes()).unwrap();
    assert_eq!(replay_log(&build_config(), encoder.finish().unwrap()), expected);
}

#[test]
fn wrapped_log_gives_the_report_and_suggestion_of_the_bare_log() {
    let replay_wrapped = |wrap: fn(&str) -> String| {
        let log: String = build_sample_lines().iter().map(|line| wrap(line)).collect();
        run_replay(&write_inputs(&build_config(), log), "log --suggest")
    };
    let expected = replay_wrapped(|line| line.into());
    assert_eq!(replay_wrapped(|line| format!("web-1  | {line}")), expected);
    assert_eq!(replay_wrapped(|line| format!("May 17 10:00:00 host nginx[1]: {line}")), expected);
    assert_eq!(replay_wrapped(|line| format!("2015-05-17T10:00:00Z stdout F {line}")), expected);
    assert_eq!(replay_wrapped(|line| format!("{}\n", json!({ "log": line }))), expected);
}

#[test]
fn report_is_independent_of_the_order_of_lines_and_files() {
    let mut lines: Vec<_> = (0..2000).map(|index| build_line(index / 5, index * 10, "-")).collect();
    let directory = write_inputs(&build_config(), lines.concat());
    let expected = run_replay(&directory, "log");
    let (older, newer) = lines.split_at(1000);
    directory.write("older", older.concat());
    directory.write("newer", newer.concat());
    assert_eq!(run_replay(&directory, "newer older"), expected);

    directory.write("joined", [newer, older].concat().concat());
    assert_eq!(run_replay(&directory, "joined"), expected);
    let mut command = directory.build_command("replay -c w.toml --json -");
    let output = command.stdin(File::open(directory.get_path("joined")).unwrap()).output().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap(), expected);

    let mut file_names = String::new();
    for (index, chunk) in lines.chunks(10).rev().enumerate() {
        directory.write(&format!("log.{index}"), chunk.concat());
        file_names += &format!(" log.{index}");
    }
    assert_eq!(run_replay(&directory, &file_names), expected);

    lines.reverse();
    assert_eq!(replay_log(&build_config(), lines.concat()), expected);
}

#[test]
fn rotated_file_with_no_request_is_skipped() {
    let directory = write_inputs(&build_config(), build_sample_lines().concat());
    let timeout_line = "10.0.0.9 - - [17/May/2015:09:00:00 +0000] \"-\" 408 0 \"-\" \"-\"\n";
    directory.write("log.1", timeout_line.repeat(100));
    directory.write("log.2", "");
    directory.write("log.3", "10.0.0.9 - - [17/May");
    let report = run_replay(&directory, "log log.1 log.2 log.3");
    assert_eq!(get_counts(&report), [5, 101, 4, 1, 2]);
    assert_eq!(report["non_requests"], 100);
    assert_eq!(report["unreadable"], json!(["log.3:1: 10.0.0.9 - - [17/May"]));
}

#[test]
fn unreadable_and_oversized_lines_are_counted() {
    let log = format!("{}junk\n{}\n{{}}\n", build_sample_lines().concat(), "x".repeat(3 << 20));
    let report = replay_log(&build_config(), log);
    assert_eq!(get_counts(&report), [5, 3, 4, 1, 2]);
    assert_eq!(report["unreadable"][0], "log:6: junk");
}

#[test]
fn log_in_an_unknown_format_is_an_error() {
    let error = get_replay_error("May 17 sshd: hello\n");
    assert!(error.contains("May 17 sshd: hello") && error.contains("--pattern"), "{error}");
    let error = get_replay_error(&build_sample_lines().concat().replace('\n', "\r"));
    assert!(error.contains("lines that end in LF or CRLF"), "{error}");

    let directory = write_inputs(&build_config(), build_sample_lines().concat());
    directory.write("other", "May 17 sshd: hello\n".repeat(500));
    let (exit_code, _, stderr) = directory.run_wakegate("replay -c w.toml log other");
    assert_eq!(exit_code, 1);
    assert!(stderr.contains("no line of other"), "{stderr}");
}
