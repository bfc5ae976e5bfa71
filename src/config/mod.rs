//! The config file and the flags, parsed into types that cannot be invalid.

mod access;
mod backend;
mod keys;
mod pki;
mod problem;
mod read;
mod read_backends;
mod read_cluster;
mod read_rules;
mod reader;
mod rule;
mod sources;
#[cfg(test)]
mod tests;
mod tls;
mod types;
pub mod value;
pub mod yaml;

pub use self::access::MAX_RANGES;
pub use self::backend::{BackendConfig, Endpoint};
pub use self::keys::{KEYS, LIMIT_KEYS, MATCH_KEYS, RULE_KEYS};
pub use self::pki::{GatewayCredential, IdentityMode, PkiFiles};
pub use self::problem::{Origin, Problems};
pub use self::rule::{Fallback, Limit, Matcher, Pattern, Rule};
pub use self::sources::{Flag, Sources};
pub use self::tls::{KeyPair, PkiFile, ServingTls, SniValue, TlsVersion};
pub use self::types::{
    Balance, Config, DEFAULT_ADMIN_LISTEN, DEFAULT_FILE, DiscoverySource, GoawayClients, Identity, Log,
    LogFormat, MAX_BACKENDS, Mode, Timeouts, Watches,
};
