//! The worker threads, and how connections reach them.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::listeners;
use super::runtime::local_runtime;
use crate::cluster::ClusterSnapshot;
use crate::downstream::{
    AcceptedConnection, HandshakeLimiter, Handshakes, Service, SharedState, Stage, WorkerState,
    serve_connection,
};
use crate::limits::{Counter, TokenBucket};
use crate::proxy::{Herds, Proxy};

pub struct Workers {
    workers: Vec<Worker>,
    stage: watch::Sender<Stage>,
    /// Notifies the workers of each connection that arrives while the gateway is at or near its connection limit.
    crowded: watch::Sender<()>,
}

struct Worker {
    accepted_connections: mpsc::Sender<AcceptedConnection>,
    sockets: Counter,
    unfinished_requests: Counter,
    handle: Handle,
}

impl Workers {
    /// The threads run until the process exits.
    pub fn start(
        count: usize,
        shared: &Arc<SharedState>,
        snapshot: &watch::Receiver<Arc<ClusterSnapshot>>,
    ) -> std::io::Result<Self> {
        let (stage, crowded) = (watch::Sender::new(Stage::Serving), watch::Sender::new(()));
        let herds = Arc::<Herds>::default();
        let start = |index| {
            let (accepted_connections, queue) = mpsc::channel(QUEUE);
            let (report, started) = std::sync::mpsc::channel();
            let (shared, snapshot, stage, crowded) =
                (shared.clone(), snapshot.clone(), stage.subscribe(), crowded.subscribe());
            let unfinished_requests = Counter::default();
            let (unfinished, herds) = (unfinished_requests.clone(), herds.clone());
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(
                move || match local_runtime() {
                    Err(error) => drop(report.send(Err(error))),
                    Ok(runtime) => {
                        drop(report.send(Ok(runtime.handle().clone())));
                        runtime.block_on(work(shared, herds, snapshot, stage, crowded, unfinished, queue));
                    }
                },
            )?;
            Ok(Worker {
                accepted_connections,
                sockets: Counter::default(),
                unfinished_requests,
                handle: started.recv().map_err(std::io::Error::other)??,
            })
        };
        Ok(Self { workers: (0..count).map(start).collect::<std::io::Result<_>>()?, stage, crowded })
    }

    /// Gives each connection to the worker that has the fewest.
    pub async fn keep_accepting(
        &self,
        listener: &TcpListener,
        shared: &SharedState,
        snapshot: &watch::Receiver<Arc<ClusterSnapshot>>,
    ) {
        let max_by_files = listeners::max_clients();
        let mut warnings = TokenBucket::for_warnings(Instant::now());
        let mut warn_seldom = |reason: &str| {
            if warnings.take(Instant::now()) {
                tracing::warn!(reason, "cannot take a connection");
            }
        };
        while let Some(worker) = self.workers.iter().min_by_key(|worker| worker.connections()) {
            // The slot in the queue is reserved first, so that cancelling this future cannot drop an accepted
            // connection.
            let Ok(room) = worker.accepted_connections.reserve().await else { return };
            match listener.accept().await.and_then(|(socket, address)| Ok((socket.into_std()?, address))) {
                Ok((socket, address)) => {
                    let (open, max) =
                        (self.connections(), snapshot.borrow().config.limits.connections.min(max_by_files));
                    if open >= max {
                        shared.metrics.limit_hits.with_label_values(&["connections"]).inc();
                        warn_seldom(&format!(
                            "{max} connections are open; see limits.connections and the limit on open files"
                        ));
                        self.crowded.send_replace(());
                        continue;
                    }
                    room.send(AcceptedConnection {
                        socket,
                        address,
                        handle: shared.connections.register(),
                        counted: worker.sockets.increment(),
                    });
                    if open >= max - max / 10 {
                        self.crowded.send_replace(());
                    }
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn_seldom(&error.to_string());
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }

    pub fn connections(&self) -> usize {
        self.workers.iter().map(Worker::connections).sum()
    }

    /// Returns how many requests, other than watches, were opened before the stop began and are still open.
    pub fn unfinished_requests(&self) -> usize {
        self.workers.iter().map(|worker| worker.unfinished_requests.get()).sum()
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.send_replace(stage);
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.workers.iter().map(|worker| worker.handle.clone()).collect()
    }
}

impl Worker {
    fn connections(&self) -> usize {
        self.sockets.get()
    }
}

async fn work(
    shared: Arc<SharedState>,
    herds: Arc<Herds>,
    mut snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    mut stage: watch::Receiver<Stage>,
    mut crowded: watch::Receiver<()>,
    unfinished_requests: Counter,
    mut accepted_connections: mpsc::Receiver<AcceptedConnection>,
) {
    let proxy = Proxy::new(WorkerState::new(shared, unfinished_requests), herds, snapshot.clone());
    let (mut handshakes, limiter) = (Handshakes::default(), HandshakeLimiter::default());
    let serve = async {
        loop {
            tokio::select! {
                biased;
                Ok(()) = snapshot.changed() => proxy.update(),
                Ok(()) = stage.changed() => proxy.enter(*stage.borrow_and_update()),
                Ok(()) = crowded.changed() => {
                    let closed = (0..MAX_EVICTIONS).take_while(|_| handshakes.evict_stalled(Instant::now())).count();
                    proxy.worker().shared.metrics.limit_hits.with_label_values(&["handshakes"]).inc_by(closed as u64);
                }
                Some(accepted) = accepted_connections.recv() => {
                    let task = tokio::task::spawn_local(serve_connection(proxy.clone(), limiter.clone(), accepted));
                    handshakes.add(task.abort_handle(), Instant::now());
                }
                // The process is exiting. Dropping the tasks would reset streams that simply closing the socket ends
                // cleanly.
                else => std::future::pending::<()>().await,
            }
        }
    };
    tokio::join!(serve, proxy.run_maintenance(), keep_returning_memory());
}

/// On its own, the allocator returns a thread's free pages to the system only while that thread keeps allocating.
async fn keep_returning_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        mimalloc::collect(true);
    }
}

const QUEUE: usize = 1024;
/// The most stalled handshakes that a worker closes for each notification on `crowded`.
const MAX_EVICTIONS: usize = 16;
