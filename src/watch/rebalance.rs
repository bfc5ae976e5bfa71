//! With `--rebalance-watches`, evens out the counts of watches across the backends.

use std::time::Duration;

use super::watches::Watches;
use crate::balance::rebalance::next_moves;
use crate::config::Mode;

pub async fn keep_rebalancing(watches: &Watches) {
    let (mut joins_seen, mut left_to_ask) = (0, 0);
    loop {
        if !watches.view.snapshot().config.watches.rebalance {
            watches.registry.changed.notified().await;
            continue;
        }
        tokio::time::sleep(ROUND).await;
        let snapshot = watches.view.snapshot();
        let usable: Vec<_> = snapshot.backends.iter().filter(|state| state.usable).collect();
        // A backend that has just joined would answer old cursors with 410. They are refreshed during its slow start.
        if usable
            .iter()
            .any(|state| state.joined.is_some_and(|at| at.elapsed() < snapshot.config.balance.slow_start))
        {
            continue;
        }
        if snapshot.config.balance.mode == Mode::Source {
            // Each watch has one right place, and goes there once after every join.
            if std::mem::replace(&mut joins_seen, snapshot.joins) != snapshot.joins {
                left_to_ask = watches.registry.len();
            }
            watches.registry.ask_to_move(None, left_to_ask.min(ASKED_PER_ROUND));
            left_to_ask = left_to_ask.saturating_sub(ASKED_PER_ROUND);
        } else if let Some((from, count)) =
            next_moves(&usable.iter().map(|state| state.backend.watch_count()).collect::<Vec<_>>())
        {
            watches.registry.ask_to_move(Some(usable[from].backend.id), count);
        }
    }
}

const ROUND: Duration = Duration::from_millis(100);
const ASKED_PER_ROUND: usize = 20;
