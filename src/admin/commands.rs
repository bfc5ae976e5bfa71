//! The routes that change something: drains and blocks.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::task::spawn_blocking;

use super::pages::{Page, json, text};
use super::report::{BlockRequest, MAX_BLOCK_TIME};
use super::reporter::Serving;
use crate::cluster::DrainError;
use crate::config::Endpoint;
use crate::downstream::SharedState;
use crate::overrides::Unblock;

pub struct Drain {
    pub backend: Endpoint,
    pub drained: bool,
    pub force: bool,
    /// Whether the other gateways are to do the same.
    pub is_for_all: bool,
}

pub async fn drain(serving: &Serving, Drain { backend, drained, force, is_for_all }: Drain) -> Page {
    let changed = match (is_for_all, drained) {
        (true, _) => serving.overrides.set_drained(&backend, drained, force),
        (false, true) => serving.cluster.drain(&backend, force),
        (false, false) => serving.cluster.undrain(&backend),
    };
    serving.overrides.save().await;
    match changed {
        Ok(()) => text(StatusCode::OK, "ok"),
        Err(error @ DrainError::Unknown(..)) => text(StatusCode::NOT_FOUND, error.to_string()),
        Err(error @ DrainError::Last(_)) => text(StatusCode::CONFLICT, error.to_string()),
    }
}

pub async fn block(
    serving: &Serving,
    shared: &Arc<SharedState>,
    BlockRequest { spec, seconds }: BlockRequest,
) -> Page {
    let duration = Duration::from_secs(seconds);
    if let Err(why) = spec.validate() {
        return text(StatusCode::BAD_REQUEST, why);
    } else if duration.is_zero() || duration > MAX_BLOCK_TIME {
        return text(StatusCode::BAD_REQUEST, "a block has to last from 1 s to 24 h");
    }
    let (shared, names): (_, Vec<_>) = (shared.clone(), spec.named_users().map(str::to_owned).collect());
    let seen =
        spawn_blocking(move || names.iter().filter_map(|name| shared.ledger.user_named(name)).collect());
    let seen: Vec<_> = seen.await.unwrap_or_default();
    let config = serving.snapshot.borrow().config.clone();
    let outcome = spec
        .check_targets(&seen, &config.callers.admin_groups)
        .and_then(|()| serving.overrides.block(spec, duration));
    serving.overrides.save().await;
    outcome.map_or_else(|why| text(StatusCode::CONFLICT, why), |()| text(StatusCode::OK, "ok"))
}

pub async fn unblock(serving: &Serving, which: &Unblock) -> Page {
    let lifted = serving.overrides.unblock(which);
    serving.overrides.save().await;
    json(&lifted)
}
