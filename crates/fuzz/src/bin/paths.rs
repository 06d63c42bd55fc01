//! Path normalization is idempotent and preserves segments, and stripping removes whole segments.
#![no_main]

use wakegate::http_util::path::{
    has_dot_segment, has_path_prefix, iter_prefixes, iter_segments, normalize_host, normalize_path,
    normalize_path_lenient, strip_segments,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(!normalize_host(text).bytes().any(|byte| byte.is_ascii_uppercase()));
    let path = format!("/{text}");
    let bytes = path.as_bytes();
    let normalized = normalize_path(bytes);
    assert_eq!(normalize_path(&normalized), normalized);
    assert_eq!(iter_segments(&normalized).count(), iter_segments(bytes).count());
    assert!(iter_prefixes(&normalized, 8).all(|prefix| has_path_prefix(&normalized, prefix)));
    if iter_segments(&normalized).any(|segment| matches!(segment, b"." | b"..")) {
        assert!(has_dot_segment(bytes));
    }
    for segment_count in 0..3 {
        assert!(
            iter_segments(strip_segments(&path, segment_count).as_bytes())
                .eq(iter_segments(bytes).skip(segment_count))
        );
    }
    // No suffix can make a path stop matching a rule's prefix.
    let nested_path = format!("/LogIn/{text}");
    assert!(
        normalize_path_lenient(nested_path.as_bytes())
            .iter()
            .all(|normalized| has_path_prefix(normalized, b"/login"))
    );
});
