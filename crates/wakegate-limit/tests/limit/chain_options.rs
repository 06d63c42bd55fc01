//! The builder options of `Chain`, and changes at run time.

use http::request::Parts;
use wakegate_limit::*;

use crate::fixture::*;

fn identify_as_alice(_head: &Parts) -> Option<ClientId> {
    Some(ClientId::Name("alice".into()))
}

fn collect_statuses<const COUNT: usize>(chain: &Chain, peers: [&str; COUNT]) -> [u16; COUNT] {
    peers.map(|peer| send_request(chain, build_request(peer, &[])).status().as_u16())
}

#[test]
fn try_build_rejects_settings_that_would_limit_nothing() {
    let function_config = Config { key: Key::Function, ..build_rate_config(1, 0) };
    for (builder, expected) in [
        (Chain::builder(&build_rate_config(0, 5)), ConfigError::MissingRate("burst")),
        (
            Chain::builder(&Config::default()).client(identify_as_alice),
            ConfigError::MissingRate("client"),
        ),
        (
            Chain::builder(&function_config).client(identify_as_alice),
            ConfigError::ClientWithFunctionKey,
        ),
        (Chain::builder(&function_config).policy_name(""), ConfigError::InvalidName("")),
    ] {
        assert_eq!(builder.try_build().unwrap_err(), expected);
    }
    assert!(Chain::builder(&function_config).try_build().is_ok());
}

#[test]
fn client_closure_limits_with_the_function_key() {
    let config = Config { key: Key::Function, ..build_rate_config(1, 0) };
    let chain = Chain::builder(&config).client(identify_as_alice).build();
    assert_eq!(collect_statuses(&chain, ["192.0.2.1", "192.0.2.2"]), [200, 429]);
}

#[test]
fn named_client_at_an_exempt_address_is_exempt() {
    let builder = Chain::builder(&build_rate_config(1, 0)).client(identify_as_alice);
    let chain = builder.exempt(["10.0.0.0/8".parse().unwrap()]).build();
    let peers = ["10.0.0.1", "192.0.2.1", "192.0.2.1", "10.0.0.1"];
    assert_eq!(collect_statuses(&chain, peers), [200, 200, 429, 200]);
}

#[test]
fn per_client_share_leaves_slots_for_other_clients() {
    let config = Config { max_in_flight: 2, ..Config::default() };
    let chain = Chain::builder(&config).max_in_flight_per_client(1).build();
    let open_response = send_request(&chain, build_request("192.0.2.1", &[]));
    assert_eq!(collect_statuses(&chain, ["192.0.2.1", "192.0.2.2"]), [429, 200]);
    assert_eq!(chain.in_flight(), 1);
    drop(open_response);
    assert_eq!(collect_statuses(&chain, ["192.0.2.1"]), [200]);
}

#[test]
fn update_config_enables_changes_and_disables_the_rate() {
    let chain = Chain::builder(&Config::default()).clock(ManualClock::new()).build();
    chain.update_config(&build_rate_config(60, 2)).unwrap();
    assert_eq!(collect_statuses(&chain, ["::1"; 3]), [200, 200, 429]);
    chain.clone().update_config(&build_rate_config(1, 3)).unwrap();
    assert_eq!(collect_statuses(&chain, ["::1"; 2]), [200, 429]);
    assert_eq!(chain.get_key_count(), 1);
    chain.update_config(&Config::default()).unwrap();
    assert_eq!(collect_statuses(&chain, ["::1"]), [200]);
}

#[test]
fn update_config_keeps_slots_and_changes_the_body_limit() {
    let chain = Chain::new(&Config { max_in_flight: 5, ..Config::default() });
    let _open_response = send_request(&chain, build_request("::1", &[]));
    let config = Config { max_in_flight: 1, max_body_bytes: 1, ..Config::default() };
    chain.update_config(&config).unwrap();
    let get_status =
        |length| send_request(&chain, build_request("::1", &[("content-length", length)])).status();
    assert_eq!(["1", "2"].map(get_status), [503, 413]);
}

#[test]
fn rejected_update_changes_nothing() {
    let chain = Chain::new(&build_rate_config(1, 0));
    let error = chain.update_config(&Config { max_keys: 7, ..Config::default() }).unwrap_err();
    assert_eq!(error, ConfigError::ImmutableSetting("max_keys"));
    assert_eq!(collect_statuses(&chain, ["::1"; 2]), [200, 429]);
}
