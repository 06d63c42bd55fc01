//! The limits of a layer that can change at run time.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::builder::Builder;
use crate::clock::TimeSource;
use crate::config::{Config, Key};
use crate::error::ConfigError;
use crate::rate::gcra::Rate;
use crate::rate::table::BucketTable;

/// The current [`Config`], in a form that a request reads without a lock.
pub(super) struct CurrentLimits {
    /// Its lock serializes updates.
    config: Mutex<Config>,
    max_body_bytes: AtomicU64,
    max_in_flight: AtomicU32,
    is_rate_enabled: AtomicBool,
    /// Created by the first config that has a rate, and kept while the rate is disabled.
    table: OnceLock<BucketTable>,
    time: TimeSource,
    policy_name: Option<&'static str>,
    has_key_extractor: bool,
}

impl CurrentLimits {
    pub fn from_builder<T>(builder: &Builder<T>) -> Self {
        let limits = Self {
            config: Mutex::new(builder.config.clone()),
            max_body_bytes: AtomicU64::default(),
            max_in_flight: AtomicU32::default(),
            is_rate_enabled: AtomicBool::default(),
            table: OnceLock::new(),
            time: builder.time.clone(),
            policy_name: builder.layer_settings.policy_name,
            has_key_extractor: builder.key_extractor.is_some(),
        };
        limits.apply_config(&builder.config);
        limits
    }

    /// See [`Chain::update_config`](crate::Chain::update_config).
    pub fn update_config(&self, config: &Config) -> Result<(), ConfigError> {
        let mut current_config = self.config.lock();
        config.validate_fields()?;
        if config.key != current_config.key {
            return Err(ConfigError::ImmutableSetting("key"));
        }
        if self.table.get().is_some() && config.get_max_keys() != current_config.get_max_keys() {
            return Err(ConfigError::ImmutableSetting("max_keys"));
        }
        self.apply_config(config);
        *current_config = config.clone();
        Ok(())
    }

    pub fn get_config(&self) -> Config {
        self.config.lock().clone()
    }

    pub fn get_key_count(&self) -> usize {
        self.table.get().map_or(0, BucketTable::get_bucket_count)
    }

    /// Returns the table, or `None` if the layer applies no rate limit.
    #[inline(always)]
    pub fn get_table(&self) -> Option<&BucketTable> {
        if self.is_rate_enabled.load(Relaxed) { self.table.get() } else { None }
    }

    #[inline(always)]
    pub fn get_time(&self) -> &TimeSource {
        &self.time
    }

    #[inline(always)]
    pub fn get_max_body_bytes(&self) -> u64 {
        self.max_body_bytes.load(Relaxed)
    }

    #[inline(always)]
    pub fn get_max_in_flight(&self) -> u32 {
        self.max_in_flight.load(Relaxed)
    }

    fn apply_config(&self, config: &Config) {
        self.max_body_bytes.store(config.max_body_bytes, Relaxed);
        self.max_in_flight.store(config.max_in_flight, Relaxed);
        let rate = self.select_rate(config);
        if let Some(rate) = rate {
            let table = self.table.get_or_init(|| BucketTable::new(rate, config.get_max_keys()));
            table.set_rates(vec![rate], &self.time);
        }
        self.is_rate_enabled.store(rate.is_some(), Relaxed);
    }

    /// Returns the rate of `config` if the layer applies it. An invalid policy name, which only
    /// `build` accepts, leaves the rate unnamed.
    fn select_rate(&self, config: &Config) -> Option<Rate> {
        if config.key == Key::Function && !self.has_key_extractor {
            return None;
        }
        let rate = config.get_rate()?;
        let Some(name) = self.policy_name else { return Some(rate) };
        Some(Rate::from_quota(rate.get_quota().with_name(name)).unwrap_or(rate))
    }
}
