//! The state file, which persists buckets across restarts.
//!
//! `docs/deployment.md` specifies the format. Every later release must read it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut};
use wakegate_limit::internal::{BucketKey, TimeSource};

use super::tables::{NamedTable, TableRegistry};

const MAGIC: &[u8] = b"wakegate-state\n";
const FORMAT_VERSION: u32 = 1;
/// Only the owner has access, because the keys include client addresses.
const FILE_MODE: u32 = 0o600;
const NANOS_PER_SECOND: u32 = 1_000_000_000;

/// Atomically replaces the file at `path` with the buckets of `tables` that are not full at `time`.
pub fn save_state(path: &Path, tables: &TableRegistry, time: &TimeSource) -> io::Result<()> {
    // The name is fixed, so that repeated crashes leave at most one temporary file.
    let temp_path = append_suffix(path, ".new");
    let mut temp_file = OpenOptions::new()
        .mode(FILE_MODE)
        .write(true)
        .create(true)
        .truncate(true)
        .open(&temp_path)?;
    temp_file.write_all(&encode_state(tables, time, get_unix_time()))?;
    temp_file.sync_all()?;
    fs::rename(temp_path, path)?;
    let directory = path.parent().unwrap_or(Path::new("."));
    File::open(directory)?.sync_all()
}

/// Restores the buckets in the file at `path`, if it exists, into `tables`.
///
/// A file that cannot be decoded is renamed to `PATH.damaged-N`, and the result is a warning.
pub fn load_state(
    path: &Path,
    tables: &TableRegistry,
    time: &TimeSource,
) -> io::Result<Option<String>> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error),
    };
    let Err(decode_error) = decode_state(&bytes, tables, time, get_unix_time()) else {
        return Ok(None);
    };
    let quarantine_path = find_quarantine_path(path);
    fs::rename(path, &quarantine_path)?;
    Ok(Some(format!(
        "cannot decode the state file ({decode_error:#}); renamed it to {}",
        quarantine_path.display()
    )))
}

/// Serializes the buckets of `tables` that are not full at `time`. `unix_time` is the wall-clock time.
pub fn encode_state(tables: &TableRegistry, time: &TimeSource, unix_time: Duration) -> Vec<u8> {
    let mut output = MAGIC.to_vec();
    output.put_u32(FORMAT_VERSION);
    write_duration(&mut output, unix_time);
    let now = time.snapshot_time();
    for table in tables.iter_tables() {
        encode_table(&mut output, table, &now);
    }
    output.put_u32(crc32fast::hash(&output));
    output
}

/// Restores the buckets in `bytes` into the `tables` of the same names. They refill for the time
/// between the file's timestamp and `unix_time`.
pub fn decode_state(
    bytes: &[u8],
    tables: &TableRegistry,
    time: &TimeSource,
    unix_time: Duration,
) -> anyhow::Result<()> {
    let (content, checksum) = bytes
        .split_last_chunk()
        .with_context(|| format!("truncated file: length={}", bytes.len()))?;
    let mut input = content.strip_prefix(MAGIC).context("missing `wakegate-state` header")?;
    let version = input.try_get_u32()?;
    ensure!(
        version == FORMAT_VERSION,
        "unsupported format version {version}, expected {FORMAT_VERSION}"
    );
    let stored = u32::from_be_bytes(*checksum);
    let computed = crc32fast::hash(content);
    ensure!(
        stored == computed,
        "CRC-32 mismatch: stored {stored:#010x}, computed {computed:#010x}"
    );

    let downtime = unix_time.saturating_sub(read_duration(&mut input)?);
    let now = time.snapshot_time();
    while !input.is_empty() {
        decode_table(&mut input, tables, downtime, &now)?;
    }
    Ok(())
}

fn encode_table(output: &mut Vec<u8>, table: &NamedTable, now: &TimeSource) {
    output.put_u16(table.name.len() as u16);
    output.put_slice(table.name.as_bytes());
    write_duration(output, table.buckets.get_rate().get_emission_interval());
    // Requests modify the table concurrently, so the count is known only after the iteration.
    let count_offset = output.len();
    output.put_u32(0);
    let mut bucket_count = 0;
    for (key, time_to_full) in table.buckets.iter_active_buckets(now) {
        output.put_u128(key.to_bits());
        write_duration(output, time_to_full);
        bucket_count += 1;
    }
    (&mut output[count_offset..]).put_u32(bucket_count);
}

/// Consumes one table from `input`. Its buckets are discarded if `tables` has no table of its name.
fn decode_table(
    input: &mut &[u8],
    tables: &TableRegistry,
    downtime: Duration,
    now: &TimeSource,
) -> anyhow::Result<()> {
    let name_length = input.try_get_u16()?.into();
    let name = input
        .split_off(..name_length)
        .with_context(|| format!("truncated table name: expected {name_length} bytes"))?;
    let table = tables.find_table(str::from_utf8(name)?);
    let saved_interval = read_duration(input)?;
    let bucket_count = input.try_get_u32()?;
    for _ in 0..bucket_count {
        let key = input.try_get_u128()?;
        let time_to_full = read_duration(input)?.saturating_sub(downtime);
        if let Some(table) = table {
            let rescaled =
                table.buckets.get_rate().rescale_time_to_full(time_to_full, saved_interval);
            table.buckets.raise_time_to_full(BucketKey::from_bits(key), rescaled, now);
        }
    }
    Ok(())
}

fn write_duration(output: &mut Vec<u8>, duration: Duration) {
    output.put_u64(duration.as_secs());
    output.put_u32(duration.subsec_nanos());
}

fn read_duration(input: &mut &[u8]) -> anyhow::Result<Duration> {
    let seconds = input.try_get_u64()?;
    let nanos = input.try_get_u32()?;
    ensure!(
        nanos < NANOS_PER_SECOND,
        "invalid duration: nanos={nanos}, expected < {NANOS_PER_SECOND}"
    );
    Ok(Duration::new(seconds, nanos))
}

fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Returns `PATH.damaged-N` with the lowest `N` for which no file exists.
fn find_quarantine_path(path: &Path) -> PathBuf {
    (1_u64..)
        .map(|index| append_suffix(path, &format!(".damaged-{index}")))
        .find(|candidate| !candidate.exists())
        .expect("a directory has fewer than 2^64 entries")
}

fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut suffixed_path = path.as_os_str().to_owned();
    suffixed_path.push(suffix);
    suffixed_path.into()
}
