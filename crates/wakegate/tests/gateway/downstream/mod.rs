//! Downstream connections: their timeouts, their resource limits, and malformed input.

mod capacity;
mod disconnects;
mod floods;
mod http2_streams;
mod listeners;
mod load;
mod malformed;
mod memory;
mod raw_http2;
mod shared_address;
mod shutdown;
mod timeouts;
