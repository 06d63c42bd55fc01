//! Carries consumed tokens from one set of rates to another.

use super::bucket::Bucket;
use super::gcra::Rate;
use super::quota::Quota;

/// Pairs each new quota with the old quota whose consumed tokens it keeps.
#[derive(Debug)]
pub struct RateMigration<'a> {
    new_rates: &'a [Rate],
    /// For each new quota, the index of its old quota.
    old_indexes: Vec<Option<usize>>,
}

impl<'a> RateMigration<'a> {
    /// Pairs `new_rates` with `old_rates` by name, the rest by period, and the rest in order.
    pub fn new(old_rates: &[Rate], new_rates: &'a [Rate]) -> Self {
        let criteria: [fn(Quota, Quota) -> bool; 3] = [
            |old, new| old.get_name().is_some() && old.get_name() == new.get_name(),
            |old, new| old.get_period() == new.get_period(),
            |_, _| true,
        ];
        let mut old_indexes = vec![None; new_rates.len()];
        for is_match in criteria {
            for (new_index, new_rate) in new_rates.iter().enumerate() {
                if old_indexes[new_index].is_none() {
                    old_indexes[new_index] = (0..old_rates.len()).find(|&old_index| {
                        !old_indexes.contains(&Some(old_index))
                            && is_match(old_rates[old_index].get_quota(), new_rate.get_quota())
                    });
                }
            }
        }
        Self { new_rates, old_indexes }
    }

    /// Returns the bucket that lacks as many tokens as `old_bucket` does at `now_nanos`. A smaller
    /// burst empties a bucket, but never makes its balance more negative than it was.
    pub fn convert_bucket(&self, old_bucket: &Bucket<'_>, now_nanos: u64) -> Bucket<'a> {
        let mut new_bucket = Bucket::new(self.new_rates);
        for (new_index, new_rate) in self.new_rates.iter().enumerate() {
            let Some(old_index) = self.old_indexes[new_index] else { continue };
            let old_rate = &old_bucket.get_rates()[old_index];
            let rescale_ticks = |ticks: u64| {
                new_rate.rescale_to_ticks(ticks.into(), old_rate.emission_interval.into())
            };
            let old_ticks = old_bucket.get_ticks_to_full(old_index, now_nanos);
            let overdraft = rescale_ticks(old_ticks.saturating_sub(old_rate.burst_window));
            let new_ticks = rescale_ticks(old_ticks).min(new_rate.burst_window + overdraft);
            new_bucket.set_ticks_to_full(new_index, new_ticks, now_nanos);
        }
        new_bucket
    }
}
