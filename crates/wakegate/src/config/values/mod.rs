//! The types of config values. Each is parsed from text, by serde and by clap alike, and the
//! parser rejects invalid values.

mod addresses;
mod conditions;
mod keywords;
mod names;
mod one_or_many;
mod paths;
mod quantities;
#[cfg(test)]
mod tests;
mod text_value;

pub use addresses::{Address, Network, UpstreamAddress, UpstreamHost};
pub use conditions::{HeaderCondition, HostName, PathGlob};
pub use keywords::{LimitKey, OnFailure, Protocol, RateHeaders, RuleKey, WakeOn};
pub use names::{Header, MethodName, Name, RuleName};
pub use one_or_many::OneOrMany;
pub use paths::{PathPrefix, ReadyPath, Route};
pub use quantities::{ConfigDuration, CpuUsage, RateSpec, Size};
