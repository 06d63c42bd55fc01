//! Counts the active requests of a connection.

use std::sync::Arc;

use super::connection_state::ConnectionState;
use super::stream_state::StreamState;
use crate::runtime::clock::MonotonicTime;

/// One direction of a request. Either may outlive the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    RequestBody,
    Response,
}

/// Keeps one direction of a request active until it is dropped.
pub struct ActiveRequestGuard {
    connection: Arc<ConnectionState>,
    /// `None` over HTTP/1.
    stream: Option<Arc<StreamState>>,
    direction: Direction,
}

impl ActiveRequestGuard {
    /// Starts a request on `connection`. Returns the guard of its response and, if `has_body`, the
    /// guard of its body.
    pub fn begin_request(
        connection: &Arc<ConnectionState>,
        stream: Option<&Arc<StreamState>>,
        has_body: bool,
    ) -> (Self, Option<Self>) {
        let mut fields = connection.lock();
        fields.activity.begin_request(has_body, MonotonicTime::now());
        fields.has_unflushed_response = true;
        drop(fields);
        let build_guard =
            |direction| Self { connection: connection.clone(), stream: stream.cloned(), direction };
        (build_guard(Direction::Response), has_body.then(|| build_guard(Direction::RequestBody)))
    }

    pub fn get_connection(&self) -> &ConnectionState {
        &self.connection
    }
}

impl Drop for ActiveRequestGuard {
    fn drop(&mut self) {
        let stream_releases_slot = self.stream.as_ref().map(|stream| stream.end_direction());
        let mut fields = self.connection.lock();
        fields.activity.active_count -= 1;
        fields.activity.last_activity_at = MonotonicTime::now();
        if self.direction == Direction::Response {
            fields.activity.is_responding = false;
        }
        match stream_releases_slot {
            Some(true) => fields.admitted_count -= 1,
            None if fields.activity.active_count == 0 => fields.admitted_count = 0,
            Some(false) | None => {}
        }
    }
}
