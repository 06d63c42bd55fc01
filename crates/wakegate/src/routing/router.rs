//! Maps a host and a path to a function.

use ahash::AHashMap;

use super::index::FunctionIndex;
use crate::config::{Function, normalize_function_id};
use crate::http_util::path::{iter_prefixes, iter_segments, normalize_host, normalize_path};

/// The routes of one config. The cost of a lookup does not depend on their number.
#[derive(Default)]
pub struct Router {
    by_host: AHashMap<String, PrefixTable>,
    any_host: PrefixTable,
    by_function_id: AHashMap<String, InvokeTarget>,
}

/// The result of routing a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteMatch {
    pub function: FunctionIndex,
    /// The number of leading path segments that are removed before the request is forwarded.
    pub stripped_segment_count: usize,
}

/// The function behind `/function/ID`.
struct InvokeTarget {
    function: FunctionIndex,
    /// If false, only requests on `internal_listen` may use this route.
    is_public: bool,
}

#[derive(Default)]
struct PrefixTable {
    routes: AHashMap<Vec<u8>, RouteMatch>,
    /// The largest segment count among the keys of `routes`.
    max_depth: usize,
}

impl Router {
    pub fn new(functions: &[Function]) -> Self {
        let mut router = Self::default();
        for (index, function) in functions.iter().enumerate() {
            let index = FunctionIndex::new(index);
            let target = InvokeTarget { function: index, is_public: function.is_invocable() };
            router.by_function_id.insert(function.get_id(), target);
            for route in function.routes.iter() {
                let table = match &route.host {
                    Some(host) => router.by_host.entry(host.clone()).or_default(),
                    None => &mut router.any_host,
                };
                let depth = route.prefix.get_depth();
                let stripped_segment_count = if function.strip_prefix { depth } else { 0 };
                let route_match = RouteMatch { function: index, stripped_segment_count };
                table.routes.insert(route.prefix.normalized.clone(), route_match);
                table.max_depth = table.max_depth.max(depth);
            }
        }
        router
    }

    /// Finds the route for `host` and `path`.
    ///
    /// The precedence is: routes with a host, `/function/ID`, routes without a host. If the request
    /// `is_internal`, `/function/ID` comes first.
    pub fn find_route(
        &self,
        host: Option<&str>,
        path: &str,
        is_internal: bool,
    ) -> Option<RouteMatch> {
        if !path.starts_with('/') {
            return None;
        }
        let path = normalize_path(path.as_bytes());
        let specific_route = if is_internal {
            self.find_by_function_id(&path, true).or_else(|| self.find_by_host(host, &path))
        } else {
            self.find_by_host(host, &path).or_else(|| self.find_by_function_id(&path, false))
        };
        specific_route.or_else(|| self.any_host.find_longest_prefix(&path))
    }

    fn find_by_host(&self, host: Option<&str>, path: &[u8]) -> Option<RouteMatch> {
        if self.by_host.is_empty() {
            return None;
        }
        self.by_host.get(&*normalize_host(host?))?.find_longest_prefix(path)
    }

    fn find_by_function_id(&self, path: &[u8], is_internal: bool) -> Option<RouteMatch> {
        let segment = iter_segments(path.strip_prefix(b"/function/")?).next()?;
        let function_id = normalize_function_id(str::from_utf8(segment).ok()?);
        let target = self.by_function_id.get(function_id)?;
        (target.is_public || is_internal)
            .then_some(RouteMatch { function: target.function, stripped_segment_count: 2 })
    }
}

impl PrefixTable {
    fn find_longest_prefix(&self, path: &[u8]) -> Option<RouteMatch> {
        let prefixes = iter_prefixes(path, self.max_depth);
        prefixes.filter_map(|prefix| self.routes.get(prefix)).last().copied()
    }
}
