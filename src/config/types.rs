//! The types that hold the parsed settings.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use super::access::Access;
use super::backend::{BackendConfig, Endpoint};
use super::pki::PkiFiles;
use super::problem::Origin;
use super::rule::{Pattern, Rule};
use super::selection::{ClusterName, Selection};

/// The limit exists because the request path stores a set of backends as the bits of one machine word.
pub const MAX_BACKENDS: usize = 64;

pub const DEFAULT_FILE: &str = "/etc/evenkeel/evenkeel.yaml";

pub const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9643);

pub const MAX_CLUSTERS: usize = 2000;

/// The settings that are about the whole gateway.
#[derive(Clone, Debug, PartialEq)]
pub struct ProcessConfig {
    pub listen: SocketAddr,
    /// The admin listener's address. `None` means `DEFAULT_ADMIN_LISTEN`, or a free loopback port if that is taken.
    pub admin_listen: Option<SocketAddr>,
    /// The address ranges that may use the admin listener's private routes, in addition to this host.
    pub admin_trusted: Vec<ipnet::IpNet>,
    pub workers: usize,
    /// The folder for what has to outlive the process.
    pub state_dir: Option<PathBuf>,
    /// Whether `clusters` or `clustersDir` is set.
    pub has_named_clusters: bool,
    pub clusters_dir: Option<PathBuf>,
    /// The sources that have to send a PROXY protocol header, and the only ones that may.
    pub proxy_protocol_from: Vec<ipnet::IpNet>,
    pub handshake_timeout: Duration,
    /// Without these two, the pace of a stop depends on its cause.
    pub drain_delay: Option<Duration>,
    pub drain: Option<Duration>,
    /// The limits of all clusters together.
    pub limits: Limits,
    pub log_format: LogFormat,
    pub log_level: tracing::Level,
}

/// The settings of one cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterConfig {
    pub name: Option<ClusterName>,
    pub selection: Selection,
    /// The cluster's file in `clustersDir`, if it comes from there.
    pub file: Option<Arc<Path>>,
    /// Where its settings begin.
    pub origin: Origin,
    pub process: Arc<ProcessConfig>,
    pub access: Access,
    pub pki: PkiFiles,
    /// The static list of backends. It can be empty only if backends are discovered by DNS.
    pub backends: Vec<BackendConfig>,
    pub discovery: Option<Discovery>,
    pub replicas: Replicas,
    pub rules: Vec<Rule>,
    /// Whether the guard holds lists. Otherwise it only reports whose it would hold.
    pub guard: bool,
    pub shared_lists: SharedLists,
    pub callers: Callers,
    pub balance: Balance,
    pub health: Health,
    pub identity: Identity,
    pub watches: Watches,
    pub timeouts: Timeouts,
    pub limits: Limits,
    pub access_log: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Discovery {
    pub source: DiscoverySource,
    pub interval: Duration,
    pub server_name: rustls::pki_types::ServerName<'static>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiscoverySource {
    Dns(Endpoint),
    Slices { namespace: String, service: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replicas {
    pub balance: bool,
    /// The address to publish as an endpoint of the `kubernetes` Service.
    pub publish: Option<SocketAddr>,
    /// Whether blocks, drains and reports are shared with the other gateways, once RBAC allows it.
    pub share: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SharedLists {
    pub enabled: bool,
    /// With no pattern, every resource but Secrets is shared.
    pub resources: Vec<Pattern<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Callers {
    /// The groups whose members are never blocked or held, in addition to the built-in ones.
    pub admin_groups: Vec<String>,
    pub look_up_tokens: bool,
    /// How many of the costliest callers are named in the metrics.
    pub metrics: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Balance {
    pub mode: Mode,
    pub slow_start: Duration,
    pub goaway_chance: f64,
    pub goaway_clients: GoawayClients,
}

/// The HTTP/2 clients that may be sent a GOAWAY only to spread the load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GoawayClients {
    Go,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Adaptive,
    Request,
    Connection,
    Source,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub interval: Duration,
    pub timeout: Duration,
    /// Whether the gateway compares the backends with reads of its own.
    pub compare: bool,
    /// A named cluster is idle after this long without a client connection, and is then probed at `idle_interval`.
    pub idle_after: Duration,
    pub idle_interval: Duration,
}

/// The headers in which the gateway tells a backend who a client certificate's user is.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub user_header: HeaderName,
    pub group_header: HeaderName,
    pub uid_header: HeaderName,
    pub extra_prefix: HeaderName,
    pub strip_headers: Vec<HeaderName>,
    pub strip_prefixes: Vec<HeaderName>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watches {
    /// Whether a watch that had to leave its original backend moves back when that backend recovers.
    pub failback: bool,
    pub rebalance: bool,
    pub refresh: bool,
    /// The limit on refreshes per second, for each backend.
    pub refresh_rate: u32,
    pub resume_window: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Timeouts {
    pub idle: Duration,
    pub dial: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub connections: usize,
    pub requests: usize,
    pub stalled_streams: usize,
    pub streams_per_connection: u32,
    pub header_buffer: usize,
    pub replay_buffer: usize,
    pub event_buffer: usize,
    pub shared_list_buffer: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl ClusterConfig {
    pub fn name(&self) -> Option<&str> {
        self.name.as_ref().map(ClusterName::as_str)
    }

    /// Returns the cluster's own listen address, or else the shared one.
    pub fn listen(&self) -> SocketAddr {
        self.selection.listen().unwrap_or(self.process.listen)
    }

    /// Each named cluster has a folder of its own in `stateDir`.
    pub fn state_dir(&self) -> Option<PathBuf> {
        let dir = self.process.state_dir.as_ref()?;
        Some(self.name().map_or_else(|| dir.clone(), |name| dir.join("clusters").join(name)))
    }
}
