//! This gateway's copy of the orders. It carries them out, and keeps them in `stateDir` as `overrides.json`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::orders::{DrainOrder, Orders, Unblock};
use crate::clock::{date, unix_millis, unix_now};
use crate::cluster::{Cluster, DrainError};
use crate::config::Endpoint;
use crate::files;
use crate::policy::{BlockSpec, Blocks};
use crate::setup::host::host_name;
use crate::telemetry::Metrics;

pub struct Overrides {
    orders: watch::Sender<Orders>,
    cluster: Rc<Cluster>,
    metrics: Arc<Metrics>,
    /// The stamp of each backend's order that has been carried out. An order acts once, so that `--local` can differ.
    applied_drains: RefCell<HashMap<String, i64>>,
    state_dir: Option<PathBuf>,
    /// What the file holds. The lock is held while it is written.
    saved: tokio::sync::Mutex<Orders>,
}

impl Overrides {
    /// No fault of the file stops the gateway.
    pub fn load(cluster: Rc<Cluster>, metrics: Arc<Metrics>, state_dir: Option<PathBuf>) -> Rc<Self> {
        let loaded = files::read_state(state_dir.as_deref(), FILE)
            .and_then(|text| text.map_or(Ok(Orders::default()), |text| Orders::parse(&text)));
        let orders = loaded.unwrap_or_else(|why| {
            tracing::warn!(
                cluster = metrics.cluster(),
                file = FILE,
                reason = why.as_str(),
                "cannot read the saved blocks; none is in force"
            );
            Orders::default()
        });
        let overrides = Self {
            orders: watch::Sender::default(),
            cluster,
            metrics,
            applied_drains: RefCell::default(),
            state_dir,
            saved: orders.clone().into(),
        };
        overrides.inherit(&orders);
        Rc::new(overrides)
    }

    /// Takes the orders of an earlier process. Its undrains are not repeated, because a local drain may have followed.
    pub fn inherit(&self, orders: &Orders) {
        let undrains = orders.drains.iter().filter(|(_, drain)| !drain.order.drained);
        let stamps = undrains.map(|(backend, drain)| (backend.clone(), drain.stamp));
        self.applied_drains.borrow_mut().extend(stamps);
        self.merge(orders);
    }

    pub fn merge(&self, orders: &Orders) {
        self.orders.send_if_modified(|own| own.merge(orders, unix_now()));
        self.apply();
    }

    pub fn subscribe(&self) -> watch::Receiver<Orders> {
        self.orders.subscribe()
    }

    /// `spec` has to be valid.
    pub fn block(&self, spec: BlockSpec, duration: Duration) -> Result<(), String> {
        // The end is rounded up to a whole second.
        let (now, mut orders) = (unix_millis(), self.orders.borrow().clone());
        orders.block(spec, (now + duration.as_millis() as i64 + 999) / 1000, now)?;
        self.orders.send_replace(orders);
        self.apply();
        Ok(())
    }

    pub fn unblock(&self, which: &Unblock) -> Vec<BlockSpec> {
        let mut lifted = Vec::new();
        self.orders.send_modify(|orders| lifted = orders.unblock(which, unix_millis()));
        self.apply();
        lifted
    }

    /// Drains or undrains a backend here, and orders the other gateways to do the same.
    pub fn set_drained(&self, backend: &Endpoint, drained: bool, force: bool) -> Result<(), DrainError> {
        let is_ordered = self.orders.borrow().drains.contains_key(&backend.to_string());
        match drained {
            true => self.cluster.drain(backend, force)?,
            // A backend that has left this gateway's list may still be drained on another.
            false => {
                self.cluster.undrain(backend).or_else(|error| if is_ordered { Ok(()) } else { Err(error) })?
            }
        }
        self.orders.send_modify(|orders| {
            let stamp =
                orders.drain(backend, DrainOrder { drained, force, host: host_name() }, unix_millis());
            self.applied_drains.borrow_mut().insert(backend.to_string(), stamp);
        });
        Ok(())
    }

    /// Ends blocks when their time is up, tries refused drains again, and saves what other gateways have ordered.
    pub async fn keep_applying(&self) -> Infallible {
        let mut orders = self.orders.subscribe();
        loop {
            self.apply();
            let has_work =
                !self.cluster.snapshot().borrow().blocks.0.is_empty() || !orders.borrow().drains.is_empty();
            tokio::select! {
                // A failure to save is reported once for each change, and not at every pass.
                Ok(()) = orders.changed() => self.save().await,
                () = tokio::time::sleep(POLL), if has_work => {}
            }
        }
    }

    /// Returns when the file holds the orders, or has failed to.
    pub async fn save(&self) {
        let (mut saved, Some(dir)) = (self.saved.lock().await, self.state_dir.clone()) else { return };
        let mut orders = self.orders.borrow().clone();
        orders.forget_old(unix_now());
        if orders == *saved {
            return;
        }
        let text = orders.to_json();
        let write =
            move || files::make_folder(&dir).and(files::write(&dir.join(FILE), &text, files::SECRET, true));
        match tokio::task::spawn_blocking(write).await {
            Ok(Err(error)) => {
                tracing::warn!(
                    cluster = self.metrics.cluster(),
                    error = error.as_str(),
                    "cannot save the blocks; a restart may forget them"
                )
            }
            _ => *saved = orders,
        }
    }

    fn apply(&self) {
        let (orders, snapshot) = (self.orders.borrow(), self.cluster.snapshot().borrow().clone());
        let blocks = Blocks::new(orders.blocks_in_force(unix_now()), &snapshot.blocks);
        if !blocks.is_same(&snapshot.blocks) {
            log_changes(self.metrics.cluster(), &snapshot.blocks, &blocks);
            self.metrics.blocks.set(blocks.0.len() as i64);
            self.cluster.set_blocks(blocks);
        }
        let mut applied = self.applied_drains.borrow_mut();
        applied.retain(|backend, _| orders.drains.contains_key(backend));
        for (name, drain) in &orders.drains {
            if applied.get(name) != Some(&drain.stamp) && self.apply_drain(name, &drain.order) {
                applied.insert(name.clone(), drain.stamp);
            }
        }
    }

    /// Returns false if the backend is not in this gateway's list, or is its last. Either may change.
    fn apply_drain(&self, name: &str, order: &DrainOrder) -> bool {
        let Ok(backend) = Endpoint::parse(name) else { return true };
        let is_loopback =
            backend.host == "localhost" || backend.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if is_loopback && order.host != host_name()
            || self.cluster.drains().borrow().contains(&backend) == order.drained
        {
            return true;
        }
        match order.drained {
            true => self.cluster.drain(&backend, order.force).is_ok(),
            false => self.cluster.undrain(&backend).is_ok(),
        }
    }
}

fn log_changes(cluster: Option<&str>, before: &Blocks, after: &Blocks) {
    for block in after.0.iter().filter(|block| !before.0.iter().any(|old| Arc::ptr_eq(old, block))) {
        tracing::warn!(
            cluster, id = block.id.as_str(),
            matching = block.spec.matcher.to_string().as_str(),
            until = %date(block.until),
            rate = block.spec.rate,
            force = block.spec.force,
            reason = block.spec.reason.as_str(),
            "a block is in force"
        );
    }
    for block in before.0.iter().filter(|block| after.0.iter().all(|new| new.id != block.id)) {
        tracing::info!(cluster, id = block.id.as_str(), "a block has ended");
    }
}

const FILE: &str = "overrides.json";
const POLL: Duration = Duration::from_millis(250);
