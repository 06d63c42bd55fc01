//! Infers which requests would have had a wake pass, from a log that has no cookies.
//!
//! A *page load* is a `GET` of a page that is followed by a request for an asset, with the same
//! user agent and with that page as its referrer. It begins a session. Addresses are not compared,
//! because a CDN spreads one visitor over several.

mod classify;
mod recent_keys;

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Duration;

use ahash::RandomState;

pub use classify::select_pass_kind;

use super::client::ClientResolver;
use super::input::{LogEntry, LogRecord, TextFields};
use crate::config::Config;
use crate::http_util::browser::split_referrer;
use crate::wake_pass::PassKind;
use classify::is_asset_path;
use recent_keys::RecentKeys;

/// The longest time from a page to the asset that shows it to be a page load.
const PAGE_LOAD_WINDOW: Duration = Duration::from_secs(30);
/// How long a path that a session has requested is accepted as the referrer of its next request.
const SESSION_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A full lookahead buffer shortens [`PAGE_LOAD_WINDOW`].
const MAX_LOOKAHEAD_BYTES: usize = 64 << 20;

/// What the inference concludes about one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InferredPass {
    /// `None` if the request is in no session.
    pub kind: Option<PassKind>,
    pub is_page_load: bool,
}

/// Delays records by [`PAGE_LOAD_WINDOW`], so that a page is judged after its assets are known.
pub struct SessionInference {
    client_resolver: ClientResolver,
    hasher: RandomState,
    lookahead: VecDeque<LogRecord>,
    lookahead_bytes: usize,
    /// The user agent and the referrer path of each asset request, including those in `lookahead`.
    asset_referrers: RecentKeys,
    /// The user agent and the path of each request in a session.
    session_paths: RecentKeys,
    /// The user agent and the client of each request in a person's session.
    pass_holders: RecentKeys,
}

impl SessionInference {
    pub fn new(config: &Config) -> Self {
        Self {
            client_resolver: ClientResolver::new(config),
            // Fixed seeds make the estimate reproducible.
            hasher: RandomState::with_seeds(1, 2, 3, 4),
            lookahead: VecDeque::new(),
            lookahead_bytes: 0,
            asset_referrers: RecentKeys::default(),
            session_paths: RecentKeys::default(),
            pass_holders: RecentKeys::default(),
        }
    }

    /// Adds `record`, and passes each earlier record whose window has ended to `consume`. Records
    /// must be in time order.
    pub fn push_record(
        &mut self,
        record: LogRecord,
        mut consume: impl FnMut(&LogRecord, InferredPass),
    ) {
        let now = record.get_time();
        while let Some(first) = self.lookahead.front()
            && (first.get_time() + PAGE_LOAD_WINDOW < now
                || self.lookahead_bytes >= MAX_LOOKAHEAD_BYTES)
        {
            self.release_first_record(&mut consume);
        }
        if let LogRecord::Request(entry) = &record {
            let text = entry.text.unpack();
            if let Some(referrer_path) = get_referrer_path(&text)
                && is_asset_path(text.path)
            {
                self.asset_referrers.insert_key(self.hash_key(&text, referrer_path), now);
            }
        }
        self.lookahead_bytes += record.get_memory_size();
        self.lookahead.push_back(record);
    }

    /// Passes the remaining records to `consume`.
    pub fn flush_records(mut self, mut consume: impl FnMut(&LogRecord, InferredPass)) {
        while !self.lookahead.is_empty() {
            self.release_first_record(&mut consume);
        }
    }

    fn release_first_record(&mut self, consume: &mut impl FnMut(&LogRecord, InferredPass)) {
        let Some(record) = self.lookahead.pop_front() else { return };
        self.lookahead_bytes -= record.get_memory_size();
        let pass = match &record {
            LogRecord::Request(entry) => self.infer_pass(entry, record.get_time()),
            LogRecord::Lifecycle { .. } => InferredPass::default(),
        };
        consume(&record, pass);
    }

    /// Decides whether `entry`, which arrived at `now`, begins or continues a session.
    fn infer_pass(&mut self, entry: &LogEntry, now: Duration) -> InferredPass {
        let text = entry.text.unpack();
        if text.user_agent.is_empty() {
            return InferredPass::default();
        }
        let path_key = self.hash_key(&text, text.path);
        let is_page_load = text.method == "GET"
            && self.asset_referrers.has_key_since(path_key, now)
            && !is_asset_path(text.path);

        let session_start = now.saturating_sub(SESSION_TIMEOUT);
        let is_referred = get_referrer_path(&text).is_some_and(|path| {
            self.session_paths.has_key_since(self.hash_key(&text, path), session_start)
        });

        let client = self.client_resolver.resolve_client(entry, &text);
        let holder_key = self.hash_key(&text, client.key);
        let pass_start = now.saturating_sub(PassKind::Browser.get_lifetime());
        if !is_page_load && !is_referred && !self.pass_holders.has_key_since(holder_key, pass_start)
        {
            return InferredPass::default();
        }

        let kind = select_pass_kind(text.user_agent);
        self.session_paths.insert_key(path_key, now);
        // A crawler is assumed to discard its cookies after each session.
        if kind == PassKind::Click {
            self.pass_holders.insert_key(holder_key, now);
        }
        InferredPass { kind: Some(kind), is_page_load }
    }

    /// Hashes the user agent in `text` together with `value`.
    fn hash_key(&self, text: &TextFields<'_>, value: impl Hash) -> u64 {
        self.hasher.hash_one((text.user_agent, value))
    }
}

/// The path of the referrer in `text`. Many robots send the requested URL, which is ignored.
fn get_referrer_path<'a>(text: &TextFields<'a>) -> Option<&'a str> {
    let (_, path) = split_referrer(text.referrer)?;
    (path != text.path).then_some(path)
}
