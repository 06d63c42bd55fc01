//! Worker threads, clocks, timers and I/O adapters.

pub mod clock;
mod coalescing_stream;
pub mod crypto;
mod deadline_timer;
pub mod descriptor_limit;
mod prefixed_io;
pub mod workers;

pub use coalescing_stream::CoalescingStream;
pub use deadline_timer::DeadlineTimer;
pub use prefixed_io::PrefixedIo;
