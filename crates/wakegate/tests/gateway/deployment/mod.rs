//! The files in `deploy/` and the manual's deployment recipes, run with the real programs.

mod activators;
mod commands;
mod container;
mod podman;
mod proxies;
mod schema;
mod systemd;
