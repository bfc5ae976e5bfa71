//! What one cluster's client connections share, on all workers. Nothing here is shared with another cluster.

use std::sync::Arc;

use tokio::time::Instant;

use super::registry::ConnectionRegistry;
use super::totals::Budgets;
use crate::callers::{Ledger, TokenDirectory};
use crate::guard::Guard;
use crate::telemetry::Metrics;
use crate::telemetry::client_certificates::ClientCertificates;

pub struct SharedState {
    pub metrics: Arc<Metrics>,
    pub connections: Arc<ConnectionRegistry>,
    pub ledger: Ledger,
    pub tokens: TokenDirectory,
    pub guard: Arc<Guard>,
    pub client_certificates: ClientCertificates,
    pub budgets: Budgets,
}

impl SharedState {
    /// `totals` are the budgets of the whole gateway.
    pub fn new(metrics: Arc<Metrics>, totals: &Budgets) -> Arc<Self> {
        Arc::new(Self {
            connections: ConnectionRegistry::new(metrics.client_connections.clone()),
            ledger: Ledger::new(Instant::now()),
            tokens: TokenDirectory::default(),
            guard: Guard::new(metrics.cluster.clone(), Instant::now()),
            client_certificates: ClientCertificates::default(),
            budgets: totals.new_part(),
            metrics,
        })
    }
}
