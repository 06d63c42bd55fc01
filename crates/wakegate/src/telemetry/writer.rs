//! A buffered line writer with a background thread. When the buffer is full, lines are dropped and
//! counted, so a slow disk or a full pipe never blocks a request.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// Delay after each write, so that under load one system call carries many lines.
const BATCH_DELAY: Duration = Duration::from_millis(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The producer side of the buffer. `&NonBlockingWriter` implements [`Write`].
pub struct NonBlockingWriter {
    state: Mutex<WriterState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct WriterState {
    pending_bytes: Vec<u8>,
    is_writing: bool,
    dropped_count: u64,
    /// Replaces the thread's output before its next write.
    next_output: Option<Box<dyn Write + Send>>,
}

impl NonBlockingWriter {
    /// Spawns the thread that writes to `output`. It runs until the process exits.
    pub fn start(output: Box<dyn Write + Send>) -> io::Result<Arc<Self>> {
        let writer = Arc::new(Self { state: Mutex::default(), state_changed: Condvar::new() });
        let thread_writer = writer.clone();
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || thread_writer.run_write_loop(output))?;
        Ok(writer)
    }

    /// Enqueues `line`, which ends in a newline, or drops it if the buffer is full.
    pub fn push_line(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.pending_bytes.len() + line.len() > MAX_BUFFERED_BYTES {
            state.dropped_count += 1;
            return;
        }
        state.pending_bytes.extend_from_slice(line);
        self.state_changed.notify_all();
    }

    /// Sends pending and future lines to `output`.
    pub fn redirect(&self, output: Box<dyn Write + Send>) {
        self.state.lock().next_output = Some(output);
    }

    /// The number of lines lost to a full buffer or a failed write.
    pub fn get_dropped_count(&self) -> u64 {
        self.state.lock().dropped_count
    }

    /// Blocks until all pending lines are written, or for at most [`FLUSH_TIMEOUT`].
    pub fn flush(&self) {
        let is_busy = |state: &mut WriterState| state.is_writing || !state.pending_bytes.is_empty();
        self.state_changed.wait_while_for(&mut self.state.lock(), is_busy, FLUSH_TIMEOUT);
    }

    fn run_write_loop(&self, mut output: Box<dyn Write + Send>) {
        let mut batch = Vec::new();
        loop {
            let mut state = self.state.lock();
            self.state_changed.wait_while(&mut state, |state| state.pending_bytes.is_empty());
            std::mem::swap(&mut state.pending_bytes, &mut batch);
            state.is_writing = true;
            let next_output = state.next_output.take();
            drop(state);

            // Closing the previous file can block, so it happens outside the lock.
            output = next_output.unwrap_or(output);
            let dropped_count = match output.write_all(&batch).and_then(|()| output.flush()) {
                Ok(()) => 0,
                Err(_) => memchr::memchr_iter(b'\n', &batch).count() as u64,
            };
            let mut state = self.state.lock();
            state.dropped_count += dropped_count;
            state.is_writing = false;
            drop(state);
            self.state_changed.notify_all();
            batch.clear();
            std::thread::sleep(BATCH_DELAY);
        }
    }
}

/// `tracing_subscriber` writes each event with a single `write` call.
impl Write for &NonBlockingWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push_line(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
