//! The internals of the `wakegate` gateway. This is a library only so that tests and fuzzers can
//! link to it, and **none of it is stable**. To limit your own server, use `wakegate-limit`.
//!
//! A request goes `downstream -> pipeline -> routing -> admission -> activator -> upstream`.
//! `ARCHITECTURE.md` describes each module and what it may access.
#![allow(missing_docs)]

pub mod activator;
mod admin;
pub mod admission;
pub mod cli;
pub mod config;
mod downstream;
pub mod http_util;
mod pipeline;
pub mod replay;
mod routing;
mod runtime;
mod server;
mod state;
pub mod store;
mod telemetry;
mod ui;
mod upstream;
pub mod wake_pass;
