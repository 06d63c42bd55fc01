//! Deserialization of TOML text. It continues after an error, and reports each with its line.

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostics::{ConfigErrors, Diagnostic, PathSegment, format_key_path};
use super::document::{Node, find_path_at_offset, get_offset, remove_value};
use super::schema::Config;
use super::serde_messages::rewrite_serde_message;

const MAX_REPORTED_ERRORS: usize = 50;

/// A parsed file, which maps key paths to line numbers and accumulates errors.
pub(super) struct ConfigSource<'text> {
    text: &'text str,
    file_name: &'text str,
    root: Node<'text>,
    /// Byte offset and message.
    errors: Vec<(usize, String)>,
    /// Byte offsets of the tables and arrays from which an invalid value was removed.
    modified_offsets: Vec<usize>,
}

/// Deserializes `text`. Invalid values are omitted from the returned config and recorded in the
/// [`ConfigSource`], so that validation can report further errors. Returns `Err` if no config can
/// be built, as after a syntax error.
pub(super) fn parse_config<'text>(
    text: &'text str,
    file_name: &'text str,
) -> Result<(Config, ConfigSource<'text>), ConfigErrors> {
    let table =
        DeTable::parse(text).map_err(|error| format_syntax_error(text, file_name, &error))?;
    let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
    let mut source =
        ConfigSource { text, file_name, root, errors: Vec::new(), modified_offsets: Vec::new() };
    match source.deserialize_with_recovery() {
        Some(config) => Ok((config, source)),
        None => Err(ConfigErrors(source.format_errors())),
    }
}

impl ConfigSource<'_> {
    /// Records `diagnostic`, unless a value was removed from its table: the diagnostic could then
    /// be a false consequence of the missing value.
    pub fn add_diagnostic(&mut self, diagnostic: &Diagnostic) {
        let table_path = match &diagnostic.path[..] {
            path @ [_, PathSegment::Index(_), ..] => &path[..2],
            path => &path[..path.len().min(1)],
        };
        let is_table_modified = self
            .modified_offsets
            .iter()
            .filter_map(|&offset| find_path_at_offset(&self.root, offset))
            .any(|modified_path| modified_path.starts_with(table_path));
        if !is_table_modified {
            self.errors.push((get_offset(&self.root, &diagnostic.path), diagnostic.to_string()));
        }
    }

    /// Formats the first [`MAX_REPORTED_ERRORS`] errors, in source order.
    pub fn format_errors(mut self) -> Vec<String> {
        self.errors.sort();
        self.errors.truncate(MAX_REPORTED_ERRORS);
        let errors = self.errors.iter();
        errors
            .map(|(offset, message)| format_error(self.text, self.file_name, *offset, message))
            .collect()
    }

    /// serde stops at the first error, so this removes the invalid value and retries.
    fn deserialize_with_recovery(&mut self) -> Option<Config> {
        while self.errors.len() < MAX_REPORTED_ERRORS {
            let table = Spanned::new(self.root.span(), self.root.get_ref().as_table()?.clone());
            let error = match Config::deserialize(toml::de::Deserializer::from(table)) {
                Ok(config) => return Some(config),
                Err(error) => error,
            };
            let offset = error.span().map_or(0, |span| span.start);
            let path = find_path_at_offset(&self.root, offset).unwrap_or_default();
            let is_caused_by_removal = self.modified_offsets.contains(&offset)
                && error.message().starts_with("missing field");
            if !is_caused_by_removal {
                let message = rewrite_serde_message(error.message());
                self.errors.push((offset, format!("{}: {message}", format_key_path(&path))));
            }
            let (_, parent_path) = path.split_last()?;
            self.modified_offsets.push(get_offset(&self.root, parent_path));
            remove_value(&mut self.root, &path);
        }
        None
    }
}

/// Quotes the source only for a duplicate key, since any other span could contain a secret.
fn format_syntax_error(text: &str, file_name: &str, error: &toml::de::Error) -> ConfigErrors {
    let span = error.span().unwrap_or(0..0);
    let message = match text.get(span.clone()) {
        Some(key) if error.message().contains("duplicate") => format!("{} {key}", error.message()),
        _ => error.message().into(),
    };
    ConfigErrors::from_message(format_error(text, file_name, span.start, message.trim_end()))
}

/// Prefixes `message` with `file_name` and the line number of the byte `offset` in `text`.
fn format_error(text: &str, file_name: &str, offset: usize, message: &str) -> String {
    let line_number = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
    format!("{file_name}:{line_number}: {message}")
}
