//! Lookup and removal of values in a TOML document that retains source spans.

use toml::Spanned;
use toml::de::DeValue;

use super::diagnostics::PathSegment;

/// A TOML value with its byte range in the source text.
pub(super) type Node<'text> = Spanned<DeValue<'text>>;

/// Returns the path from `node` to the innermost key or value that starts at the byte `offset`.
pub(super) fn find_path_at_offset(node: &Node<'_>, offset: usize) -> Option<Vec<PathSegment>> {
    match node.get_ref() {
        DeValue::Table(table) => {
            for (key, child) in table.iter() {
                let child_path = find_path_at_offset(child, offset);
                if child_path.is_some() || key.span().start == offset {
                    let mut path = child_path.unwrap_or_default();
                    path.insert(0, PathSegment::Key(key.get_ref().to_string()));
                    return Some(path);
                }
            }
        }
        DeValue::Array(items) => {
            for (index, child) in items.iter().enumerate() {
                if let Some(mut path) = find_path_at_offset(child, offset) {
                    path.insert(0, PathSegment::Index(index));
                    return Some(path);
                }
            }
        }
        _ => {}
    }
    (node.span().start == offset).then(Vec::new)
}

/// Returns the byte offset of the value at `path` or, if it is absent, of its nearest ancestor.
pub(super) fn get_offset(mut node: &Node<'_>, path: &[PathSegment]) -> usize {
    for segment in path {
        let child = match segment {
            PathSegment::Key(key) => node.get_ref().get(key),
            PathSegment::Index(index) => node.get_ref().get(index),
        };
        let Some(child) = child else { break };
        node = child;
    }
    node.span().start
}

/// Removes the value at `path`, a non-empty result of [`find_path_at_offset`] for `node`.
pub(super) fn remove_value(node: &mut Node<'_>, path: &[PathSegment]) {
    match (node.get_mut(), path) {
        (DeValue::Table(table), [PathSegment::Key(key)]) => {
            table.remove(key.as_str());
        }
        (DeValue::Array(items), [PathSegment::Index(index)]) => {
            *items = items[..*index].iter().chain(&items[index + 1..]).cloned().collect();
        }
        (DeValue::Table(table), [PathSegment::Key(key), child_path @ ..]) => {
            if let Some(child) = table.get_mut(key.as_str()) {
                remove_value(child, child_path);
            }
        }
        (DeValue::Array(items), [PathSegment::Index(index), child_path @ ..]) => {
            remove_value(&mut items.as_mut()[*index], child_path);
        }
        _ => unreachable!("path was found in this document"),
    }
}
