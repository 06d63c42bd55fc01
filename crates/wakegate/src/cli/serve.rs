//! `wakegate run` and `wakegate serve`.

use std::path::Path;
use std::sync::Arc;

use super::args::{ConfigArgs, LoggingArgs, RunArgs};
use super::check::validate_certificates;
use crate::activator::run_init;
use crate::admin::AdminHandler;
use crate::config::{Config, ConfigErrors, find_missing_programs};
use crate::server::{ConfigLoader, run_server};
use crate::telemetry::log::init_logging;

/// `wakegate run`. A missing program is an error, since there is no other function to serve.
pub fn serve_single_function(args: RunArgs) -> anyhow::Result<()> {
    let config = args.build_config()?;
    ConfigErrors::ensure_empty(find_missing_programs(&config))?;
    run_gateway(args.logging, None, Arc::new(move || Ok(config.clone())))
}

/// `wakegate serve`. A missing program is a warning, at start-up and on reload: wakes of its
/// function fail until the program exists, and other functions are unaffected.
pub fn serve_config_file(
    args: ConfigArgs,
    control_socket_path: Option<&Path>,
    logging: LoggingArgs,
) -> anyhow::Result<()> {
    let load_config = move || -> anyhow::Result<Config> {
        let config = args.load_config()?;
        validate_certificates(&config)?;
        for warning in find_missing_programs(&config) {
            tracing::warn!("{warning}");
        }
        Ok(config)
    };
    run_gateway(logging, control_socket_path, Arc::new(load_config))
}

/// Runs the server until shutdown. `load_config` is called at start-up and on each reload.
fn run_gateway(
    logging: LoggingArgs,
    control_socket_path: Option<&Path>,
    load_config: ConfigLoader,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if std::process::id() == 1 {
        std::process::exit(runtime.block_on(run_init())?);
    }
    let log_writer = init_logging(logging.log_format, logging.log_level)?;
    let config = load_config()?;
    let result =
        runtime.block_on(run_server(config, load_config, control_socket_path, AdminHandler::new));
    runtime.shutdown_background();
    log_writer.flush();
    result
}
