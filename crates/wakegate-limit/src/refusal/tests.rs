use super::*;

fn get_limit_text(refusal: &Refusal) -> String {
    let message = refusal.to_string();
    message.split_once(" Limit: ").expect("the message names a limit").1.to_owned()
}

fn build_rate_refusal() -> Refusal {
    Refusal::from_empty_bucket(Quota::per_minute(3000).with_burst(10_000), 20_000_000)
}

#[test]
fn limit_values_are_formatted_with_their_unit() {
    for (value, expected) in [
        (LimitValue::Count(1024), "name = 1024."),
        (LimitValue::Bytes(1), "name = 1 byte."),
        (LimitValue::Bytes(u64::MAX), "name = 18446744073709551615 bytes."),
        (LimitValue::Duration(Duration::from_secs(30)), "name = 30 s."),
        (LimitValue::Duration(Duration::from_millis(1500)), "name = 1500 ms."),
    ] {
        let refusal = Refusal::new(RefusalKind::Overloaded).with_limit("name", value);
        assert_eq!(get_limit_text(&refusal), expected);
    }
}

#[test]
fn with_limit_name_keeps_the_value() {
    let refusal = build_rate_refusal().with_limit_name("wakes");
    assert_eq!(get_limit_text(&refusal), "wakes = 3000 requests per 60 s, burst 10000.");
}

#[test]
fn with_limit_name_has_no_effect_without_a_limit() {
    let refusal = Refusal::new(RefusalKind::NotFound);
    assert_eq!(refusal.clone().with_limit_name("name").to_string(), refusal.to_string());
}

#[test]
fn with_kind_keeps_retry_after_and_limit_but_omits_rate_limit_headers() {
    let refusal = build_rate_refusal().with_kind(RefusalKind::WakeBudget);
    assert_eq!(refusal.retry_after(), Some(Duration::from_millis(20)));
    assert_eq!(get_limit_text(&refusal), get_limit_text(&build_rate_refusal()));

    let response: Response<Bytes> = refusal.into();
    assert_eq!(response.headers()["retry-after"], "1");
    assert!(!response.headers().contains_key("ratelimit"));
    assert!(!response.headers().contains_key("ratelimit-policy"));
}

#[test]
fn equality_ignores_the_limit() {
    assert_eq!(Refusal::from_oversized_body(10), Refusal::new(RefusalKind::BodyTooLarge));
}

#[test]
fn equality_compares_kind_retry_after_and_rule() {
    let refusal = Refusal::new(RefusalKind::Overloaded);
    assert_ne!(refusal, Refusal::new(RefusalKind::NotFound));
    assert_ne!(refusal, refusal.clone().with_retry_after(Duration::from_secs(1)));
    assert_ne!(refusal, refusal.clone().with_rule("login".into()));
}

#[test]
fn decision_result_is_at_most_80_bytes() {
    assert!(size_of::<Result<crate::Allowance, Refusal>>() <= 80);
}
