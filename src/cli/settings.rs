//! The flags that override the config file.
//!
//! They are taken as text and parsed together with the file, so that one run reports every problem.

use std::path::PathBuf;

use crate::config::{Config, DEFAULT_FILE, Flag, Problems, Sources};
use crate::tls::KeyFiles;

#[derive(clap::Args)]
pub struct Settings {
    /// A YAML config file; flags override it [default: /etc/evenkeel/evenkeel.yaml, unless --listen is given]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address that clients connect to, such as 0.0.0.0:8443
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The address of /metrics, /livez, /readyz and the status page [default: 127.0.0.1:9643]
    #[arg(long, value_name = "ADDR")]
    admin_listen: Option<String>,
    /// An apiserver, such as https://10.0.0.1:6443; repeat it for each
    #[arg(long, value_name = "URL")]
    backend: Vec<String>,
    /// Serve a cluster for each NAME.yaml and NAME/cluster.yaml in this folder; other flags become their defaults
    #[arg(long, value_name = "DIR")]
    clusters_dir: Option<String>,
    /// The name that a backend's certificate must carry [default: kubernetes.default.svc]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// How backends are chosen [default: adaptive]
    #[arg(long, value_name = "adaptive|request|connection|source")]
    balance: Option<String>,
    /// The chance that a request makes its client reconnect; 0 turns such GOAWAYs off [default: 0.001]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    goaway_chance: Option<String>,
    /// Which HTTP/2 clients get those GOAWAYs; some clients fail on one [default: go, or all if the chance is set]
    #[arg(long, value_name = "go|all")]
    goaway_clients: Option<String>,
    /// Move watches to refill a backend that has come back
    #[arg(long)]
    rebalance_watches: bool,
    /// Threads that serve clients [default: one for each core, at most 4]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    workers: Option<String>,
    /// Hold back the lists that make the apiservers slow for everyone else
    #[arg(long)]
    guard: bool,
    /// Answer identical lists from one fetch, with each caller still authorised and audited by an apiserver
    #[arg(long)]
    share_lists: bool,
    /// A folder in which drains and blocks are kept through a restart
    #[arg(long, value_name = "DIR")]
    state_dir: Option<String>,

    /// How the apiservers learn who a client with a certificate is [default: front-proxy]
    #[arg(long, value_name = "front-proxy|tokens-only|impersonate", help_heading = KEYS)]
    identity: Option<String>,
    /// A folder in kubeadm's layout, such as /etc/kubernetes/pki
    #[arg(long, value_name = "DIR", help_heading = KEYS)]
    pki_dir: Option<String>,
    /// Wait for the key files, so that the gateway can start before `kubeadm init`
    #[arg(long, help_heading = KEYS)]
    wait_for_pki: bool,
    /// The certificate shown to clients [default: DIR/apiserver.crt]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    serving_cert: Option<String>,
    /// The serving certificate's key [default: DIR/apiserver.key]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    serving_key: Option<String>,
    /// The CAs of clients' certificates [default: DIR/ca.crt]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    client_ca: Option<String>,
    /// The CAs of backends' certificates [default: DIR/ca.crt]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    backend_ca: Option<String>,
    /// The certificate with which the gateway vouches for users [default: DIR/front-proxy-client.crt]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    front_proxy_cert: Option<String>,
    /// The front-proxy certificate's key [default: DIR/front-proxy-client.key]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    front_proxy_key: Option<String>,
    /// The certificate with which the gateway impersonates users [default: DIR/impersonator.crt]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    backend_cert: Option<String>,
    /// That certificate's key [default: DIR/impersonator.key]
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    backend_key: Option<String>,
    /// A file with a bearer token, to impersonate with in place of a certificate
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    backend_token_file: Option<String>,

    /// The oldest TLS version that a client may use [default: VersionTLS12]
    #[arg(long, value_name = "VersionTLS12|VersionTLS13", help_heading = TLS)]
    tls_min_version: Option<String>,
    /// The cipher suites that a TLS 1.2 client may use, by their names in Go
    #[arg(long, value_name = "SUITE,...", help_heading = TLS)]
    tls_cipher_suites: Vec<String>,
    /// An additional certificate, for clients that ask for one of its names; repeat it for each
    #[arg(long, value_name = "CERT,KEY[:NAME,...]", help_heading = TLS)]
    tls_sni_cert_key: Vec<String>,

    /// Find backends by resolving this name, at intervals
    #[arg(long, value_name = "NAME:PORT", help_heading = CLUSTER)]
    discover_dns: Option<String>,
    /// Find backends in this Service's EndpointSlices, starting from those given with --backend
    #[arg(long, value_name = "NAMESPACE/SERVICE", help_heading = CLUSTER)]
    discover_endpoint_slices: Option<String>,
    /// Share the load with the cluster's other gateways; needs deploy/rbac.yaml
    #[arg(long, help_heading = CLUSTER)]
    balance_replicas: bool,
    /// List this gateway as an endpoint of the kubernetes Service; needs deploy/rbac.yaml
    #[arg(long, help_heading = CLUSTER)]
    publish_endpoints: bool,
    /// The address that --publish-endpoints lists
    #[arg(long, value_name = "IP[:PORT]", help_heading = CLUSTER)]
    advertise_address: Option<String>,
    /// An address range of load balancers that send the PROXY protocol; repeat it for each
    #[arg(long, value_name = "CIDR", help_heading = CLUSTER)]
    proxy_protocol_from: Vec<String>,

    /// The format of log lines [default: text]
    #[arg(long, value_name = "text|json", help_heading = LOGS)]
    log_format: Option<String>,
    /// The least severe level that is logged [default: info]
    #[arg(long, value_name = "error|warn|info|debug", help_heading = LOGS)]
    log_level: Option<String>,
    /// Log a line for each request
    #[arg(long, help_heading = LOGS)]
    access_log: bool,
    /// Name this many of the costliest callers in the metrics, up to 100 [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = LOGS)]
    caller_metrics: Option<String>,
}

const KEYS: &str = "Key files";
const TLS: &str = "TLS towards clients, as the apiserver's flags of the same names";
const CLUSTER: &str = "Discovery and several gateways";
const LOGS: &str = "Logs and metrics";

impl Settings {
    pub fn sources(&self) -> Sources {
        let text = |value: &Option<String>| Vec::from_iter(value.clone());
        let switch = |on: bool| Vec::from_iter(on.then(|| "true".to_owned()));
        let flags = [
            ("--listen", "listen", text(&self.listen)),
            ("--admin-listen", "admin.listen", text(&self.admin_listen)),
            ("--backend", "backends", self.backend.clone()),
            ("--clusters-dir", "clustersDir", text(&self.clusters_dir)),
            ("--server-name", "serverName", text(&self.server_name)),
            ("--balance", "balance.mode", text(&self.balance)),
            ("--goaway-chance", "balance.goawayChance", text(&self.goaway_chance)),
            ("--goaway-clients", "balance.goawayClients", text(&self.goaway_clients)),
            ("--rebalance-watches", "watches.rebalance", switch(self.rebalance_watches)),
            ("--workers", "workers", text(&self.workers)),
            ("--guard", "guard.enabled", switch(self.guard)),
            ("--share-lists", "sharedLists.enabled", switch(self.share_lists)),
            ("--caller-metrics", "callers.metrics", text(&self.caller_metrics)),
            ("--state-dir", "stateDir", text(&self.state_dir)),
            ("--pki-dir", "pki.dir", text(&self.pki_dir)),
            ("--wait-for-pki", "pki.wait", switch(self.wait_for_pki)),
            ("--serving-cert", "pki.servingCert", text(&self.serving_cert)),
            ("--serving-key", "pki.servingKey", text(&self.serving_key)),
            ("--client-ca", "pki.clientCA", text(&self.client_ca)),
            ("--backend-ca", "pki.backendCA", text(&self.backend_ca)),
            ("--front-proxy-cert", "pki.frontProxyCert", text(&self.front_proxy_cert)),
            ("--front-proxy-key", "pki.frontProxyKey", text(&self.front_proxy_key)),
            ("--identity", "identity.mode", text(&self.identity)),
            ("--backend-cert", "pki.backendCert", text(&self.backend_cert)),
            ("--backend-key", "pki.backendKey", text(&self.backend_key)),
            ("--backend-token-file", "pki.backendTokenFile", text(&self.backend_token_file)),
            ("--tls-min-version", "tls.minVersion", text(&self.tls_min_version)),
            ("--tls-cipher-suites", "tls.cipherSuites", self.tls_cipher_suites.clone()),
            ("--tls-sni-cert-key", "tls.sniCertKeys", self.tls_sni_cert_key.clone()),
            ("--discover-dns", "discovery.dns", text(&self.discover_dns)),
            ("--discover-endpoint-slices", "discovery.endpointSlices", text(&self.discover_endpoint_slices)),
            ("--balance-replicas", "replicas.balance", switch(self.balance_replicas)),
            ("--publish-endpoints", "replicas.publishEndpoints", switch(self.publish_endpoints)),
            ("--advertise-address", "replicas.advertiseAddress", text(&self.advertise_address)),
            ("--proxy-protocol-from", "proxyProtocol.trustedSources", self.proxy_protocol_from.clone()),
            ("--log-format", "log.format", text(&self.log_format)),
            ("--log-level", "log.level", text(&self.log_level)),
            ("--access-log", "log.access", switch(self.access_log)),
        ];
        let given = flags.into_iter().filter(|(_, _, values)| !values.is_empty());
        // A command line with --listen can be a whole configuration, which a file that it does not name must not change.
        let usual_file =
            || Some(PathBuf::from(DEFAULT_FILE)).filter(|file| self.listen.is_none() && file.exists());
        Sources {
            file: self.config.clone().or_else(usual_file),
            flags: given.map(|(name, key, values)| Flag { name, key, values }).collect(),
        }
    }

    /// Loads the config. If it is invalid, the report includes the problems of its key files too.
    pub fn load(&self) -> Result<Config, Problems> {
        self.sources().load().map_err(|mut invalid| {
            if let Some(Err(problems)) =
                invalid.pki.filter(|pki| !pki.wait).map(|pki| KeyFiles::read(&pki).load())
            {
                invalid.problems.extend(problems);
            }
            invalid.problems
        })
    }
}
