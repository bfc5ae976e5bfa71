//! What the guard tells an operator.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::clock::{UnixSeconds, date};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GuardReport {
    /// Whether the guard holds lists. Otherwise it only says whose it would hold.
    pub enabled: bool,
    /// The ratio between cheap requests' latency and their usual one.
    pub slowdown: f64,
    /// The lists that may be in flight. It is `None` unless the guard is holding, or would be.
    pub limit: Option<f64>,
    pub waiting: usize,
    /// The present episode, or else the last.
    pub episode: Option<Episode>,
}

/// A time in which the guard held lists, or would have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Episode {
    /// The users whose lists are held. The list is empty if everyone's are.
    pub users: Vec<String>,
    pub began: UnixSeconds,
    pub ended: Option<UnixSeconds>,
}

impl Episode {
    pub fn whom(&self) -> String {
        if self.users.is_empty() { "everyone".into() } else { self.users.join(", ") }
    }
}

impl fmt::Display for GuardReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { slowdown, waiting, .. } = self;
        match (self.enabled, self.episode.as_ref().map(|episode| (episode.whom(), episode.ended))) {
            (true, None) => write!(f, "The guard is on, and has held nobody."),
            (false, None) => write!(f, "The guard is off, and would have held nobody."),
            (true, Some((whom, None))) => write!(
                f,
                "The guard is holding the lists of {whom}: {:.1} at a time, with {waiting} waiting. Cheap requests \
                 take {slowdown:.1} times as long as usual.",
                self.limit.unwrap_or_default()
            ),
            (false, Some((whom, None))) => write!(
                f,
                "With --guard, the lists of {whom} would be held now. Cheap requests take {slowdown:.1} times as \
                 long as usual."
            ),
            (true, Some((whom, Some(end)))) => {
                write!(f, "The guard held the lists of {whom} until {}.", date(end))
            }
            (false, Some((whom, Some(end)))) => {
                write!(f, "With --guard, the lists of {whom} would have been held until {}.", date(end))
            }
        }
    }
}
