//! The config: its schema, parsing, validation, warnings and summary.
//!
//! [`Config::load`] runs `parse` and then `validate`. Both report through `diagnostics`.

mod backend;
mod diagnostics;
mod document;
mod parse;
mod programs;
mod schema;
mod secret;
mod serde_messages;
mod summary;
#[cfg(test)]
mod tests;
mod tokens;
mod validate;
mod values;
mod warnings;

use std::io::{self, Read};
use std::path::Path;

pub use backend::{Backend, LaunchSpec};
pub use diagnostics::{ConfigErrors, suggest_similar_name};
pub use programs::find_missing_programs;
pub use schema::*;
pub use secret::Secret;
pub use summary::{describe_functions, describe_limits};
pub use tokens::{TokenEntry, parse_tokens};
pub use values::*;
pub use warnings::collect_warnings;

const MAX_FILE_BYTES: u64 = 16 << 20;

impl Config {
    /// Reads and validates the file at `path`. `apply_overrides` runs before validation, to apply
    /// flags and environment variables.
    pub fn load(
        path: &Path,
        apply_overrides: impl FnOnce(&mut Self),
    ) -> Result<Self, ConfigErrors> {
        let file_name = path.display().to_string();
        let to_config_error = |error| ConfigErrors::from_message(format!("{file_name}: {error}"));
        let text = read_config_file(path).map_err(to_config_error)?;
        let absolute_path = std::path::absolute(path).map_err(to_config_error)?;
        Self::from_toml(&text, &file_name, |config| {
            apply_overrides(config);
            config.resolve_relative_paths(absolute_path.parent().unwrap_or(&absolute_path));
            config.load_tokens();
        })
    }

    /// Validates a config that was built in code, so errors have no file or line.
    pub fn into_validated(mut self) -> Result<Self, ConfigErrors> {
        self.resolve_backends();
        let diagnostics = validate::validate_config(&self);
        ConfigErrors::ensure_empty(diagnostics.iter().map(ToString::to_string).collect())?;
        Ok(self)
    }

    /// Parses and validates `text`. `file_name` is the prefix of each error message.
    fn from_toml(
        text: &str,
        file_name: &str,
        apply_overrides: impl FnOnce(&mut Self),
    ) -> Result<Self, ConfigErrors> {
        let (mut config, mut source) = parse::parse_config(text, file_name)?;
        apply_overrides(&mut config);
        config.resolve_backends();
        for diagnostic in validate::validate_config(&config) {
            source.add_diagnostic(&diagnostic);
        }
        ConfigErrors::ensure_empty(source.format_errors())?;
        Ok(config)
    }

    /// An unreadable file is not an error, so that deleting it revokes its tokens at a reload.
    fn load_tokens(&mut self) {
        for auth in self.rules.iter_mut().filter_map(|rule| rule.auth.as_mut()) {
            let entries = read_limited_file(&auth.tokens_file).and_then(tokens::parse_tokens_file);
            auth.tokens = Some(entries.map(Into::into).map_err(|error| error.to_string()));
        }
    }

    fn resolve_backends(&mut self) {
        for function in &mut self.functions {
            function.resolve_backend();
        }
    }

    /// Resolves every relative path in the config against `directory`.
    fn resolve_relative_paths(&mut self, directory: &Path) {
        let mut paths = Vec::from_iter(&mut self.state_file);
        paths.extend(&mut self.wakes.secret_file);
        paths.extend(
            self.rules.iter_mut().filter_map(|rule| Some(&mut rule.auth.as_mut()?.tokens_file)),
        );
        if let Some(access_log) = &mut self.access_log
            && access_log.as_os_str() != "-"
        {
            paths.push(access_log);
        }
        for certificate in self.tls.iter_mut().flat_map(|tls| &mut tls.certificates) {
            paths.extend([&mut certificate.cert, &mut certificate.key]);
        }
        for function in &mut self.functions {
            paths.push(&mut function.dir);
            if let Some(UpstreamAddress::Unix(socket_path)) = &mut function.upstream {
                paths.push(socket_path);
            }
        }
        for path in paths {
            *path = directory.join(&*path);
        }
    }
}

fn read_config_file(path: &Path) -> io::Result<String> {
    io::read_to_string(read_limited_file(path)?.as_slice())
}

/// Fails if the file at `path` is larger than [`MAX_FILE_BYTES`].
fn read_limited_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!(
            "file size must be at most {}",
            Size(MAX_FILE_BYTES)
        )));
    }
    Ok(content)
}
