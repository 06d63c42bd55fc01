//! Detection of misspelled `WAKEGATE_LIMITS_*` variables, which clap would silently ignore.

use clap::CommandFactory;

use super::args::Command;
use crate::config::{ConfigErrors, suggest_similar_name};

const LIMITS_PREFIX: &str = "WAKEGATE_LIMITS_";

/// Returns an error for each misspelled limit variable in the process environment.
pub fn reject_unknown_variables() -> Result<(), ConfigErrors> {
    let command = Command::command();
    let arguments = command.get_subcommands().flat_map(clap::Command::get_arguments);
    let known_names: Vec<_> =
        arguments.filter_map(|argument| argument.get_env()?.to_str()).collect();
    let errors =
        std::env::vars_os().filter_map(|(name, _)| diagnose_variable(name.to_str()?, &known_names));
    ConfigErrors::ensure_empty(errors.collect())
}

/// Returns an error message if `name` has [`LIMITS_PREFIX`] and is not in `known_names`, or is a
/// known name without `LIMITS_`. Other `WAKEGATE_*` names are permitted, since Kubernetes defines
/// some for a service named `wakegate`.
fn diagnose_variable(name: &str, known_names: &[&str]) -> Option<String> {
    if known_names.contains(&name) {
        return None;
    }
    let suffix = name.strip_prefix(LIMITS_PREFIX).or(name.strip_prefix("WAKEGATE_"))?;
    let limit_name = format!("{LIMITS_PREFIX}{suffix}");
    if !name.starts_with(LIMITS_PREFIX) && !known_names.contains(&limit_name.as_str()) {
        return None;
    }
    Some(format!("unknown variable {name}.{}", suggest_similar_name(&limit_name, known_names)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN_NAMES: &[&str] = &["WAKEGATE_LIMITS_BURST", "WAKEGATE_LOG_LEVEL"];

    #[test]
    fn misspelled_limit_variable_is_an_error_with_suggestion() {
        for name in ["WAKEGATE_BURST", "WAKEGATE_LIMITS_BRUST"] {
            let expected =
                format!("unknown variable {name}. Did you mean `WAKEGATE_LIMITS_BURST`?");
            assert_eq!(diagnose_variable(name, KNOWN_NAMES), Some(expected));
        }
    }

    #[test]
    fn known_and_unrelated_variables_are_accepted() {
        for name in ["WAKEGATE_LIMITS_BURST", "WAKEGATE_SERVICE_HOST", "PATH"] {
            assert_eq!(diagnose_variable(name, KNOWN_NAMES), None);
        }
    }
}
