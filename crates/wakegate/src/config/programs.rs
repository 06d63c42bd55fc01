//! Checks that the programs and working directories of functions exist on this host.

use std::collections::HashMap;

use super::backend::Backend;
use super::schema::Config;

/// Returns one message for each missing directory, and each missing or non-executable program.
pub fn find_missing_programs(config: &Config) -> Vec<String> {
    let inherited_search_path = std::env::var_os("PATH");
    // Functions often share an interpreter, and each status request repeats this search.
    let mut lookup_cache = HashMap::new();
    let mut messages = Vec::new();
    for function in &config.functions {
        let commands = match function.get_backend() {
            Backend::Command { argv } => vec![argv],
            Backend::StartStop { start, stop, .. } => vec![start, stop],
            Backend::External { .. } => continue,
        };
        let id = function.get_id();
        let directory = &function.dir;
        if !directory.is_dir() {
            messages
                .push(format!("function `{id}`: directory {} was not found", directory.display()));
            continue;
        }
        let search_path = match function.env.expose().get("PATH") {
            Some(search_path) => Some(search_path.as_ref()),
            None => inherited_search_path.as_deref(),
        };
        for program in
            commands.into_iter().chain(&function.busy_command).filter_map(|argv| argv.first())
        {
            let is_executable = *lookup_cache
                .entry((program, search_path, directory))
                .or_insert_with(|| which::which_in(program, search_path, directory).is_ok());
            if !is_executable {
                messages.push(format!(
                    "function `{id}`: program {program:?} was not found, or is not executable"
                ));
            }
        }
    }
    messages.dedup();
    messages
}
