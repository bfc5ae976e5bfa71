//! What the rules have granted one request.

use std::sync::Arc;

use super::limiter::Permit;
use super::rules::Rule;

#[derive(Default)]
pub struct Grant {
    /// The rule that matched, if it names backends.
    pub route: Option<Arc<Rule>>,
    /// The request holds these until it ends.
    pub permits: Vec<Permit>,
}
