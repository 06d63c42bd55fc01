//! Parses `Forwarded` (RFC 7239) and address lists such as `X-Forwarded-For`.

use std::net::{IpAddr, Ipv4Addr};

/// Iterates from right to left over the trimmed, non-empty items of `list`. A `separator` inside
/// a quoted string does not split.
pub(super) fn split_from_right(mut list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        if list.is_empty() {
            return None;
        }
        let Some(index) = find_last_separator(list, separator) else {
            return Some(std::mem::take(&mut list).trim_ascii());
        };
        let item = &list[index + 1..];
        list = &list[..index];
        Some(item.trim_ascii())
    })
    .filter(|item| !item.is_empty())
}

/// Returns the index of the last `separator` in `list` that is outside a quoted string.
fn find_last_separator(list: &[u8], separator: u8) -> Option<usize> {
    let mut is_quoted = false;
    for (index, &byte) in list.iter().enumerate().rev() {
        if byte == b'"' {
            let backslashes = list[..index].iter().rev().take_while(|&&byte| byte == b'\\');
            is_quoted ^= backslashes.count() % 2 == 0;
        } else if byte == separator && !is_quoted {
            return Some(index);
        }
    }
    None
}

/// Returns the unquoted value of the parameter `name` in an RFC 7239 `element`, or `None` if it
/// is missing or repeated.
pub(super) fn find_parameter<'a>(element: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut values = split_from_right(element, b';').filter_map(|pair| {
        let (pair_name, remainder) = pair.split_at_checked(name.len())?;
        if !pair_name.eq_ignore_ascii_case(name.as_bytes()) {
            return None;
        }
        remainder.strip_prefix(b"=")
    });
    match (values.next()?, values.next()) {
        ([b'"', value @ .., b'"'] | value, None) => Some(value),
        (_, Some(_)) => None,
    }
}

/// Parses `node` as an IP address with optional brackets, zone and port. An IPv4-mapped address
/// is returned as IPv4.
pub(super) fn parse_node(node: &[u8]) -> Option<IpAddr> {
    let address = match node.strip_prefix(b"[") {
        Some(bracketed) => {
            let end_index = bracketed.iter().position(|&byte| byte == b']')?;
            if !matches!(bracketed.get(end_index + 1), None | Some(b':')) {
                return None;
            }
            &bracketed[..end_index]
        }
        None => node,
    };
    // A zone (`%eth0`, or `%25eth0` in URI syntax) names an interface of the proxy, not the client.
    let address = str::from_utf8(address.split(|&byte| byte == b'%').next()?).ok()?;
    if let Ok(ip) = address.parse::<IpAddr>() {
        return Some(ip.to_canonical());
    }
    let (host, _port) = address.split_once(':')?;
    host.parse::<Ipv4Addr>().ok().map(IpAddr::V4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn split_yields_trimmed_non_empty_items_in_reverse() {
        let items: Vec<_> = split_from_right(b" a,,b , c,", b',').collect();
        assert_eq!(items, [b"c", b"b", b"a"]);
    }

    #[test]
    fn split_ignores_separators_in_quoted_strings() {
        let items: Vec<_> = split_from_right(br#"a,"b\",c""#, b',').collect();
        assert_eq!(items, [&br#""b\",c""#[..], b"a"]);
    }

    #[test]
    fn parameter_name_is_case_insensitive_and_value_is_unquoted() {
        assert_eq!(find_parameter(br#"by=a;FOR="b""#, "for"), Some(&b"b"[..]));
    }

    #[test]
    fn missing_or_repeated_parameter_is_rejected() {
        assert_eq!(find_parameter(b"format=a", "for"), None);
        assert_eq!(find_parameter(b"for=a;for=b", "for"), None);
    }

    #[test]
    fn node_brackets_zone_and_port_are_removed() {
        for (node, expected) in [
            ("192.0.2.1:80", "192.0.2.1"),
            ("[::ffff:192.0.2.1]:80", "192.0.2.1"),
            ("169.254.0.1%eth0", "169.254.0.1"),
            ("fe80::1%eth0", "fe80::1"),
            ("fe80::1%3", "fe80::1"),
            ("fe80::1%eth0:443", "fe80::1"),
            ("[fe80::1%eth0.100]", "fe80::1"),
            ("[fe80::1%25eth0]:443", "fe80::1"),
        ] {
            assert_eq!(parse_node(node.as_bytes()), expected.parse().ok(), "{node}");
        }
    }

    #[test]
    fn malformed_nodes_are_rejected() {
        for node in ["", "unknown", "_hidden", "%eth0", "[::1", "[::1]80", "[]", "192.0.2", ":80"] {
            assert_eq!(parse_node(node.as_bytes()), None, "{node}");
        }
    }
}
