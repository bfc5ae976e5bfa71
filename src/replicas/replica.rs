//! Renews this gateway's Lease, reads its peers', and keeps the endpoints in step.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::endpoints::{self, EndpointPublisher};
use super::lease::{self, Report};
use super::peers::Peers;
use crate::cluster::{ApiClient, ApiError, ClusterSnapshot};
use crate::telemetry::Metrics;

/// This gateway as one of several.
pub struct Replica {
    name: String,
    snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    metrics: Arc<Metrics>,
    /// What to publish, in requests a second.
    pub load: Cell<f64>,
    /// The name and load of each peer that is sharing.
    peer_loads: RefCell<Vec<(String, f64)>>,
    state: tokio::sync::Mutex<State>,
}

struct State {
    api: ApiClient,
    peers: Peers,
    publisher: EndpointPublisher,
    /// What the Lease says, if there is one.
    reported: Option<Report>,
}

/// What this gateway's address is to be in the endpoints.
#[derive(Clone, Copy)]
enum Role {
    Listed(SocketAddr),
    Withdrawn(SocketAddr),
}

impl Replica {
    pub fn new(snapshot: watch::Receiver<Arc<ClusterSnapshot>>, metrics: Arc<Metrics>) -> Self {
        let state = State {
            api: ApiClient::new(snapshot.clone()),
            peers: Peers::default(),
            publisher: EndpointPublisher::default(),
            reported: None,
        };
        // Random, so that several can run on one host, and a successor is not taken for its predecessor.
        let name = format!("gateway-{:016x}", fastrand::u64(..));
        Self {
            name,
            snapshot,
            metrics,
            load: Cell::new(0.0),
            peer_loads: RefCell::default(),
            state: state.into(),
        }
    }

    pub fn peer_loads(&self) -> Vec<(String, f64)> {
        self.peer_loads.borrow().clone()
    }

    /// Ends only when it is dropped.
    pub async fn keep_renewing(&self) {
        loop {
            let snapshot = self.snapshot.borrow().clone();
            let settings = &snapshot.config.replicas;
            if !settings.balance && settings.publish.is_none() {
                self.leave().await;
            } else if snapshot.can_serve() {
                let report =
                    Report { load: settings.balance.then(|| self.load.get()), address: settings.publish };
                let state = &mut *self.state.lock().await;
                let outcome = self.exchange(state, report, snapshot.joins).await;
                state.api.note(outcome.as_ref().err());
                if outcome.is_err() {
                    state.peers.missed_a_list();
                }
                *self.peer_loads.borrow_mut() = state.peers.loads();
            } else {
                self.peer_loads.take();
            }
            self.metrics.replica_peers.set(self.peer_loads.borrow().len() as i64);
            tokio::time::sleep(lease::RENEW_INTERVAL).await;
        }
    }

    /// Takes this gateway out of the endpoints and removes its Lease. Returns whether it was published.
    pub async fn leave(&self) -> bool {
        let state = &mut *self.state.lock().await;
        let Some(report) = state.reported.take() else { return false };
        let leave = async {
            let mut outcome = lease::delete(&mut state.api, &self.name, None).await;
            // Further tries are for a peer that wrote between this one's read and its write.
            for role in [report.address.map(Role::Withdrawn); 3].into_iter().flatten() {
                outcome = self.reconcile(state, Some(role)).await;
                if outcome.is_ok() {
                    break;
                }
            }
            outcome
        };
        let outcome = tokio::time::timeout(LEAVE_TIMEOUT, leave)
            .await
            .unwrap_or(Err(ApiError::Unanswered("it took too long".into())));
        state.api.note(outcome.as_ref().err());
        self.peer_loads.take();
        report.address.is_some()
    }

    /// After a takeover the address lives on in the successor. The Lease keeps claiming it until the
    /// successor's does, but no longer counts as a replica with a load.
    pub async fn hand_over(&self) {
        let state = &mut *self.state.lock().await;
        if let Some(report) = state.reported.take() {
            let report = Report { load: None, ..report };
            let _ =
                tokio::time::timeout(LEAVE_TIMEOUT, lease::renew(&mut state.api, &self.name, &report)).await;
        }
    }

    /// The Lease comes first: peers remove an address that no Lease claims.
    async fn exchange(&self, state: &mut State, report: Report, joins: u64) -> Result<(), ApiError> {
        let was_published = state.reported.replace(report).and_then(|old| old.address);
        lease::renew(&mut state.api, &self.name, &report).await?;
        state.publisher.note_joins(joins);
        let role = report.address.map(Role::Listed).or(was_published.map(Role::Withdrawn));
        match self.reconcile(state, role).await {
            // A peer has written first, and the next round will see what.
            Err(ApiError::Conflict) => {}
            outcome => outcome?,
        }
        if let Some((name, version)) = state.peers.long_dead() {
            lease::delete(&mut state.api, &name, Some(&version)).await?;
        }
        Ok(())
    }

    /// The endpoints are read before the Leases, so that every address in them has had its Lease made.
    async fn reconcile(&self, state: &mut State, role: Option<Role>) -> Result<(), ApiError> {
        let current = if role.is_some() { Some(endpoints::read(&mut state.api).await?) } else { None };
        let leases = lease::list(&mut state.api).await?;
        state.peers.observe(leases.into_iter().filter(|lease| lease.name != self.name), Instant::now());
        let (Some(current), Some(role)) = (current, role) else { return Ok(()) };
        let mut peers = state.peers.addresses();
        let own = match role {
            Role::Listed(address) => Some(address),
            Role::Withdrawn(address) => {
                // A predecessor's Lease may still claim it.
                peers.retain(|peer| *peer != address);
                None
            }
        };
        state.publisher.correct(&mut state.api, &current, own, &peers).await
    }
}

/// A drain waits no longer than this for the API.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);
