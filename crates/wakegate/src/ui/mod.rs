//! The status page and the replay report. Each is one self-contained HTML document.
//!
//! Their scripts insert JSON values with `textContent` only, so a path or a user agent is never
//! parsed as markup.

/// Expands to a document titled `$title`, with the stylesheet and the file `$script` inlined.
macro_rules! build_page {
    ($title:literal, $script:literal) => {
        concat!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
            "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
            "<link rel=\"icon\" href=\"data:,\">\n<title>", $title, "</title>\n<style>\n",
            include_str!("page.css"),
            "</style>\n<main><noscript>This page needs JavaScript.</noscript></main>\n<script type=\"module\">\n",
            include_str!("draw.js"),
            include_str!($script),
            "</script>\n",
        )
    };
}

/// The status page. Its script polls `/status.json`.
pub const STATUS_PAGE: &str = build_page!("wakegate", "status.js");

/// Renders the replay report page, with `report` embedded as JSON.
pub fn render_report_page(report: &impl serde::Serialize) -> serde_json::Result<String> {
    // Escaping `<` prevents a value from closing the script element.
    let json = serde_json::to_string(report)?.replace('<', "\\u003c");
    let page = build_page!("wakegate replay", "report.js");
    Ok(format!("{page}<script type=\"application/json\" id=\"data\">{json}</script>\n"))
}
