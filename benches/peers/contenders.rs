//! Starts each proxy on a core of its own.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lab::gateway::Launch;
use lab::pki::Pki;
use lab::sandbox::{Port, Process, Sandbox};
use lab::{load, parts};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Contender {
    Evenkeel,
    Haproxy,
    Envoy,
    HaproxyTcp,
    /// An earlier build of the gateway.
    #[value(skip)]
    Baseline,
}

pub struct BenchSetup {
    pub sandbox: Arc<Sandbox>,
    pub pki: Pki,
    pub gateway: PathBuf,
    pub baseline: Option<PathBuf>,
    /// The core that the proxies run on, and then the core that everything else runs on.
    pub cores: [usize; 2],
}

pub struct Running {
    pub contender: Contender,
    pub process: Process,
    pub address: SocketAddr,
    _ports: Arc<[Port; 2]>,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Evenkeel => "evenkeel",
            Self::Haproxy => "HAProxy",
            Self::Envoy => "Envoy",
            Self::HaproxyTcp => "HAProxy, TCP",
            Self::Baseline => "baseline",
        }
    }

    /// Returns whether this is a reference proxy. Costs are reported as ratios to the cheapest reference proxy.
    pub fn is_reference(self) -> bool {
        matches!(self, Self::Haproxy | Self::Envoy | Self::Baseline)
    }
}

impl BenchSetup {
    /// A build that `--baseline` names may make further checks of each request's headers for its first ten seconds.
    pub async fn start_all(&self, contenders: &[Contender], backend: SocketAddr) -> Vec<Running> {
        let mut proxies = Vec::new();
        for contender in contenders {
            proxies.push(self.start(*contender, backend).await);
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
        proxies
    }

    pub async fn start(&self, contender: Contender, backend: SocketAddr) -> Running {
        let baseline = self.baseline.as_ref().filter(|_| contender == Contender::Baseline);
        let launch = Launch::new(baseline.unwrap_or(&self.gateway), &self.sandbox, &self.pki, &[backend]);
        let (ports, address) = (launch.ports.clone(), launch.ports[0].address());
        let (program, template, args): (_, _, &[_]) = match contender {
            Contender::Evenkeel | Contender::Baseline => {
                let gateway =
                    self.pinned(|| launch.args(&["--workers", "1", "--goaway-chance", "0"]).spawn());
                gateway.process.logs("serving listen").await;
                gateway.until_usable(1).await;
                return Running { contender, process: gateway.process, address, _ports: ports };
            }
            Contender::Haproxy => ("haproxy", "haproxy.cfg", &["-f"]),
            Contender::HaproxyTcp => ("haproxy", "haproxy-tcp.cfg", &["-f"]),
            Contender::Envoy => {
                ("envoy", "envoy.yaml", &["--concurrency", "1", "--disable-hot-restart", "-l", "warn", "-c"])
            }
        };
        let pair = ["crt", "key"]
            .map(|kind| std::fs::read(self.pki.dir.join(format!("front-proxy-client.{kind}"))).unwrap());
        let config = std::fs::read_to_string(parts::root().join("benches/peers").join(template))
            .unwrap()
            .replace("@LISTEN@", &address.to_string())
            .replace("@LISTEN_PORT@", &address.port().to_string())
            .replace("@BACKEND@", &backend.to_string())
            .replace("@BACKEND_PORT@", &backend.port().to_string())
            .replace("@PKI@", self.pki.dir.to_str().unwrap())
            .replace("@FRONT_PROXY@", self.sandbox.write("front-proxy.pem", pair.concat()).to_str().unwrap());
        let mut command = self.sandbox.command(parts::program(program, program));
        command.args(args).arg(self.sandbox.write("config.yaml", config));
        let mut process = self.pinned(|| self.sandbox.spawn(program, &mut command));
        lab::until("the proxy listens", async || {
            assert!(process.is_running(), "{program} has exited");
            tokio::net::TcpStream::connect(address).await.is_ok()
        })
        .await;
        Running { contender, process, address, _ports: ports }
    }

    fn pinned<T>(&self, spawn: impl FnOnce() -> T) -> T {
        load::pin_to(&self.cores[..1]);
        let spawned = spawn();
        load::pin_to(&self.cores[1..]);
        spawned
    }
}
