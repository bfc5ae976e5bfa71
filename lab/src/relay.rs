//! A TCP relay that can be made to fail as a network does.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::sandbox::Port;

pub struct Relay {
    port: Port,
    flowing: watch::Sender<bool>,
    counts: Arc<Counts>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct Counts {
    open: AtomicUsize,
    accepted: AtomicUsize,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let (port, flowing, counts) = (Port::reserve(), watch::Sender::new(true), Arc::<Counts>::default());
        let (listener, gate, shared, mut tasks) =
            (port.listen(), flowing.subscribe(), counts.clone(), JoinSet::new());
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(connect(client, target, gate.clone(), shared.clone()));
            }
        });
        Self { port, flowing, counts, _tasks: tasks }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// While it does not flow, nothing passes and nothing is closed.
    pub fn set_flowing(&self, flowing: bool) {
        self.flowing.send_replace(flowing);
    }

    pub fn open_connections(&self) -> usize {
        self.counts.open.load(SeqCst)
    }

    pub fn accepted_connections(&self) -> usize {
        self.counts.accepted.load(SeqCst)
    }
}

async fn connect(
    mut client: TcpStream,
    target: SocketAddr,
    gate: watch::Receiver<bool>,
    counts: Arc<Counts>,
) {
    let Ok(mut server) = TcpStream::connect(target).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    counts.accepted.fetch_add(1, SeqCst);
    counts.open.fetch_add(1, SeqCst);
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let _ = tokio::try_join!(pour(from_client, to_server, gate.clone()), pour(from_server, to_client, gate));
    counts.open.fetch_sub(1, SeqCst);
}

async fn pour(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut gate: watch::Receiver<bool>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 32 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        let _ = gate.wait_for(|flowing| *flowing).await.map(drop);
        match read? {
            0 => return to.shutdown().await,
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}
