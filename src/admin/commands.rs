//! The routes that change something: drains and blocks.

use std::time::Duration;

use http::StatusCode;

use super::pages::{Page, json, text};
use super::report::{BlockRequest, MAX_BLOCK_TIME};
use super::reporter::Reporter;
use crate::cluster::DrainError;
use crate::config::Endpoint;
use crate::overrides::Unblock;

pub struct Drain {
    pub backend: Endpoint,
    pub drained: bool,
    pub force: bool,
    /// Whether the other gateways are to do the same.
    pub is_for_all: bool,
}

pub async fn drain(reporter: &Reporter, Drain { backend, drained, force, is_for_all }: Drain) -> Page {
    let changed = match (is_for_all, drained) {
        (true, _) => reporter.overrides.set_drained(&backend, drained, force),
        (false, true) => reporter.cluster.drain(&backend, force),
        (false, false) => reporter.cluster.undrain(&backend),
    };
    reporter.overrides.save().await;
    match changed {
        Ok(()) => text(StatusCode::OK, "ok"),
        Err(error @ DrainError::Unknown(..)) => text(StatusCode::NOT_FOUND, error.to_string()),
        Err(error @ DrainError::Last(_)) => text(StatusCode::CONFLICT, error.to_string()),
    }
}

pub async fn block(reporter: &Reporter, BlockRequest { spec, seconds }: BlockRequest) -> Page {
    let duration = Duration::from_secs(seconds);
    if let Err(why) = spec.validate() {
        return text(StatusCode::BAD_REQUEST, why);
    } else if duration.is_zero() || duration > MAX_BLOCK_TIME {
        return text(StatusCode::BAD_REQUEST, "a block has to last from 1 s to 24 h");
    }
    let names: Vec<_> = spec.named_users().map(str::to_owned).collect();
    let seen: Vec<_> = reporter
        .with_ledger(move |ledger| names.iter().filter_map(|name| ledger.user_named(name)).collect())
        .await;
    let config = reporter.config();
    let outcome = spec
        .check_targets(&seen, &config.callers.admin_groups)
        .and_then(|()| reporter.overrides.block(spec, duration));
    reporter.overrides.save().await;
    outcome.map_or_else(|why| text(StatusCode::CONFLICT, why), |()| text(StatusCode::OK, "ok"))
}

pub async fn unblock(reporter: &Reporter, which: &Unblock) -> Page {
    let lifted = reporter.overrides.unblock(which);
    reporter.overrides.save().await;
    json(&lifted)
}
