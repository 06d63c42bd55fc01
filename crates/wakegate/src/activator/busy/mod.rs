//! Measures whether an instance without requests is still working.

mod cpu_window;
pub mod monitor;
pub mod serving_meter;
