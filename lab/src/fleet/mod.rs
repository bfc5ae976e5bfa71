//! Clients that behave as controllers do, and count all that goes wrong for them.
//!
//! Each client has one reflector on a busy collection and one on a quiet collection, and reads an object at a
//! steady rate. A writer creates `n-0`, `n-1` and so on in the busy collection, so that a reflector can tell
//! whether it has missed an event or seen one twice.

mod reflector;
mod writer;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

pub use self::reflector::Format;
use self::reflector::Reflector;
pub use self::writer::Collection;
use self::writer::Writer;
use crate::client::{Client, Dial, Protocol};

pub struct Plan {
    pub clients: usize,
    pub reads_per_second: f64,
    pub collection: Collection,
    /// The protocols and formats, which are assigned to the clients round-robin.
    pub kinds: Vec<(Protocol, Format)>,
}

pub struct Fleet {
    ledger: Arc<SharedStats>,
    writer: Writer,
    clients: Vec<Client>,
    tasks: JoinSet<()>,
}

/// Counts of the failures that clients have noticed. The gateway's purpose is to keep them all at zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Harm {
    pub relists: usize,
    pub ended_watches: usize,
    pub failed_reads: usize,
    pub missed_events: usize,
    pub repeated_events: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub harm: Harm,
    pub reads: usize,
    pub events: usize,
    /// The longest time from a write's success to its event's arrival.
    pub latest_event: Duration,
    /// Descriptions of the first few failures that `harm` counts.
    pub notes: Vec<String>,
}

#[derive(Default)]
struct SharedStats {
    tally: Mutex<Tally>,
    /// The time at which each write was known to have succeeded.
    written: Mutex<Vec<Instant>>,
    /// The number of objects that each reflector knows, or `None` if it is not watching.
    progress: Mutex<Vec<Option<usize>>>,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            clients: 60,
            reads_per_second: 2.0,
            collection: Collection::CONFIG_MAPS,
            kinds: vec![(Protocol::Http2, Format::Protobuf)],
        }
    }
}

impl Plan {
    /// Returns a plan that uses every format over both protocols.
    pub fn mixed() -> Self {
        let formats = [Format::Json, Format::Protobuf, Format::Table, Format::Metadata, Format::WatchList];
        let kinds = [Protocol::Http2, Protocol::Http1]
            .iter()
            .flat_map(|p| formats.map(|format| (*p, format)))
            .collect();
        Self { kinds, ..Self::default() }
    }
}

impl Fleet {
    /// Starts the clients, and returns when every reflector is watching. The writer bypasses the gateway and uses
    /// whichever of `direct` answers, so that the expected results do not depend on the system under test.
    pub async fn start(plan: Plan, dial: Dial, direct: Vec<Client>) -> Self {
        let ledger = Arc::new(SharedStats {
            progress: Mutex::new(vec![None; 2 * plan.clients]),
            ..SharedStats::default()
        });
        let writer = Writer::start(plan.collection, direct, ledger.clone()).await;
        let (mut tasks, mut clients) = (JoinSet::new(), Vec::new());
        for (index, (protocol, format)) in plan.kinds.iter().cycle().take(plan.clients).enumerate() {
            let client = dial.clone().protocol(*protocol).client();
            for (slot, namespace) in [(2 * index, writer::BUSY), (2 * index + 1, writer::QUIET)] {
                let path = plan.collection.path(namespace);
                tasks.spawn(
                    Reflector { client: client.clone(), path, format: *format, slot, ledger: ledger.clone() }
                        .run(),
                );
            }
            if plan.reads_per_second > 0.0 {
                let period = Duration::from_secs_f64(1.0 / plan.reads_per_second);
                let first = tokio::time::Instant::now() + period.mul_f64(index as f64 / plan.clients as f64);
                tasks.spawn(keep_reading(
                    client.clone(),
                    tokio::time::interval_at(first, period),
                    ledger.clone(),
                ));
            }
            clients.push(client);
        }
        crate::until("the fleet is watching", async || {
            ledger.progress.lock().unwrap().iter().all(Option::is_some)
        })
        .await;
        Self { ledger, writer, clients, tasks }
    }

    pub fn tally(&self) -> Tally {
        self.ledger.tally.lock().unwrap().clone()
    }

    /// Returns the tally so far, and starts a new one.
    pub fn take_tally(&self) -> Tally {
        std::mem::take(&mut self.ledger.tally.lock().unwrap())
    }

    /// Waits until every reflector has seen a write that is made after this call. That includes the
    /// reflectors of the quiet collection, where a dead watch would otherwise go unnoticed. Their resource
    /// versions are recent afterwards.
    pub async fn catch_up(&mut self) {
        let busy = self.ledger.written.lock().unwrap().len() + 1;
        let goals = [busy, self.writer.write_quiet().await];
        crate::until("every reflector has caught up", async || {
            if let Some(ended) = self.tasks.try_join_next() {
                panic!("a client has stopped: {ended:?}");
            }
            let progress = self.ledger.progress.lock().unwrap();
            progress.iter().enumerate().all(|(slot, known)| *known >= Some(goals[slot % 2]))
        })
        .await;
    }

    /// Calls `catch_up`, and panics if anything at all has gone wrong for a client.
    pub async fn assert_unharmed(&mut self) {
        self.catch_up().await;
        let tally = self.tally();
        assert_eq!(tally.harm, Harm::default(), "{:#?}", tally.notes);
        assert!(tally.events > 0);
    }

    /// Waits until this many more reads have succeeded.
    pub async fn reads(&self, count: usize) {
        let goal = self.tally().reads + count;
        crate::until("the fleet has read", async || self.tally().reads >= goal).await;
    }

    /// Returns the total number of connections that the clients have opened.
    pub fn dials(&self) -> usize {
        self.clients.iter().map(Client::dials).sum()
    }
}

impl SharedStats {
    fn harm(&self, note: impl FnOnce() -> String, count: impl FnOnce(&mut Harm)) {
        let mut tally = self.tally.lock().unwrap();
        count(&mut tally.harm);
        if tally.notes.len() < 10 {
            tally.notes.push(note());
        }
    }
}

/// The labels under which an apiserver counts the fleet's reads. Nothing else reads this resource.
pub const READS: [(&str, &str); 2] = [("verb", "GET"), ("resource", "podtemplates")];
const READ_PATH: &str = "/api/v1/namespaces/quiet/podtemplates/read";

/// Reads one object at every tick. A read is not retried, and has the 5 s timeout of a controller's lease renewal.
async fn keep_reading(client: Client, mut ticks: tokio::time::Interval, ledger: Arc<SharedStats>) {
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        match tokio::time::timeout(Duration::from_secs(5), client.call("GET", READ_PATH).try_reply()).await {
            Ok(Ok(reply)) if reply.status == 200 => ledger.tally.lock().unwrap().reads += 1,
            failed => ledger.harm(|| format!("read: {failed:?}"), |harm| harm.failed_reads += 1),
        }
    }
}
