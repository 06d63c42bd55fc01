//! The subcommands. The exit code is 0 on success, 2 for invalid arguments or an invalid config,
//! and 1 for any other error.

mod args;
mod check;
mod environment;
mod reload;
mod replay;
mod serve;
mod status;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::activator::shim;
use crate::config::{ConfigErrors, build_json_schema};
use args::Command;

/// The entry point of the `wakegate` binary.
pub fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    let result = match arguments.next() {
        Some(first) if first == shim::SHIM_ARGUMENT => {
            shim::run_shim(arguments).map_err(Into::into)
        }
        _ => dispatch_command(Command::parse()),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A closed standard output, as in `wakegate check | head`, is not a failure.
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    for line in format!("{error:#}").lines() {
        eprintln!("error: {line}");
    }
    ExitCode::from(if error.is::<ConfigErrors>() { 2 } else { 1 })
}

fn dispatch_command(command: Command) -> anyhow::Result<()> {
    environment::reject_unknown_variables()?;
    let output = match command {
        Command::Run(args) => return serve::serve_single_function(*args),
        Command::Serve { config, control_socket, logging } => {
            return serve::serve_config_file(config, control_socket.as_deref(), logging);
        }
        Command::Reload { control_socket } => reload::reload_gateway(&control_socket)?,
        Command::Check(args) => check::check_config(&args.load_config()?)?,
        Command::Status(args) => status::query_status(args)?,
        Command::Replay(args) => replay::run_replay(&args)?,
        Command::Schema => serde_json::to_string_pretty(&build_json_schema())? + "\n",
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "wakegate", &mut script);
            String::from_utf8(script)?
        }
    };
    Ok(io::stdout().write_all(output.as_bytes())?)
}
