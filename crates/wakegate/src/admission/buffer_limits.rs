//! The memory and the temporary files for request bodies that are buffered before a wake.

use wakegate_limit::Refusal;
use wakegate_limit::internal::{BucketKey, FairConcurrencyLimiter, FairPermit};

/// The unit in which buffer memory is accounted.
pub const BUFFER_CHUNK_BYTES: usize = 64 << 10;
/// 64 MiB.
const MAX_CHUNKS: u32 = 1024;
/// 16 MiB.
const MAX_CHUNKS_PER_CLIENT: u32 = 256;
const MAX_SPILL_FILES: u32 = 64;
const MAX_SPILL_FILES_PER_CLIENT: u32 = 8;

/// The buffers that all requests share. They outlive reloads.
#[derive(Default)]
pub struct RequestBufferPool {
    chunks: FairConcurrencyLimiter,
    spill_files: FairConcurrencyLimiter,
}

impl RequestBufferPool {
    /// Reserves [`BUFFER_CHUNK_BYTES`] of memory for `client_key`, which is `None` if it is exempt.
    pub fn try_acquire_chunk(&self, client_key: Option<BucketKey>) -> Option<FairPermit> {
        self.chunks.try_acquire(client_key, MAX_CHUNKS, MAX_CHUNKS_PER_CLIENT).ok()
    }

    /// Reserves one temporary file for `client_key`.
    pub fn try_acquire_spill_file(
        &self,
        client_key: Option<BucketKey>,
    ) -> Result<FairPermit, Refusal> {
        self.spill_files
            .try_acquire(client_key, MAX_SPILL_FILES, MAX_SPILL_FILES_PER_CLIENT)
            .map_err(|refusal| refusal.with_limit_name("uploads buffered on disk"))
    }
}
