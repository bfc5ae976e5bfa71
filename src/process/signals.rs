//! SIGTERM and SIGINT stop the gateway; SIGHUP reloads it.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    pub stop: Stop,
    pub reload: Signal,
}

pub struct Stop {
    terminate: Signal,
    interrupt: Signal,
    count: u32,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        let stop = Stop {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            count: 0,
        };
        Ok(Self { stop, reload: signal(SignalKind::hangup())? })
    }

    pub async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            done = work => Some(done),
            () = self.stop.next() => None,
        }
    }
}

impl Stop {
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
        self.count += 1;
    }

    /// Runs `work`, but cuts it short on a second stop signal, which means "exit now".
    pub async fn unless_repeated(&mut self, work: impl Future<Output = ()>) {
        let repeated = async {
            while self.count < 2 {
                self.next().await;
            }
        };
        tokio::select! {
            () = work => {}
            () = repeated => {}
        }
    }
}
