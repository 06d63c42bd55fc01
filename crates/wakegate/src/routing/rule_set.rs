//! A bit set of rules.

use smallvec::{SmallVec, smallvec};

use super::index::RuleIndex;

const WORD_BITS: usize = u64::BITS as usize;

/// A subset of the rules of one config. Up to 256 rules, it needs no allocation.
#[derive(Clone)]
pub struct RuleSet {
    words: SmallVec<[u64; 4]>,
}

impl RuleSet {
    /// `membership` yields, for each rule of the config, whether it is in the set.
    pub fn from_membership(membership: impl ExactSizeIterator<Item = bool>) -> Self {
        let mut set = Self { words: smallvec![0; membership.len().div_ceil(WORD_BITS)] };
        for (index, is_member) in membership.enumerate() {
            if is_member {
                set.insert(RuleIndex::new(index));
            }
        }
        set
    }

    pub fn insert(&mut self, rule: RuleIndex) {
        self.words[rule.as_usize() / WORD_BITS] |= 1 << (rule.as_usize() % WORD_BITS);
    }

    pub fn contains(&self, rule: RuleIndex) -> bool {
        self.words[rule.as_usize() / WORD_BITS] & 1 << (rule.as_usize() % WORD_BITS) != 0
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|&word| word == 0)
    }

    pub fn is_subset_of(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).all(|(word, other_word)| word & !other_word == 0)
    }

    pub fn union_with(&mut self, other: &Self) {
        for (word, other_word) in self.words.iter_mut().zip(&other.words) {
            *word |= other_word;
        }
    }

    pub fn intersect_with(&mut self, other: &Self) {
        for (word, other_word) in self.words.iter_mut().zip(&other.words) {
            *word &= other_word;
        }
    }

    /// The members in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = RuleIndex> {
        self.words.iter().enumerate().flat_map(|(word_index, &word)| {
            let mut remaining_bits = word;
            std::iter::from_fn(move || {
                if remaining_bits == 0 {
                    return None;
                }
                let bit_index = remaining_bits.trailing_zeros() as usize;
                remaining_bits &= remaining_bits - 1;
                Some(RuleIndex::new(word_index * WORD_BITS + bit_index))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_multiples(divisor: usize) -> RuleSet {
        RuleSet::from_membership((0..300_usize).map(|index| index % divisor == 0))
    }

    #[test]
    fn intersection_iterates_in_order_across_words() {
        let mut set = build_multiples(7);
        set.intersect_with(&build_multiples(9));
        let members: Vec<_> = set.iter().map(RuleIndex::as_usize).collect();
        assert_eq!(members, [0, 63, 126, 189, 252]);
    }

    #[test]
    fn union_is_a_superset_of_both_operands() {
        let mut set = build_multiples(7);
        assert!(!build_multiples(9).is_subset_of(&set));
        set.union_with(&build_multiples(9));
        assert!(build_multiples(7).is_subset_of(&set));
        assert!(build_multiples(9).is_subset_of(&set));
    }
}
