//! Child processes: how they are spawned, observed and terminated, and how their output is logged.

mod group;
mod init;
mod line_logger;
mod listeners;
mod output;
mod port;
mod recent_output;
mod run;
pub mod shim;
mod spawn;
mod table;

pub use group::ProcessGroup;
pub use init::run_init;
pub use listeners::find_listening_processes;
pub use port::{ReservedPort, substitute_port};
pub use recent_output::RecentOutput;
pub use run::{CommandError, CompletedCommand, run_command};
pub use spawn::SpawnOptions;
pub use table::{CLOCK_TICK, GroupUsage, ProcessSelector, ProcessTable};
