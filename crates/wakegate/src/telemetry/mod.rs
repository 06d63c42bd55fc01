//! Metrics, the process log and the access log. No function here blocks a request on I/O.

pub mod access_log;
mod function_stats;
mod lifecycle_events;
pub mod log;
mod metrics;
mod refusal_counts;
mod request_id;
mod ring_buffer;
mod text;
mod top_clients;
mod wake_history;
mod writer;

pub use function_stats::{FunctionStats, STATUS_CLASSES};
pub use lifecycle_events::{LifecycleEvent, LifecycleEventKind, LifecycleEventQueue};
pub use log::{get_logged_warnings, warn_once};
pub use metrics::{Metrics, TrafficSample};
pub use refusal_counts::{RefusalCount, RefusalCounts};
pub use request_id::get_or_create_request_id;
pub use text::{escape_control_chars, truncate_for_log};
pub use top_clients::{RefusedClient, TopClients};
pub use wake_history::{WakeRecord, WakeTrigger};
pub use writer::NonBlockingWriter;
