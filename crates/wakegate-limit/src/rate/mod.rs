//! Rate limiting with the generic cell rate algorithm (GCRA).
//!
//! [`quota`], [`gcra`], [`allowance`] and [`bucket`] contain the arithmetic, and do no I/O.
//! [`storage`] is the concurrent hash table, and [`table`] applies the arithmetic to it. [`keyed`],
//! [`client`] and [`target`] are the public limiters, each a thin layer over one table.

pub mod allowance;
pub mod backend;
pub mod bucket;
pub mod burst_meter;
pub mod client;
mod configured;
pub mod gcra;
pub mod key;
pub mod keyed;
pub mod migration;
#[cfg(test)]
mod model_checks;
mod platform;
pub mod quota;
#[cfg(feature = "tokio")]
mod reservation;
mod storage;
pub mod table;
pub mod target;
pub mod transaction;
