//! Integration tests that run the gateway binary with real sockets and child processes.
//!
//! Tests that need another program are ignored; `scripts/test` installs those and runs them.
#![allow(clippy::unwrap_used)]

mod auth;
mod bodies;
mod browser;
mod child_process;
mod cli;
mod clients;
mod command_driver;
mod compatibility;
mod control_socket;
mod deployment;
mod docs;
mod downstream;
mod fixture;
mod function_limits;
mod leases;
mod lifecycle;
mod limits;
mod liveness;
mod match_fields;
mod protocols;
mod proxy;
mod recipes;
mod refused_traffic;
mod reload;
mod replay;
mod request_headers;
mod restart;
mod rules;
mod scheduler;
mod slot_fairness;
mod soak;
mod start_stop_driver;
mod store;
mod store_changes;
mod store_connection;
mod telemetry;
mod upstream;
mod wake_pass;
mod wake_policy;
