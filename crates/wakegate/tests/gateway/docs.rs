//! Consistency of the manual and the files in `deploy/` with the program.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::fixture::*;

pub fn get_repository_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(relative_path)
}

pub fn read_repository_file(relative_path: &str) -> String {
    std::fs::read_to_string(get_repository_path(relative_path)).unwrap()
}

/// Yields the language and the content of each fenced code block in `markdown`.
pub fn iter_code_blocks(markdown: &str) -> impl Iterator<Item = (&str, &str)> {
    markdown.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

/// The paths of all manual pages, relative to the repository root.
pub fn list_doc_pages() -> Vec<String> {
    let entries = std::fs::read_dir(get_repository_path("docs")).unwrap();
    let paths = entries.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let root_pages = ["README.md".into(), "ARCHITECTURE.md".into()];
    paths.filter(|path| path.ends_with(".md")).chain(root_pages).collect()
}

/// Returns the first code block in `docs/{page}` that starts with `prefix`.
pub fn find_doc_example(page: &str, prefix: &str) -> String {
    let markdown = read_repository_file(&format!("docs/{page}"));
    let (_, code) = iter_code_blocks(&markdown).find(|(_, code)| code.starts_with(prefix)).unwrap();
    code.into()
}

#[test]
fn documented_configs_are_valid() {
    let directory = TestDirectory::new();
    Certificate::write(&directory, "site", "localhost");
    let mut config_count = 0;
    for page in list_doc_pages() {
        for (language, code) in iter_code_blocks(&read_repository_file(&page)) {
            if language != "toml" || code.contains("[dependencies]") {
                continue;
            }
            directory.write("w.toml", code);
            let (exit_code, _, stderr) = directory.run_wakegate("check -c w.toml");
            assert_eq!(exit_code, 0, "{page}:\n{code}\n{stderr}");
            config_count += 1;
        }
    }
    assert!(config_count > 10);
}

#[test]
fn relative_link_targets_exist() {
    for page in list_doc_pages() {
        let markdown = read_repository_file(&page);
        let links = markdown.split("](").skip(1);
        let targets = links.map(|link| link.split([')', '#']).next().unwrap());
        for target in targets.filter(|target| !target.starts_with("https://")) {
            let path = get_repository_path(&page).parent().unwrap().join(target);
            assert!(path.exists(), "{page}: {target}");
        }
    }
}

#[test]
fn every_config_key_is_documented() {
    let schema: Value =
        serde_json::from_str(&read_repository_file("deploy/wakegate.schema.json")).unwrap();
    let manual = read_repository_file("docs/configuration.md");
    let definitions = schema["$defs"].as_object().unwrap().values().chain([&schema]);
    for properties in definitions.filter_map(|definition| definition["properties"].as_object()) {
        for key in properties.keys() {
            let spellings = [format!("`{key}`"), format!("[{key}]"), format!("{key} =")];
            assert!(spellings.iter().any(|spelling| manual.contains(spelling)), "{key}");
        }
    }
}

#[test]
fn every_refusal_kind_is_documented() {
    let manual = read_repository_file("docs/refusals.md");
    for kind in wakegate_limit::RefusalKind::ALL {
        let row_prefix = format!("| `{}` | {}", kind.name(), kind.status().as_u16());
        assert!(manual.contains(&row_prefix), "{kind:?}");
    }
}

#[test]
fn every_metric_is_documented() {
    let gateway = Gateway::start(&format!(
        "access_log = 'log'\nstore.url = 'redis://127.0.0.1:{}'{}",
        find_free_port(),
        build_command_config("", "")
    ));
    let manual = read_repository_file("docs/observability.md");
    let metrics = gateway.send_admin_request("/metrics");
    let lines = metrics.get_text().lines();
    let families: Vec<_> =
        lines.filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    assert!(families.len() > 10);
    for family in families {
        assert!(manual.contains(family), "{family}");
    }
}

#[test]
fn generated_schema_and_completions_are_up_to_date() {
    for (file, arguments) in [
        ("wakegate.schema.json", "schema"),
        ("completions/wakegate.bash", "completions bash"),
        ("completions/_wakegate", "completions zsh"),
        ("completions/wakegate.fish", "completions fish"),
    ] {
        let (_, generated, _) = TestDirectory::new().run_wakegate(arguments);
        let committed = read_repository_file(&format!("deploy/{file}"));
        assert!(generated == committed, "run: wakegate {arguments} > deploy/{file}");
    }
}
