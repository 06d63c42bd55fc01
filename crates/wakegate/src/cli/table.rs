//! Text formatting for `status` and `replay`. All cell and item text is escaped for the terminal.

use comfy_table::{Table, presets};

use crate::telemetry::{RefusalCount, RefusedClient, escape_control_chars};

const MAX_CELL_CHARS: usize = 60;
/// The number of rows printed from a ranking or a history.
pub const MAX_LISTED_ROWS: usize = 10;

/// Formats `rows` under `title` and `headings`. Returns an empty string if there are no rows.
pub fn format_table<const COLUMN_COUNT: usize>(
    title: &str,
    headings: [&str; COLUMN_COUNT],
    rows: impl IntoIterator<Item = [String; COLUMN_COUNT]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings.map(str::to_uppercase));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| format_cell(&cell))));
    if table.is_empty() { String::new() } else { format!("\n{title}\n{}\n", table.trim_fmt()) }
}

/// Formats one table of refusal `counts` and one of the most refused `clients`.
pub fn format_refusal_tables(counts: &[RefusalCount], clients: &[RefusedClient]) -> String {
    let count_rows = counts.iter().map(|refusal| {
        let suffix = if refusal.dry_run { " (dry run)" } else { "" };
        let rule = refusal.rule.clone().unwrap_or_default();
        [format!("{}{suffix}", refusal.reason), rule, refusal.count.to_string()]
    });
    let client_rows = clients.iter().take(MAX_LISTED_ROWS).map(|entry| {
        [
            format_with_token(&entry.client, entry.token.as_deref()),
            entry.reason.clone(),
            entry.count.to_string(),
        ]
    });
    format_table("Refusals", ["reason", "rule", "count"], count_rows)
        + &format_table("Most refused clients", ["client", "reason", "count"], client_rows)
}

/// Formats `text` with the name of its `token`, if any. The name is first, because a long cell is
/// truncated.
pub fn format_with_token(text: &str, token: Option<&str>) -> String {
    match token {
        Some(token) => format!("[{token}] {text}"),
        None => text.into(),
    }
}

/// Formats `items` under `title`. Returns an empty string if there are no items.
pub fn format_list(title: &str, items: &[String]) -> String {
    let lines: String = items
        .iter()
        .flat_map(|item| item.lines())
        .map(|line| format!(" {}\n", escape_control_chars(line.as_bytes())))
        .collect();
    if lines.is_empty() { lines } else { format!("\n{title}\n{lines}") }
}

fn format_cell(text: &str) -> String {
    let escaped = escape_control_chars(text.as_bytes());
    match escaped.char_indices().nth(MAX_CELL_CHARS) {
        Some((end, _)) => format!("{}…", &escaped[..end]),
        None => escaped,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cell_is_escaped_and_truncated_by_character_count() {
        assert_eq!(format_cell("\u{1b}[31m"), "\\u{1b}[31m");
        assert_eq!(format_cell(&"é".repeat(61)), "é".repeat(60) + "…");
    }
}
