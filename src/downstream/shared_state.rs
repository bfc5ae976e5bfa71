//! What the client connections of all workers share.

use std::sync::Arc;

use tokio::time::Instant;

use super::registry::ConnectionRegistry;
use crate::callers::{Ledger, TokenDirectory};
use crate::config::Config;
use crate::guard::Guard;
use crate::limits::Budget;
use crate::telemetry::Metrics;
use crate::telemetry::client_certificates::ClientCertificates;

pub struct SharedState {
    pub metrics: Arc<Metrics>,
    pub connections: Arc<ConnectionRegistry>,
    pub ledger: Ledger,
    pub tokens: TokenDirectory,
    pub guard: Arc<Guard>,
    pub client_certificates: ClientCertificates,
    pub header_budget: Arc<Budget>,
    pub replay_budget: Arc<Budget>,
    pub event_budget: Arc<Budget>,
    pub shared_list_budget: Arc<Budget>,
}

impl SharedState {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            connections: ConnectionRegistry::new(metrics.client_connections.clone()),
            metrics,
            ledger: Ledger::new(Instant::now()),
            tokens: TokenDirectory::default(),
            guard: Guard::new(Instant::now()),
            client_certificates: ClientCertificates::default(),
            header_budget: Arc::default(),
            replay_budget: Arc::default(),
            event_budget: Arc::default(),
            shared_list_budget: Arc::default(),
        })
    }

    pub fn configure(&self, Config { limits, .. }: &Config) {
        self.header_budget.set_limit(limits.header_buffer);
        self.replay_budget.set_limit(limits.replay_buffer);
        self.event_budget.set_limit(limits.event_buffer);
        self.shared_list_budget.set_limit(limits.shared_list_buffer);
    }
}
