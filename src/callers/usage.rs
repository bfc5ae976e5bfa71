//! The figures that are kept for each caller.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    /// An estimate of the apiservers' work, in seconds. `Meter` has the formula.
    pub cost: f64,
    pub requests: u64,
    /// The bytes of the response bodies, as they were sent.
    pub bytes: u64,
    pub received_bytes: u64,
    /// How long the apiservers took over the requests. For a watch that is the time until its initial events ended.
    pub apiserver_seconds: f64,
    pub events: u64,
    /// The watches that are open now.
    pub watches: u32,
    /// The answers from 400 up, other than 429, and the requests that the client gave up.
    pub errors: u32,
    /// The answers with 429, from an apiserver or from the gateway.
    pub throttled: u32,
    /// The requests that the guard has made wait, or would have if it were on.
    pub held: u32,
}

impl AddAssign for Usage {
    /// Another gateway's figures may be anything, so no sum may overflow.
    fn add_assign(&mut self, other: Self) {
        self.cost += other.cost;
        self.requests = self.requests.saturating_add(other.requests);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.received_bytes = self.received_bytes.saturating_add(other.received_bytes);
        self.apiserver_seconds += other.apiserver_seconds;
        self.events = self.events.saturating_add(other.events);
        self.watches = self.watches.saturating_add(other.watches);
        self.errors = self.errors.saturating_add(other.errors);
        self.throttled = self.throttled.saturating_add(other.throttled);
        self.held = self.held.saturating_add(other.held);
    }
}
