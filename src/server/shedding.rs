//! The timer behind load-aware GOAWAY.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::backend::Roster;
use crate::balance::shed::Shedder;
use crate::config::Mode;
use crate::proxy::Homes;

/// Only in `connection` mode does a client's connection decide its backend.
pub async fn keep_shedding(homes: &Homes, roster: &watch::Receiver<Arc<Roster>>) {
    let (mut shedder, mut places) = (Shedder::default(), Vec::new());
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let roster = roster.borrow().clone();
        let balance = &roster.config.balance;
        if balance.mode != Mode::Connection {
            continue;
        }
        let usable = || roster.members.iter().filter(|member| member.usable);
        let backends: Vec<_> = usable().map(|member| &*member.backend).collect();
        let ids: Vec<_> = backends.iter().map(|backend| backend.id).collect();
        if std::mem::replace(&mut places, ids) != places {
            shedder.places_changed();
        }
        // A backend in slow start would turn away most of the clients that were sent to it.
        let warming =
            usable().any(|member| member.joined.is_some_and(|at| at.elapsed() < balance.slow_start));
        homes.tick(&backends, (balance.goaway_chance > 0.0 && !warming).then_some(&mut shedder));
        for out in roster.members.iter().filter(|member| !member.usable) {
            out.backend.homed_load.store(0, std::sync::atomic::Ordering::Relaxed);
        }
    }
}
