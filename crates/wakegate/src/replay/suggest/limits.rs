//! Measures each client's usage, and selects the lowest `[limits]` that admit 99.9% of clients.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use ahash::{AHashMap, RandomState};
use wakegate_limit::internal::{BucketKey, BurstMeter, FairConcurrencyLimiter, Rate};

use crate::admission::{Client, add_function_reserve};
use crate::config::{RateSpec, Size};
use crate::replay::input::LogEntry;

const CANDIDATE_RATES_PER_MIN: [u32; 48] = [
    1, 2, 3, 4, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100, 120, 150, 200, 250, 300, 400,
    500, 600, 800, 1000, 1200, 1500, 2000, 2500, 3000, 4000, 5000, 6000, 8000, 10_000, 12_000,
    15_000, 20_000, 30_000, 40_000, 60_000, 100_000, 150_000, 300_000, 600_000, 1_200_000,
];
const RATE_COUNT: usize = CANDIDATE_RATES_PER_MIN.len();
/// The largest burst whose window has nanosecond resolution at the lowest rate, rounded down.
const MAX_MEASURED_BURST: u32 = 50_000_000;
/// Each time that the client count exceeds this, a random half of the clients is dropped.
const MAX_SAMPLED_CLIENTS: usize = 100_000;
/// The suggested rate may refuse one in this many clients.
const CLIENTS_PER_OUTLIER: usize = 1000;

pub struct LimitEstimator {
    function_count: usize,
    rates: [Rate; RATE_COUNT],
    usage_by_client: AHashMap<BucketKey, Box<ClientUsage>>,
    sample_hasher: RandomState,
    /// A client is sampled if its hash has this many trailing zero bits.
    sample_level: u32,
    /// The end time and the client key of each request in flight.
    in_flight: BinaryHeap<Reverse<(Duration, BucketKey)>>,
    /// `None` if no request has a duration.
    peak_in_flight: Option<u32>,
}

struct ClientUsage {
    /// One for each candidate rate.
    burst_meters: [BurstMeter; RATE_COUNT],
    max_request_bytes: Option<u64>,
    in_flight_count: u32,
    peak_in_flight: u32,
}

impl LimitEstimator {
    pub fn new(function_count: usize) -> Self {
        Self {
            function_count,
            rates: CANDIDATE_RATES_PER_MIN
                .map(|count| RateSpec { count, period_secs: 60 }.to_rate(MAX_MEASURED_BURST)),
            usage_by_client: AHashMap::new(),
            // Fixed seeds make the suggestion reproducible.
            sample_hasher: RandomState::with_seeds(1, 2, 3, 4),
            sample_level: 0,
            in_flight: BinaryHeap::new(),
            peak_in_flight: None,
        }
    }

    /// Records the request `entry` from `client`. Entries must be in time order.
    pub fn record_request(&mut self, client: &Client, entry: &LogEntry) {
        let now = Duration::from_nanos(entry.time_nanos);
        self.end_requests_until(now);
        if let Some(duration) = entry.duration {
            self.in_flight.push(Reverse((now + duration, client.key)));
            self.peak_in_flight = self.peak_in_flight.max(Some(self.in_flight.len() as u32));
        }
        let get_level = |key: &BucketKey| self.sample_hasher.hash_one(key).trailing_zeros();
        if self.usage_by_client.len() > MAX_SAMPLED_CLIENTS {
            self.sample_level += 1;
            self.usage_by_client.retain(|key, _| get_level(key) >= self.sample_level);
        }
        if client.is_exempt || get_level(&client.key) < self.sample_level {
            return;
        }
        let usage = self.usage_by_client.entry(client.key).or_insert_with(|| {
            Box::new(ClientUsage {
                burst_meters: [BurstMeter::default(); RATE_COUNT],
                max_request_bytes: None,
                in_flight_count: 0,
                peak_in_flight: 0,
            })
        });
        for (meter, rate) in usage.burst_meters.iter_mut().zip(&self.rates) {
            meter.record_request(rate, entry.time_nanos);
        }
        usage.max_request_bytes = usage.max_request_bytes.max(entry.request_bytes);
        usage.in_flight_count += u32::from(entry.duration.is_some());
        usage.peak_in_flight = usage.peak_in_flight.max(usage.in_flight_count);
    }

    /// Returns the number of sampled clients.
    pub fn get_client_count(&self) -> usize {
        self.usage_by_client.len()
    }

    /// Returns a `[limits]` table, and the number of sampled clients that it never refuses.
    ///
    /// The rate is the lowest whose required burst is at most one minute of tokens. The other
    /// limits are the lowest that admit every client that the rate admits.
    pub fn select_limits(&self) -> (String, usize) {
        let is_sufficient =
            |&index: &usize| self.select_burst(index) <= u64::from(CANDIDATE_RATES_PER_MIN[index]);
        let rate_index = (0..RATE_COUNT).find(is_sufficient).unwrap_or(RATE_COUNT - 1);
        let rate_per_min = CANDIDATE_RATES_PER_MIN[rate_index];
        let burst = self.select_burst(rate_index);
        let admitted: Vec<_> = self
            .usage_by_client
            .values()
            .filter(|usage| self.get_required_burst(usage, rate_index) <= burst)
            .collect();

        let mut table = format!(
            "[limits]\nkey = \"clientIP\"\nrate_per_min = {rate_per_min}\nburst = {burst}\n"
        );
        if let Some(bytes) = admitted.iter().filter_map(|usage| usage.max_request_bytes).max() {
            let size = Size(bytes.max(1).div_ceil(1024).saturating_mul(1024));
            table += &format!("max_body_bytes = \"{size}\"\n");
        }
        if let Some(total_peak) = self.peak_in_flight {
            let client_peak = admitted.iter().map(|usage| usage.peak_in_flight).max().unwrap_or(0);
            let mut limit =
                FairConcurrencyLimiter::get_required_global_limit(total_peak, client_peak);
            if self.function_count > 1 {
                limit = limit.max(add_function_reserve(total_peak));
            }
            table += &format!("max_in_flight = {limit}\n");
        }
        (table, admitted.len())
    }

    fn end_requests_until(&mut self, now: Duration) {
        while let Some(&Reverse((end_time, client_key))) = self.in_flight.peek()
            && end_time <= now
        {
            self.in_flight.pop();
            if let Some(usage) = self.usage_by_client.get_mut(&client_key) {
                usage.in_flight_count = usage.in_flight_count.saturating_sub(1);
            }
        }
    }

    /// Returns the smallest burst that admits all clients but the outliers at `rate_index`.
    fn select_burst(&self, rate_index: usize) -> u64 {
        let usages = self.usage_by_client.values();
        let mut bursts: Vec<_> =
            usages.map(|usage| self.get_required_burst(usage, rate_index)).collect();
        bursts.sort_unstable_by_key(|&burst| Reverse(burst));
        bursts.get(bursts.len() / CLIENTS_PER_OUTLIER).copied().unwrap_or(1)
    }

    fn get_required_burst(&self, usage: &ClientUsage, rate_index: usize) -> u64 {
        usage.burst_meters[rate_index].get_required_burst(&self.rates[rate_index])
    }
}
