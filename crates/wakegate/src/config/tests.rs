use std::time::Duration;

use serde_json::json;

use super::*;

const FUNCTION: &str =
    "\n[[function]]\nname = 'shop'\nroutes = '/shop'\nupstream = 'http://127.0.0.1:1'\n";

#[track_caller]
fn load_config(text: &str) -> Config {
    Config::from_toml(text, "w.toml", |_| {}).expect("valid config")
}

#[track_caller]
fn collect_errors(text: &str) -> Vec<String> {
    Config::from_toml(text, "w.toml", |_| {}).expect_err(text).get_messages().to_vec()
}

/// Returns `rate_per_min` and the bucket capacity, or `None` if the rate limit is disabled.
fn get_rate_and_burst(limits: &wakegate_limit::Config) -> Option<(u32, u32)> {
    Some((limits.rate_per_min, limits.get_rate()?.get_burst()))
}

fn build_rule_config(rule_keys: &str) -> String {
    format!("{FUNCTION}[[rule]]\nname = 'r'\n{rule_keys}")
}

#[test]
fn default_rate_applies_only_if_rate_and_burst_are_both_unset() {
    for (keys, expected) in [
        ("", Some((3000, 10_000))),
        ("rate_per_min = 60", Some((60, 60))),
        ("burst = 5", Some((1200, 5))),
        ("burst = 0", Some((1200, 1200))),
        ("rate_per_min = 60\nburst = 5", Some((60, 5))),
        ("rate_per_min = 0", None),
    ] {
        let limits = load_config(&format!("[limits]\n{keys}")).limits.to_limit_config();
        assert_eq!(get_rate_and_burst(&limits), expected, "{keys}");
    }
}

#[test]
fn function_rate_overrides_global_rate() {
    for (keys, expected) in [
        ("", Some((60, 5))),
        ("rate_per_min = 600", Some((600, 600))),
        ("burst = 50", Some((60, 50))),
        ("rate_per_min = 0", None),
    ] {
        let config = load_config(&format!(
            "limits = {{ rate_per_min = 60, burst = 5 }}{FUNCTION}limits = {{ {keys} }}"
        ));
        let function = &config.functions[0];
        assert_eq!(get_rate_and_burst(&config.get_function_limits(function)), expected, "{keys}");
        assert_eq!(function.limits.has_rate(), !keys.is_empty());
    }
}

#[test]
fn summary_lists_only_overridden_function_limits() {
    let config =
        load_config(&format!("{FUNCTION}limits = {{ max_body_bytes = 0, max_in_flight = 400 }}"));
    assert_eq!(
        describe_limits(&config)[4..],
        ["function shop body: no limit", "function shop in flight: 400 in total, 100 per client"]
    );
}

#[test]
fn every_combination_of_backend_keys_is_resolved_or_rejected() {
    let keys = ["command = ['a']", "upstream = 'unix:/s'", "start = ['b']", "stop = ['c']"];
    let upstream = UpstreamAddress::Unix("/s".into());
    for key_mask in 0..16 {
        let expected = match key_mask {
            0b0001 => Some(Backend::Command { argv: vec!["a".into()] }),
            0b0010 => Some(Backend::External { upstream: upstream.clone() }),
            0b1110 => Some(Backend::StartStop {
                upstream: upstream.clone(),
                start: vec!["b".into()],
                stop: vec!["c".into()],
            }),
            _ => None,
        };
        let lines: Vec<_> =
            (0..4).filter(|bit| key_mask >> bit & 1 == 1).map(|bit| keys[bit]).collect();
        let text = format!("[[function]]\nname = 'f'\n{}", lines.join("\n"));
        let config = Config::from_toml(&text, "w.toml", |_| {}).ok();
        assert_eq!(
            config.map(|config| config.functions[0].get_backend().clone()),
            expected,
            "{text}"
        );
    }
}

#[test]
fn default_idle_timeout_depends_on_backend() {
    for (keys, expected_seconds, can_sleep) in [
        ("command = ['a']", Some(300), true),
        ("command = ['a']\nidle_timeout = '0s'", None, true),
        ("upstream = 'unix:/s'", None, false),
        ("upstream = 'unix:/s'\nidle_timeout = '1s'", Some(1), true),
    ] {
        let function = &load_config(&format!("[[function]]\nname = 'f'\n{keys}")).functions[0];
        assert_eq!(
            function.get_idle_timeout(),
            expected_seconds.map(Duration::from_secs),
            "{keys}"
        );
        assert_eq!(function.can_sleep(), can_sleep, "{keys}");
    }
}

#[test]
fn errors_name_line_key_and_value() {
    for (text, expected) in [
        ("workers = 0", "w.toml:1: workers must be in 1..=1024, got 0"),
        (
            "\nclients.ipv6_prefix = 129",
            "w.toml:2: clients.ipv6_prefix must be in 1..=128, got 129",
        ),
        ("timeouts.stall = '0s'", "w.toml:1: timeouts.stall must be greater than 0s, got 0s"),
        (
            "max_tunnels = -1",
            "w.toml:1: max_tunnels: expected an integer in 0..=4294967295, got integer `-1`",
        ),
        ("via = 'yes'", "w.toml:1: via: expected a boolean, got a string"),
        ("via = true\nvia = true", "w.toml:2: duplicate key via"),
        (
            "[function]\nname = 'f'",
            "w.toml:1: function: expected an array of tables, got a table: write [[...]] instead of [...]",
        ),
        ("[[function]]\ncommand = ['a']", "w.toml:1: function.name is required"),
    ] {
        assert_eq!(collect_errors(text), [expected]);
    }
}

#[test]
fn inconsistent_settings_are_rejected() {
    for (text, expected) in [
        (format!("{FUNCTION}{}", FUNCTION.replace("'shop'", "'b'")), "already routed to `shop`"),
        (format!("{FUNCTION}command = ['true']"), "mutually exclusive with `command`"),
        (format!("{FUNCTION}start = ['true']"), "function.start requires `stop`"),
        (format!("{FUNCTION}env.A = 'b'"), "function.env requires `command` or `start`"),
        (format!("{FUNCTION}workers = 1"), "at the top level"),
        ("listen = []".into(), "listen must not be empty"),
        ("internal_listen = '0.0.0.0:1'".into(), "must be a loopback address"),
        ("admin.listen = '0.0.0.0:1'".into(), "unless `token` is set"),
        ("admin.listen = '127.0.0.1:8080'".into(), "127.0.0.1:8080 is already in `listen`"),
        ("clients.proxy_protocol = true".into(), "requires a non-empty `trusted_proxies`"),
        (build_rule_config(""), "rule `r` has no effect"),
        (build_rule_config("deny = true\npath = '/shop'"), "belongs in `match`"),
        (build_rule_config("deny = true\nrate = '1/s'"), "rule.deny cannot be combined"),
        (build_rule_config("deny = true\nmatch.function = 'shopp'"), "Did you mean `shop`?"),
        (build_rule_config("wake = false\nmatch.function = 'shop'"), "always awake"),
        (build_rule_config("wake = false\nasleep.status = 101"), "200..=599, got 101"),
        (build_rule_config("wake = false\nasleep.headers.Content-Length = '1'"), "framing header"),
        (build_rule_config("deny = true\n[[rule]]\nname = 'r'\ndeny = true"), "duplicate `r`"),
    ] {
        let errors = collect_errors(&text);
        assert!(errors.len() == 1 && errors[0].contains(expected), "{expected}: {errors:?}");
    }
}

#[test]
fn unreachable_rules_are_rejected() {
    for (keys, reason) in [
        ("match.path = '/other'", "overlaps no route of the matched functions"),
        ("match.methods = []", "is empty"),
        ("match.not_clients = ['0.0.0.0/0', '::/0']", "excludes every client"),
        ("match.clients = '10.0.0.1'\n[clients]\nexempt = '10.0.0.0/8'", "only exempt clients"),
        ("[[rule]]\nname = 'all'\ndeny = true", "is shadowed by deny rule `all`"),
    ] {
        let errors = collect_errors(&build_rule_config(&format!("rate = '1/s'\n{keys}")));
        assert!(
            errors[0].ends_with(&format!("{reason}, so rule `r` is unreachable")),
            "{errors:?}"
        );
    }
}

#[test]
fn invalid_value_causes_no_secondary_error() {
    let errors = collect_errors(
        "workers = 0\n[[function]]\nname = 'f'\nupstream = 'ftp://a'\n[[rule]]\nname = '!'",
    );
    let locations: Vec<_> = errors.iter().filter_map(|error| error.split(' ').next()).collect();
    assert_eq!(locations, ["w.toml:1:", "w.toml:4:", "w.toml:6:"], "{errors:?}");
}

#[test]
fn error_count_is_limited() {
    let text: String = (0..200).map(|index| format!("key{index} = 1\n")).collect();
    assert_eq!(collect_errors(&text).len(), 50);
}

#[test]
fn debug_output_omits_secrets() {
    let config = load_config(
        "admin = { listen = '127.0.0.1:0', token = 'hunter2' }
        store.url = 'redis://:hunter2@127.0.0.1'
        function = [{ name = 'f', command = ['a'], env.PASSWORD = 'hunter2' }]",
    );
    let output = format!("{config:?} {:?}", config.functions[0].get_launch_spec());
    assert!(!output.contains("hunter2"), "{output}");
    assert_eq!(output.matches("[redacted]").count(), 4);
}

#[test]
fn errors_omit_secrets() {
    for text in [
        "store.url = 'http://:424242@localhost'",
        "store = 'redis://:424242@localhost'",
        "admin = { listen = '127.0.0.1:0', token = 424242 }",
        "admin = { listen = '127.0.0.1:0', token = '424242 ' }",
        "admin.token = 424242abc",
        "function = [{ name = 'f', command = ['a'], env.PIN = 424242 }]",
        "function = [{ name = 'f', command = ['a'], env = 'PIN=424242' }]",
        "function = [{ name = 'f', upstream = 'http://user:424242@localhost' }]",
    ] {
        let errors = collect_errors(text).join("\n");
        assert!(!errors.contains("424242"), "{errors}");
    }
}

#[test]
fn ineffective_rate_warning_uses_function_limits() {
    let other_function = "[[function]]\nname = 'b'\ncommand = ['a']";
    for (global_rate, function_keys, expected_source) in [
        (10, "", Some("[limits]")),
        (10, "limits.rate_per_min = 1000", None),
        (10, "limits.rate_per_min = 0", None),
        (1000, "limits.rate_per_min = 10", Some("`limits` of `shop`")),
        (60, &format!("limits.rate_per_min = 60\n{other_function}"), None),
    ] {
        let text = format!(
            "limits.rate_per_min = {global_rate}{FUNCTION}{function_keys}\n[[rule]]\nname = 'r'\nrate = '100/min'"
        );
        let expected = expected_source.map(|source| {
            format!("rule `r`: `rate` never refuses: {source} is more restrictive, and a rule cannot raise it")
        });
        assert_eq!(collect_warnings(&load_config(&text)), expected.as_slice(), "{text}");
    }
}

#[test]
fn drainable_bucket_warning_uses_function_limits() {
    for (global_rate, function_rate, expected_count) in [(0, 60, 1), (60, 0, 0)] {
        let config = load_config(&format!(
            "limits = {{ key = 'function', rate_per_min = {global_rate} }}{FUNCTION}limits.rate_per_min = {function_rate}"
        ));
        assert_eq!(collect_warnings(&config).len(), expected_count);
    }
}

#[test]
fn json_schema_has_enums_and_bounds() {
    let schema = build_json_schema().to_value();
    for (pointer, expected) in [
        ("/$defs/Protocol/enum", json!(["http1", "http2"])),
        ("/properties/workers/minimum", json!(1)),
        ("/properties/workers/maximum", json!(1024)),
        ("/properties/max_tunnels/maximum", json!(u32::MAX)),
        ("/$defs/Clients/properties/ipv6_prefix/maximum", json!(128)),
        ("/$defs/Function/properties/command/minItems", json!(1)),
    ] {
        assert_eq!(schema.pointer(pointer), Some(&expected), "{pointer}");
    }
}
