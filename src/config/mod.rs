//! The config file and the flags, parsed into types that cannot be invalid.

mod access;
mod backend;
#[cfg(test)]
mod cluster_tests;
mod folder;
mod gateway;
mod keys;
mod named_cluster;
mod pki;
mod problem;
mod read;
mod read_backends;
mod read_discovery;
mod read_rules;
mod reader;
mod rule;
mod selection;
mod settings;
mod sources;
#[cfg(test)]
mod tests;
mod tls;
mod types;
pub mod value;
pub mod yaml;

pub use self::access::MAX_RANGES;
pub use self::backend::{BackendConfig, Endpoint};
pub use self::folder::{ClusterFiles, read_cluster_files, unreadable};
pub use self::gateway::{BrokenCluster, Config};
pub use self::keys::{CLUSTER_KEYS, KEYS, LIMIT_KEYS, MATCH_KEYS, RULE_KEYS};
pub use self::pki::{GatewayCredential, IdentityMode, PkiFiles};
pub use self::problem::{Origin, Problems};
pub use self::rule::{Fallback, Limit, Matcher, Pattern, Rule};
pub use self::selection::{ClusterName, Selector, covers};
pub use self::sources::{Flag, Sources};
pub use self::tls::{KeyPair, PkiFile, ServingTls, SniValue, TlsVersion};
pub use self::types::{
    Balance, ClusterConfig, DEFAULT_ADMIN_LISTEN, DEFAULT_FILE, DiscoverySource, GoawayClients, Identity,
    Limits, LogFormat, MAX_BACKENDS, Mode, ProcessConfig, Watches,
};
