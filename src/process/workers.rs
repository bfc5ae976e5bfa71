//! The worker threads, and how connections reach them.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, select_all};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::cluster_listeners::Sockets;
use super::directory::{Directory, WorkerDirectory};
use super::listeners;
use super::runtime::{keep_returning_memory, local_runtime};
use crate::downstream::{AcceptedConnection, Services, WorkerTotals, serve_connection};
use crate::limits::{Counter, TokenBucket};
use crate::telemetry::ProcessMetrics;

pub struct Workers {
    workers: Vec<Worker>,
    directory: watch::Receiver<Arc<Directory>>,
    metrics: Arc<ProcessMetrics>,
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
        directory: &watch::Receiver<Arc<Directory>>,
        metrics: &Arc<ProcessMetrics>,
    ) -> std::io::Result<Self> {
        let crowded = watch::Sender::new(());
        let start = |index| {
            let (accepted_connections, queue) = mpsc::channel(QUEUE);
            let (report, started) = std::sync::mpsc::channel();
            let (directory, metrics, crowded) = (directory.clone(), metrics.clone(), crowded.subscribe());
            let unfinished_requests = Counter::default();
            let unfinished = unfinished_requests.clone();
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(
                move || match local_runtime() {
                    Err(error) => drop(report.send(Err(error))),
                    Ok(runtime) => {
                        drop(report.send(Ok(runtime.handle().clone())));
                        let directory =
                            WorkerDirectory::new(directory, metrics, WorkerTotals::new(unfinished));
                        runtime.block_on(work(directory, crowded, queue));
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
        let workers = (0..count).map(start).collect::<std::io::Result<_>>()?;
        Ok(Self { workers, directory: directory.clone(), metrics: metrics.clone(), crowded })
    }

    /// Accepts on the `shared` listener and on the clusters' own, in turn. It returns only if a worker has ended.
    pub async fn keep_accepting(&self, shared: &TcpListener, mut of_clusters: watch::Receiver<Sockets>) {
        loop {
            let own = of_clusters.borrow_and_update().clone();
            let listeners = own.values().map(|listener| &**listener).chain([shared]);
            let accept =
                |listener| stream::poll_fn(move |cx| TcpListener::poll_accept(listener, cx).map(Some));
            tokio::select! {
                () = self.distribute(select_all(listeners.map(accept))) => return,
                Ok(()) = of_clusters.changed() => {}
            }
        }
    }

    /// Gives each connection to the worker that has the fewest.
    async fn distribute(
        &self,
        mut connections: impl StreamExt<Item = std::io::Result<(TcpStream, SocketAddr)>> + Unpin,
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
            let Some(accepted) = connections.next().await else { return };
            match accepted.and_then(|(socket, address)| Ok((socket.into_std()?, address))) {
                Ok((socket, address)) => {
                    let (open, max) = (
                        self.connections(),
                        self.directory.borrow().config.limits.connections.min(max_by_files),
                    );
                    if open >= max {
                        self.metrics.limit_hits.with_label_values(&["connections"]).inc();
                        warn_seldom(&format!(
                            "{max} connections are open; see limits.connections and the limit on open files"
                        ));
                        self.crowded.send_replace(());
                        continue;
                    }
                    room.send(AcceptedConnection { socket, address, counted: worker.sockets.increment() });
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
    directory: Rc<WorkerDirectory>,
    mut crowded: watch::Receiver<()>,
    mut accepted_connections: mpsc::Receiver<AcceptedConnection>,
) {
    let serve = async {
        loop {
            tokio::select! {
                biased;
                Ok(()) = crowded.changed() => {
                    let closed = (0..MAX_EVICTIONS).take_while(|_| directory.totals().stalled_handshakes.evict_one(Instant::now())).count();
                    directory.metrics().limit_hits.with_label_values(&["handshakes"]).inc_by(closed as u64);
                }
                Some(accepted) = accepted_connections.recv() => {
                    tokio::task::spawn_local(serve_connection(directory.clone(), accepted));
                }
                // The process is exiting. Dropping the tasks would reset streams that simply closing the socket ends
                // cleanly.
                else => std::future::pending::<()>().await,
            }
        }
    };
    tokio::join!(serve, keep_returning_memory());
}

const QUEUE: usize = 1024;
/// The most stalled handshakes that a worker closes for each notification on `crowded`.
const MAX_EVICTIONS: usize = 16;
