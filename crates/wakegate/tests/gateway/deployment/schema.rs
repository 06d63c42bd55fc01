//! `deploy/wakegate.schema.json`, applied by an independent validator.

use std::process::Command;

use crate::docs::{get_repository_path, iter_code_blocks, list_doc_pages, read_repository_file};
use crate::fixture::*;

const FUNCTION: &str = "[[function]]\nname = 'app'\nupstream = 'http://127.0.0.1:1'\n";

/// Returns whether the schema accepts each of the TOML documents `configs`, and the validator's errors.
fn validate_configs(configs: &[String]) -> (Vec<bool>, String) {
    let directory = TestDirectory::new();
    let mut command = Command::new("/usr/bin/jsonschema");
    for (index, config) in configs.iter().enumerate() {
        let document: toml::Table = toml::from_str(config).unwrap();
        directory.write(&format!("{index}.json"), serde_json::to_vec(&document).unwrap());
        command.arg(format!("--instance={index}.json"));
    }
    command.arg("--output=pretty").arg(get_repository_path("deploy/wakegate.schema.json"));
    let (_, stdout, stderr) =
        decode_output(command.current_dir(directory.get_root()).output().unwrap());
    let is_accepted = |index| stdout.contains(&format!("[SUCCESS]===({index}.json)"));
    ((0..configs.len()).map(is_accepted).collect(), stderr)
}

#[test]
#[ignore = "needs python3-jsonschema"]
fn schema_accepts_every_documented_config() {
    let mut configs = Vec::new();
    for page in list_doc_pages() {
        for (language, code) in iter_code_blocks(&read_repository_file(&page)) {
            if language == "toml" && !code.contains("[dependencies]") {
                configs.push(code.to_owned());
            }
        }
    }
    let (results, errors) = validate_configs(&configs);
    assert!(results.len() > 10 && !results.contains(&false), "{errors}");
}

#[test]
#[ignore = "needs python3-jsonschema"]
fn schema_and_gateway_agree_on_enums_bounds_and_patterns() {
    // A template, a valid value and an invalid value.
    let cases = [
        ("workers = VALUE", "1", "0"),
        ("workers = VALUE", "1024", "1025"),
        ("clients.ipv6_prefix = VALUE", "128", "129"),
        ("clients.rate_headers = VALUE", "'all'", "'some'"),
        ("limits.key = VALUE", "'function'", "'user'"),
        ("limits.burst = VALUE", "1", "-1"),
        ("timeouts.header = VALUE", "'5s'", "'soon'"),
        ("FUNCTION protocol = VALUE", "'http2'", "'h2'"),
        ("FUNCTION wake_on = VALUE", "'click'", "'human'"),
        ("FUNCTION upstream_host = VALUE", "'a.test:80'", "'http://a.test'"),
        ("FUNCTION VALUE = '1m'", "idle_timeout", "idle_timout"),
        ("[[function]]\nname = 'a'\nupstream = VALUE", "'http://a/b'", "'http://a/b?c'"),
        ("[[function]]\nname = 'a'\ncommand = VALUE", "['true']", "[]"),
    ];
    let mut configs = Vec::new();
    for (template, valid_value, invalid_value) in cases {
        let template = template.replace("FUNCTION", FUNCTION);
        configs.extend([valid_value, invalid_value].map(|value| template.replace("VALUE", value)));
    }
    let directory = TestDirectory::new();
    let (results, _) = validate_configs(&configs);
    for (index, config) in configs.iter().enumerate() {
        let expected = index % 2 == 0;
        assert_eq!(results[index], expected, "schema: {config}");
        directory.write("w.toml", config);
        assert_eq!(directory.run_wakegate("check -c w.toml").0 == 0, expected, "check: {config}");
    }
}
