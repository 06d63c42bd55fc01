//! Selects the function for a request, and the rules that match it. No I/O.

mod conditions;
mod index;
mod path_glob;
mod router;
mod rule_matcher;
mod rule_set;

pub use conditions::MatchStrength;
pub use index::{FunctionIndex, RuleIndex};
pub use router::{RouteMatch, Router};
pub use rule_matcher::{MatchInput, RuleMatch, RuleMatcher};
