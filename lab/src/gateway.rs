//! Runs the real gateway binary.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::{Client, Dial};
use crate::metrics::Scrape;
use crate::pki::Pki;
use crate::sandbox::{Port, Process, Sandbox};

/// The settings for starting a gateway. They can be used again, to restart it on the same ports.
#[derive(Clone)]
pub struct Launch {
    sandbox: Arc<Sandbox>,
    binary: Box<Path>,
    pub pki: Pki,
    pub backends: Vec<String>,
    /// Named clusters have their own key files, so `--pki-dir` is left out.
    has_named_clusters: bool,
    args: Vec<String>,
    env: Vec<(String, String)>,
    /// A shell command that runs first, in the process that becomes the gateway.
    prelude: Option<String>,
    pub ports: Arc<[Port; 2]>,
}

pub struct Gateway {
    pub process: Process,
    pub launch: Launch,
}

impl Launch {
    pub fn new(binary: impl AsRef<Path>, sandbox: &Arc<Sandbox>, pki: &Pki, backends: &[SocketAddr]) -> Self {
        Self {
            sandbox: sandbox.clone(),
            binary: binary.as_ref().into(),
            pki: pki.clone(),
            backends: backends.iter().map(|address| format!("https://{address}")).collect(),
            has_named_clusters: false,
            args: Vec::new(),
            env: Vec::new(),
            prelude: None,
            ports: Arc::new([Port::reserve(), Port::reserve()]),
        }
    }

    /// Returns the settings for a gateway whose config will name its clusters. `pki` is the one that `Gateway::dial` uses.
    pub fn for_clusters(binary: impl AsRef<Path>, sandbox: &Arc<Sandbox>, pki: &Pki) -> Self {
        Self { has_named_clusters: true, ..Self::new(binary, sandbox, pki, &[]) }
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|arg| (*arg).to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs the gateway under these arguments to the shell's `ulimit`, such as `-n 200`.
    pub fn ulimit(self, limit: &str) -> Self {
        Self { prelude: Some(format!("ulimit {limit}")), ..self }
    }

    /// Gives the gateway the variable by which systemd marks a unit's main process.
    pub fn in_a_unit(self) -> Self {
        Self { prelude: Some("export SYSTEMD_EXEC_PID=$$".into()), ..self }
    }

    /// Adds a config file with these settings. Flags override it.
    pub fn config(self, settings: &str) -> Self {
        let path = self.sandbox.write("evenkeel.yaml", format!("apiVersion: evenkeel/v1\n{settings}\n"));
        self.args(&["--config", path.to_str().unwrap()])
    }

    /// Builds the command line for `subcommand`, with all the arguments and variables that `run` would get.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command =
            self.sandbox.command(if self.prelude.is_some() { Path::new("sh") } else { &self.binary });
        if let Some(prelude) = &self.prelude {
            command.args(["-c", &format!(r#"{prelude} && exec "$0" "$@""#)]).arg(&*self.binary);
        }
        command.arg(subcommand);
        if !self.has_named_clusters {
            command.arg("--pki-dir").arg(&self.pki.dir);
        }
        command.args(&self.args).envs(self.env.clone());
        command.args([
            "--listen",
            &self.ports[0].address().to_string(),
            "--admin-listen",
            &self.ports[1].address().to_string(),
        ]);
        command.args(self.backends.iter().flat_map(|backend| ["--backend", backend]));
        command
    }

    /// Starts the gateway, and does not wait for it.
    pub fn spawn(self) -> Gateway {
        Gateway { process: self.sandbox.spawn("gateway", &mut self.command("run")), launch: self }
    }

    /// Starts the gateway and returns when it listens, whatever the state of its backends.
    pub async fn listening(self) -> Gateway {
        let mut gateway = self.spawn();
        crate::until("the gateway listens", async || {
            assert!(gateway.process.is_running(), "the gateway exited");
            gateway.process.log().lines().any(|line| line.contains("serving") && line.contains("workers"))
        })
        .await;
        gateway
    }

    /// Starts the gateway, and returns when every backend is usable.
    pub async fn start(self) -> Gateway {
        let gateway = self.listening().await;
        gateway.until_usable(gateway.metrics().await.series("evenkeel_backend_ready").count()).await;
        gateway
    }
}

impl Gateway {
    pub fn address(&self) -> SocketAddr {
        self.launch.ports[0].address()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.launch.ports[1].address()
    }

    /// Returns the settings for an anonymous connection to the gateway.
    pub fn dial(&self) -> Dial {
        Dial::to(self.address(), &self.launch.pki)
    }

    pub fn admin_dial(&self) -> Dial {
        self.dial().credential(self.launch.pki.admin())
    }

    /// Returns a client with a cluster administrator's certificate.
    pub fn client(&self) -> Client {
        self.admin_dial().client()
    }

    /// Fetches `path` from the admin listener, and returns the status and the body.
    pub async fn page(&self, path: &str) -> (u16, String) {
        plain_get(self.admin_address(), path).await.expect("the admin listener does not answer")
    }

    pub async fn metrics(&self) -> Scrape {
        Scrape(self.page("/metrics").await.1)
    }

    /// Returns the sum of a metric's series that have these labels. Pass `name` without the `evenkeel_` prefix.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.metrics().await.sum(&format!("evenkeel_{name}"), labels)
    }

    /// Works like `metric`, but returns `None` if no such series exists yet.
    pub async fn try_metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        self.metrics().await.try_sum(&format!("evenkeel_{name}"), labels)
    }

    /// Waits until exactly `count` backends are ready and have passed the front-proxy check, so can serve any caller.
    pub async fn until_usable(&self, count: usize) {
        crate::until(&format!("{count} backends are usable"), async || {
            let metrics = self.metrics().await;
            let is_trusting =
                |line: &&str| metrics.0.contains(&line.replace("backend_ready", "backend_front_proxy_ready"));
            metrics
                .series("evenkeel_backend_ready")
                .filter(|line| line.ends_with(" 1"))
                .filter(is_trusting)
                .count()
                == count
        })
        .await;
    }

    /// Returns the number of watches that the gateway has open on each of these backends.
    pub async fn watches(&self, backends: &[SocketAddr]) -> Vec<f64> {
        let metrics = self.metrics().await;
        backends
            .iter()
            .map(|backend| metrics.sum("evenkeel_backend_watches", &[("backend", &backend.to_string())]))
            .collect()
    }
}

/// Sends a GET without TLS, and returns the status and the body. Returns `None` if nothing answers.
pub async fn plain_get(address: SocketAddr, path: &str) -> Option<(u16, String)> {
    let mut socket = tokio::net::TcpStream::connect(address).await.ok()?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await.ok()?;
    let mut response = String::new();
    crate::promptly(path, socket.read_to_string(&mut response)).await.ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}
