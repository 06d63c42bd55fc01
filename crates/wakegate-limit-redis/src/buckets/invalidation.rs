//! Applies other nodes' refunds and resets to this node's caches.
//!
//! `bucket.lua` logs each refunded or reset key in a sorted set, with an increasing score. Every
//! node polls that set, so the cost does not depend on the number of requests or of drained keys.
//! Unlike pub/sub, the log also reaches a node that was disconnected.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::cache::{TableCaches, parse_log_entry};
use super::script::{BucketScripts, MAX_LOG_ENTRIES};
use crate::connection::StoreClient;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const POLL_TIMEOUT: Duration = Duration::from_secs(1);
const PAGE_SIZE: usize = 1000;

/// Log entries with their scores.
type Entries = Vec<(String, f64)>;

/// Reads the invalidation log.
pub struct InvalidationReader {
    client: Arc<StoreClient>,
    caches: Arc<TableCaches>,
    log_key: String,
    should_rewind: AtomicBool,
}

impl InvalidationReader {
    /// Creates a reader that applies the log of `scripts`, read through `client`, to `caches`.
    pub fn new(
        client: Arc<StoreClient>,
        scripts: &BucketScripts,
        caches: Arc<TableCaches>,
    ) -> Self {
        Self { client, caches, log_key: scripts.build_log_key(), should_rewind: false.into() }
    }

    /// Applies the whole log again, for caches that were filled from older state.
    pub fn rewind_log(&self) {
        self.should_rewind.store(true, Relaxed);
    }

    /// Applies new entries until the future is dropped.
    pub async fn follow_log(&self) -> Infallible {
        let mut cursor = 0.0;
        loop {
            if self.should_rewind.swap(false, Relaxed) {
                cursor = 0.0;
            }
            if self.apply_page(&mut cursor).await != Some(PAGE_SIZE) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Applies the next entries with a score above `cursor`, and advances it. Returns their count,
    /// or `None` if the store is unavailable.
    async fn apply_page(&self, cursor: &mut f64) -> Option<usize> {
        let key = &self.log_key;
        let mut pipeline = redis::pipe();
        pipeline.zrangebyscore_limit_withscores(key, *cursor + 1.0, "+inf", 0, PAGE_SIZE as isize);
        pipeline.zrange_withscores(key, 0, 0).zrange_withscores(key, -1, -1).zcard(key);
        let query = |mut connection| async move { pipeline.query_async(&mut connection).await };
        let (page, oldest, newest, entry_count): (Entries, Entries, Entries, u32) =
            self.client.run_background_query(POLL_TIMEOUT, query).await?;

        let get_score = |entries: &Entries| entries.last().map_or(0.0, |&(_, score)| score);
        if get_score(&newest) < *cursor {
            // The log has expired, or this is another primary.
            *cursor = 0.0;
            return Some(0);
        }
        if entry_count >= MAX_LOG_ENTRIES && get_score(&oldest) > *cursor {
            // Entries that this node has not read may have been trimmed.
            let caches = self.caches.clone();
            tokio::task::spawn_blocking(move || caches.invalidate_all()).await.ok()?;
            *cursor = get_score(&newest);
            return Some(0);
        }
        for (entry, score) in &page {
            if let Some((table_name, key)) = parse_log_entry(entry) {
                self.caches.invalidate_key(table_name, key);
            }
            *cursor = *score;
        }
        Some(page.len())
    }
}
