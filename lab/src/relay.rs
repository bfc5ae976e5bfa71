//! A TCP relay that can be made to fail as a network does, or to balance over several targets in turn.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::sandbox::Port;

pub struct Relay {
    port: Port,
    flowing: watch::Sender<bool>,
    state: Arc<State>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct State {
    open: AtomicUsize,
    accepted: AtomicUsize,
    targets: Mutex<VecDeque<SocketAddr>>,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let (port, flowing, state) = (Port::reserve(), watch::Sender::new(true), Arc::<State>::default());
        let (listener, gate, shared, mut tasks) =
            (port.listen(), flowing.subscribe(), state.clone(), JoinSet::new());
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(connect(client, gate.clone(), shared.clone()));
            }
        });
        state.targets.lock().unwrap().push_back(target);
        Self { port, flowing, state, _tasks: tasks }
    }

    pub fn add_target(&self, target: SocketAddr) {
        self.state.targets.lock().unwrap().push_back(target);
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// While it does not flow, nothing passes and nothing is closed.
    pub fn set_flowing(&self, flowing: bool) {
        self.flowing.send_replace(flowing);
    }

    pub fn open_connections(&self) -> usize {
        self.state.open.load(SeqCst)
    }

    pub fn accepted_connections(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }
}

async fn connect(mut client: TcpStream, gate: watch::Receiver<bool>, state: Arc<State>) {
    let in_turn: Vec<_> = {
        let mut targets = state.targets.lock().unwrap();
        targets.rotate_left(1);
        targets.iter().copied().collect()
    };
    let Ok(mut server) = TcpStream::connect(&in_turn[..]).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    state.accepted.fetch_add(1, SeqCst);
    state.open.fetch_add(1, SeqCst);
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let _ = tokio::try_join!(pour(from_client, to_server, gate.clone()), pour(from_server, to_client, gate));
    state.open.fetch_sub(1, SeqCst);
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
