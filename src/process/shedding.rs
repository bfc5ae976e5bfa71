//! The timer behind load-aware GOAWAY.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;

use crate::balance::shed::{Shedder, Tenant};
use crate::cluster::Roster;
use crate::config::{Balance, Mode};
use crate::downstream::{Census, Homes, Retirement};
use crate::replicas::Replica;

pub async fn keep_shedding(homes: &Homes, replica: &Replica, roster: &watch::Receiver<Arc<Roster>>) {
    let mut backends = Places { shedder: Shedder::new(BACKEND_TRANSIT_TICKS), names: Vec::new() };
    let mut replicas = Places { shedder: Shedder::new(REPLICA_TRANSIT_TICKS), names: Vec::new() };
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let roster = roster.borrow().clone();
        let config = &roster.config;
        // Only in `connection` mode does a client's connection decide its backend.
        let by_connection = config.balance.mode == Mode::Connection;
        if !by_connection && !config.replicas.balance {
            continue;
        }
        let census = homes.census();
        if by_connection {
            even_backends(&census, &roster, &mut backends);
        }
        if config.replicas.balance {
            even_replicas(&census, replica, &config.balance, &mut replicas);
        }
    }
}

/// A shedder, and the places that it is evening.
struct Places {
    shedder: Shedder,
    names: Vec<String>,
}

impl Places {
    fn shed(&mut self, names: Vec<String>, loads: &[f64], tenants: &[Tenant], arrivals: usize) -> Vec<usize> {
        // Peers vanish for a moment with any error from the API, and that is no change.
        if !names.is_empty() && std::mem::replace(&mut self.names, names) != self.names {
            self.shedder.places_changed();
        }
        self.shedder.tick(loads, tenants, arrivals, &mut fastrand::Rng::new())
    }
}

fn even_backends(census: &Census, roster: &Roster, places: &mut Places) {
    let (balance, usable): (_, Vec<_>) =
        (&roster.config.balance, roster.members.iter().filter(|member| member.usable).collect());
    let (mut loads, mut tenants, mut clients) = (vec![0.0; usable.len()], Vec::new(), Vec::new());
    for client in &census.clients {
        if let Some(place) = usable.iter().position(|member| member.backend.id == client.home) {
            loads[place] += client.weight;
            if client.is_among(balance.goaway_clients) {
                tenants.push(Tenant { place, weight: client.weight });
                clients.push(client);
            }
        }
    }
    // A backend in slow start would turn away most of the clients that were sent to it.
    let warming =
        usable.iter().any(|member| member.joined.is_some_and(|at| at.elapsed() < balance.slow_start));
    if balance.goaway_chance > 0.0 && !warming {
        let names = usable.iter().map(|member| member.backend.name.to_string()).collect();
        for index in places.shed(names, &loads, &tenants, census.arrivals) {
            loads[tenants[index].place] -= tenants[index].weight;
            clients[index].retire(Retirement::Overload);
        }
    }
    for member in &roster.members {
        let load = usable
            .iter()
            .position(|usable| usable.backend.id == member.backend.id)
            .map_or(0.0, |place| loads[place]);
        member.backend.homed_load.store((load * 1000.0) as u64, Relaxed);
    }
}

/// This gateway is place 0, and the only one whose clients it can send away.
fn even_replicas(census: &Census, replica: &Replica, balance: &Balance, places: &mut Places) {
    let movable: Vec<_> =
        census.clients.iter().filter(|client| client.is_among(balance.goaway_clients)).collect();
    let tenants: Vec<_> = movable.iter().map(|client| Tenant { place: 0, weight: client.weight }).collect();
    let own = census.clients.iter().fold(0.0, |sum, client| sum + client.weight);
    replica.load.set(own);
    let (names, peers): (Vec<_>, Vec<_>) = replica.peer_loads().into_iter().unzip();
    if balance.goaway_chance > 0.0 {
        for index in places.shed(names, &[&[own], &peers[..]].concat(), &tenants, census.arrivals) {
            movable[index].retire(Retirement::Replicas);
        }
    }
}

/// A quiet client comes back when it renews its watch, within ten minutes.
const BACKEND_TRANSIT_TICKS: u32 = 600;
/// One that goes to a peer is not seen again, but shows in that peer's Lease within about this time.
const REPLICA_TRANSIT_TICKS: u32 = 6;
