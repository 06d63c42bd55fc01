//! `wakegate replay`: argument handling, progress and report formatting.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::args::ReplayArgs;
use super::table::{
    MAX_LISTED_ROWS, format_list, format_refusal_tables, format_table, format_with_token,
};
use crate::config::ConfigErrors;
use crate::replay::{LogSet, ParseOptions, Report, replay_logs};
use crate::ui::render_report_page;

/// Replays `args.logs`, writes the page to `args.html` if set, and returns the report to print.
pub fn run_replay(args: &ReplayArgs) -> anyhow::Result<String> {
    let config = args.config.load_config()?;
    if let Some(path) = &args.html {
        validate_html_path(path)?;
    }
    let options = ParseOptions {
        pattern: args.pattern.clone(),
        caddy_duration_unit: args.caddy_duration_unit,
    };
    let progress = build_progress_bar(&args.logs)?;
    let logs = LogSet { paths: &args.logs, options: &options, progress: &progress };
    let report = replay_logs(config, &logs, args.suggest)?;
    if let Some(path) = &args.html {
        std::fs::write(path, render_report_page(&report)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if args.json {
        return Ok(serde_json::to_string_pretty(&report)? + "\n");
    }
    Ok(format_report(&report) + &format_suggestion(&report))
}

/// Prevents `--html a.log b.log`, where the flag is mistaken for a boolean, from overwriting a log.
fn validate_html_path(path: &Path) -> Result<(), ConfigErrors> {
    let is_html = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("html"));
    if path.is_file() && !is_html {
        return Err(ConfigErrors::from_message(format!(
            "--html takes the output path, and would replace {}, which is not a .html file",
            path.display()
        )));
    }
    Ok(())
}

/// Builds a bar, or a spinner if the total size of `logs` is unknown. It draws only on a terminal.
fn build_progress_bar(logs: &[PathBuf]) -> anyhow::Result<ProgressBar> {
    let total_bytes: io::Result<u64> = logs.iter().map(|path| Ok(path.metadata()?.len())).sum();
    let (bar, template) = match total_bytes {
        Ok(bytes) => (ProgressBar::new(bytes), "{wide_bar} {bytes}/{total_bytes}, {eta} left"),
        Err(_) => (ProgressBar::no_length(), "{spinner} {bytes}"),
    };
    let style = ProgressStyle::with_template(template)?;
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

fn format_report(report: &Report) -> String {
    let Report { requests, admitted, refused, wakes, hours_awake, from, to, .. } = report;
    let label = get_estimate_label(report.is_estimate);
    let unreadable_count = report.skipped - report.non_requests;
    let function_rows = report.functions.iter().map(|function| {
        [
            function.name.clone(),
            function.requests.to_string(),
            function.wakes.to_string(),
            function.prevented_wakes.to_string(),
            format!("{:.1}", function.hours_awake),
        ]
    });
    let trigger_rows = report.wake_causes.iter().take(MAX_LISTED_ROWS).map(|trigger| {
        let user_agent = format_with_token(&trigger.user_agent, trigger.token.as_deref());
        [trigger.count.to_string(), user_agent, trigger.path.clone()]
    });
    [
        format!("{requests} requests from {from:.0} to {to:.0}\n"),
        format!(
            "{admitted} admitted, {refused} refused; {wakes} wakes, {hours_awake:.1} hours awake{label}\n"
        ),
        format_table("Functions", ["name", "requests", "wakes", "prevented", "hours awake"], function_rows),
        format_table("Wake triggers", ["wakes", "user agent", "example path"], trigger_rows),
        format_refusal_tables(&report.refusals, &report.most_refused),
        format_list(&format!("Unreadable lines: {unreadable_count}"), &report.unreadable),
        format_list("Notes", &report.notes),
    ]
    .concat()
}

fn format_suggestion(report: &Report) -> String {
    let Some(suggestion) = &report.suggestion else { return String::new() };
    let rows = suggestion.idle_timeouts.iter().map(|trial| {
        [trial.idle_timeout.clone(), trial.wakes.to_string(), format!("{:.1}", trial.hours_awake)]
    });
    let title = format!("Suggested idle_timeout: \"{}\"", suggestion.idle_timeout);
    let table = format_table(&title, ["idle timeout", "wakes", "hours awake"], rows);
    let policy_rows = suggestion.wake_policies.iter().map(|trial| {
        [
            format!("\"{}\"{}", trial.wake_on, get_estimate_label(trial.is_estimate)),
            trial.wakes.to_string(),
            trial.prevented_wakes.to_string(),
            format!("{:.1}", trial.hours_awake),
        ]
    });
    let policy_table = format_table(
        "Wake policies",
        ["wake_on", "wakes", "prevented", "hours awake"],
        policy_rows,
    );
    format!(
        "{policy_table}{table}\n# {} of {} clients are never refused by these limits.\n{}",
        suggestion.never_refused, suggestion.clients, suggestion.limits
    )
}

fn get_estimate_label(is_estimate: bool) -> &'static str {
    if is_estimate { " (estimate)" } else { "" }
}
