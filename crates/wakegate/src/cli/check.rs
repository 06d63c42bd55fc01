//! `wakegate check`.

use crate::config::{self, Config, ConfigErrors};
use crate::downstream::ConnectionConfig;
use crate::state::pass_key::read_key_file;

/// Prints the warnings about `config` to standard error, and returns its summary. A missing
/// program is only a warning, since a config is often checked on another host.
pub fn check_config(config: &Config) -> Result<String, ConfigErrors> {
    validate_certificates(config)?;
    validate_secret_file(config)?;
    let mut warnings = config::collect_warnings(config);
    warnings.extend(config::find_missing_programs(config));
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
    let limits = config::describe_limits(config).join("\n");
    Ok(format!("{limits}\n\n{}", config::describe_functions(config)))
}

/// Loads the PEM files in `config.tls`, so that an invalid one is reported as a config error.
pub fn validate_certificates(config: &Config) -> Result<(), ConfigErrors> {
    match ConnectionConfig::new(config) {
        Ok(_) => Ok(()),
        Err(error) => Err(ConfigErrors::from_message(format!("tls.certificates: {error:#}"))),
    }
}

/// Reads `wakes.secret_file` of `config`. A missing file is valid, since the gateway creates it.
fn validate_secret_file(config: &Config) -> Result<(), ConfigErrors> {
    let path = config.wakes.secret_file.as_deref();
    match path.filter(|path| config.uses_wake_passes() && path.exists()).map(read_key_file) {
        Some(Err(error)) => {
            Err(ConfigErrors::from_message(format!("wakes.secret_file: {error:#}")))
        }
        _ => Ok(()),
    }
}
