//! Sets of IP networks.

use std::net::IpAddr;

use ipnet::IpNet;

const IPV4_FIRST: u128 = 0xffff << 32;
const IPV4_LAST: u128 = IPV4_FIRST | u32::MAX as u128;

/// Converts `ip` to an integer. An IPv4 address equals its IPv4-mapped IPv6 form.
#[inline]
pub fn ip_to_u128(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => IPV4_FIRST | u128::from(ip.to_bits()),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// Whether `bits`, a result of [`ip_to_u128`], is an IPv4 address.
#[inline]
pub(super) fn is_ipv4(bits: u128) -> bool {
    bits >> 32 == IPV4_FIRST >> 32
}

/// A set of IP networks, with lookup in logarithmic time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IpRangeSet {
    /// Sorted, disjoint, inclusive ranges.
    ranges: Vec<(u128, u128)>,
}

impl IpRangeSet {
    /// Whether a network in the set contains `ip`.
    #[inline]
    pub fn contains(&self, ip: IpAddr) -> bool {
        !self.ranges.is_empty() && self.contains_bits(ip_to_u128(ip))
    }

    /// Like [`Self::contains`], for `bits` returned by [`ip_to_u128`].
    #[inline(never)]
    pub fn contains_bits(&self, bits: u128) -> bool {
        self.contains_range(bits, bits)
    }

    /// Whether every address of `other` is in this set.
    pub fn is_superset_of(&self, other: &Self) -> bool {
        other.ranges.iter().all(|&(first, last)| self.contains_range(first, last))
    }

    /// Iterates in ascending order over the addresses at which membership changes.
    pub fn iter_boundaries(&self) -> impl Iterator<Item = u128> {
        self.ranges.iter().flat_map(|&(first, last)| [Some(first), last.checked_add(1)]).flatten()
    }

    fn contains_range(&self, first: u128, last: u128) -> bool {
        let end_index = self.ranges.partition_point(|&(range_first, _)| range_first <= first);
        self.ranges[..end_index].last().is_some_and(|&(_, range_last)| last <= range_last)
    }
}

impl FromIterator<IpNet> for IpRangeSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let mut ranges = Vec::new();
        for network in networks {
            let first = ip_to_u128(network.network());
            let last = ip_to_u128(network.broadcast());
            if first < IPV4_FIRST && last >= IPV4_LAST {
                // An IPv6 network such as ::/0 excludes the IPv4-mapped range.
                ranges.push((first, IPV4_FIRST - 1));
                if last > IPV4_LAST {
                    ranges.push((IPV4_LAST + 1, last));
                }
            } else {
                ranges.push((first, last));
            }
        }
        ranges.sort_unstable();
        ranges.dedup_by(|(next_first, next_last), (_, merged_last)| {
            let is_mergeable = *next_first <= merged_last.saturating_add(1);
            if is_mergeable {
                *merged_last = (*merged_last).max(*next_last);
            }
            is_mergeable
        });
        Self { ranges }
    }
}
