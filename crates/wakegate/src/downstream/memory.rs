//! Memory accounting.
//!
//! hyper, h2 and rustls do not report what they allocate. Each part of a connection therefore
//! estimates its usage from the traffic that it observes, and holds a [`MemoryCharge`] for it. The
//! registry sums the charges per client and in total, and closes connections over either budget.

use std::sync::Arc;

use super::connection_state::ConnectionState;

/// Bytes that count towards a connection's memory usage until this is dropped.
pub struct MemoryCharge {
    connection: Arc<ConnectionState>,
    byte_count: usize,
}

impl MemoryCharge {
    pub fn new(connection: Arc<ConnectionState>, byte_count: usize) -> Self {
        let mut charge = Self { connection, byte_count: 0 };
        charge.set_byte_count(byte_count);
        charge
    }

    /// Changes the charge to `byte_count`. The caller must not hold the connection's lock.
    pub fn set_byte_count(&mut self, byte_count: usize) {
        if byte_count != self.byte_count {
            self.connection.replace_memory_charge(self.byte_count, byte_count);
            self.byte_count = byte_count;
        }
    }

    pub fn get_connection(&self) -> &Arc<ConnectionState> {
        &self.connection
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.set_byte_count(0);
    }
}
