//! Reads the output of child processes, from a pipe or from a file.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, SeekFrom};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::line_logger::{FunctionLog, LineLogger};
use super::shim::TRUNCATE_MODE;
use super::spawn::build_shim_command;

/// The default capacity of a pipe on Linux.
const PIPE_READ_BYTES: usize = 64 << 10;
/// The delay between reads of a pipe while its output is being dropped. The resulting
/// backpressure bounds the CPU time of both the gateway and the writer.
const THROTTLED_READ_DELAY: Duration = Duration::from_millis(20);
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most that one poll reads from the current position, and the size at which the file is
/// truncated.
const MAX_FILE_READ_BYTES: u64 = 1 << 20;
/// If more than [`MAX_FILE_READ_BYTES`] is unread, a poll skips all but this much of the excess.
const FILE_TAIL_BYTES: u64 = 64 << 10;

/// Logs what is written to `pipe` to `log`, until EOF.
pub(super) async fn forward_output(pipe: PipeReader, log: FunctionLog) -> io::Result<()> {
    let mut pipe = pipe::Receiver::from_owned_fd(pipe.into())?;
    let mut logger = LineLogger::new(log, Instant::now());
    let mut buffer = Vec::with_capacity(PIPE_READ_BYTES);
    loop {
        buffer.clear();
        if logger.has_dropped_output() {
            sleep(THROTTLED_READ_DELAY).await;
            // The timeout lets the logger report the dropped output after the writer goes idle.
            if let Ok(result) = timeout(FILE_POLL_INTERVAL, pipe.read_buf(&mut buffer)).await
                && result? == 0
            {
                return Ok(());
            }
        } else if pipe.read_buf(&mut buffer).await? == 0 {
            return Ok(());
        }
        logger.write_output(&buffer, Instant::now());
    }
}

/// An unlinked temporary file that receives the output of a short-lived command. With a pipe, a
/// process that it leaves running would get SIGPIPE after the gateway exits.
pub struct OutputFile {
    file: File,
    logger: LineLogger,
    /// The shim that truncates the file once its standard input has been closed.
    _truncator: Child,
}

impl OutputFile {
    /// Creates the file, and an append-mode handle to it for the child.
    pub(super) fn create(log: FunctionLog) -> io::Result<(Self, File)> {
        let temp_file = tempfile::NamedTempFile::new()?;
        let writer = File::options().append(true).open(temp_file.path())?;
        // Every process that inherits `writer` shares this lock, so it ends with the last of them.
        flock(&writer, FlockOperation::LockShared)?;
        let truncator = build_shim_command(TRUNCATE_MODE)?
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(temp_file.reopen()?)
            .stderr(Stdio::null())
            .spawn()?;
        let logger = LineLogger::new(log, Instant::now());
        Ok((Self { file: temp_file.into_file(), logger, _truncator: truncator }, writer))
    }

    /// Logs what is appended to the file until `future` completes, and returns its output.
    pub async fn tail_until<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = std::pin::pin!(future);
        loop {
            let result = timeout(FILE_POLL_INTERVAL, &mut future).await;
            let _ = self.log_new_output();
            if let Ok(output) = result {
                return output;
            }
        }
    }

    /// Logs any buffered output, and returns the last non-empty line.
    pub(super) fn finish(mut self) -> String {
        self.logger.finish()
    }

    fn log_new_output(&mut self) -> io::Result<()> {
        let mut head = Vec::new();
        (&self.file).take(MAX_FILE_READ_BYTES).read_to_end(&mut head)?;
        self.logger.write_output(&head, Instant::now());
        let position = self.file.stream_position()?;
        if position < MAX_FILE_READ_BYTES {
            return Ok(());
        }
        // The end of the output is read because it usually says why a command failed.
        let tail_position = self.file.metadata()?.len().saturating_sub(FILE_TAIL_BYTES);
        if tail_position > position {
            self.file.seek(SeekFrom::Start(tail_position))?;
            self.logger.record_skipped_bytes(tail_position - position);
        }
        let mut tail = Vec::new();
        (&self.file).take(MAX_FILE_READ_BYTES).read_to_end(&mut tail)?;
        self.file.set_len(0)?;
        self.logger.write_output(&tail, Instant::now());
        self.file.rewind()
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        let _ = self.log_new_output();
    }
}
