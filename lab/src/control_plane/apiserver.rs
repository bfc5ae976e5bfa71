//! One real kube-apiserver, which can be stopped in several ways and started again.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::client::{Client, Dial};
use crate::host::Host;
use crate::metrics::Scrape;
use crate::parts;
use crate::pki::Pki;
use crate::sandbox::{Port, Process, Sandbox, Signal};

pub struct Apiserver {
    /// Extra flags, each of which replaces the default flag of the same name. Changes to `flags`, `etcd` and
    /// `part` take effect at the next start.
    pub flags: Vec<String>,
    pub etcd: SocketAddr,
    /// The Kubernetes release to run, under the name that `scripts/install-parts` has for it.
    pub part: String,
    pub port: Port,
    /// The host that it runs on, if that is not the test's own.
    pub host: Option<Arc<Host>>,
    process: Option<Process>,
    audit_log: PathBuf,
    pki: Pki,
    sandbox: Arc<Sandbox>,
}

impl Apiserver {
    pub fn new(sandbox: &Arc<Sandbox>, pki: &Pki, etcd: SocketAddr, flags: &[&str]) -> Self {
        Self {
            flags: flags.iter().map(|flag| (*flag).to_owned()).collect(),
            etcd,
            part: std::env::var("EVENKEEL_KUBERNETES").unwrap_or("kubernetes".into()),
            port: Port::reserve(),
            host: None,
            process: None,
            audit_log: sandbox.fresh_path("audit.log"),
            pki: pki.clone(),
            sandbox: sandbox.clone(),
        }
    }

    pub fn move_to(&mut self, host: Host) {
        self.port = host.inside(|| Port::reserve_on(host.address()));
        self.host = Some(Arc::new(host));
    }

    /// Runs `work` on the apiserver's host.
    pub fn on_its_host<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.host {
            Some(host) => host.inside(work),
            None => work(),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Returns the settings for an anonymous connection to this apiserver.
    pub fn dial(&self) -> Dial {
        Dial::to(self.address(), &self.pki)
    }

    pub fn client(&self) -> Client {
        self.dial().credential(self.pki.admin()).client()
    }

    /// Starts the apiserver, and returns when it is ready.
    pub async fn start(&mut self) {
        self.start_for(self.client()).await;
    }

    /// Works like `start`, but checks readiness with `client`. Use it when the flags lock the usual client out.
    pub async fn start_for(&mut self, client: Client) {
        self.audit_log = self.sandbox.fresh_path("audit.log");
        let name = |flag: &str| flag.split('=').next().unwrap().to_owned();
        let mut flags = self.default_flags();
        flags.retain(|default| self.flags.iter().all(|flag| name(flag) != name(default)));
        let mut command = self.sandbox.command(parts::program(&self.part, "kube-apiserver"));
        let process =
            self.on_its_host(|| self.sandbox.spawn("kube-apiserver", command.args(flags).args(&self.flags)));
        let process = self.process.insert(process);
        crate::until("the apiserver is ready", async || {
            assert!(process.is_running(), "the apiserver exited");
            tokio::time::sleep(Duration::from_millis(50)).await;
            client.call("GET", "/readyz").try_reply().await.is_ok_and(|reply| reply.status == 200)
        })
        .await;
    }

    /// Sends SIGTERM, and returns how long the exit took.
    pub async fn stop(&mut self) -> Duration {
        let (mut process, asked) = (self.process.take().expect("it is not running"), Instant::now());
        process.signal(Signal::TERM);
        process.exit().await;
        asked.elapsed()
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("it is not running")
    }

    pub fn freeze(&mut self) {
        self.process.as_mut().unwrap().signal(Signal::STOP);
    }

    pub fn thaw(&mut self) {
        self.process.as_mut().unwrap().signal(Signal::CONT);
    }

    pub async fn metrics(&self) -> Scrape {
        Scrape(self.client().get("/metrics").await.text())
    }

    /// Returns the audit entries since the last start. The apiserver's own requests are not audited.
    pub fn audit(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(&self.audit_log).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Returns the flags that kubeadm would use, except for the addresses.
    fn default_flags(&self) -> Vec<String> {
        const POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nomitStages: [RequestReceived]\n\
            rules: [{level: None, users: ['system:apiserver']}, {level: Metadata}]";
        let tokens =
            self.sandbox.write("tokens.csv", format!("{},token-user,uid-1,system:masters\n", super::TOKEN));
        let (pki, address) = (self.pki.dir.display(), self.address());
        format!(
            "--bind-address={} --secure-port={} --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --etcd-servers=http://{} --service-cluster-ip-range=10.96.0.0/12 --allow-privileged=true
            --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth=true
            --client-ca-file={pki}/ca.crt --tls-cert-file={pki}/apiserver.crt --tls-private-key-file={pki}/apiserver.key
            --kubelet-client-certificate={pki}/apiserver-kubelet-client.crt
            --kubelet-client-key={pki}/apiserver-kubelet-client.key
            --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname
            --proxy-client-cert-file={pki}/front-proxy-client.crt --proxy-client-key-file={pki}/front-proxy-client.key
            --requestheader-client-ca-file={pki}/front-proxy-ca.crt --requestheader-allowed-names=front-proxy-client
            --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group
            --requestheader-extra-headers-prefix=X-Remote-Extra-
            --service-account-issuer=https://kubernetes.default.svc.cluster.local
            --service-account-key-file={pki}/sa.pub --service-account-signing-key-file={pki}/sa.key
            --token-auth-file={} --audit-policy-file={} --audit-log-path={}",
            address.ip(),
            address.port(),
            self.etcd,
            tokens.display(),
            self.sandbox.write("audit-policy.yaml", POLICY).display(),
            self.audit_log.display(),
        )
        .split_whitespace()
        .map(str::to_owned)
        .collect()
    }
}
