//! Key files, and the TLS configurations that are made from them.

mod backend;
mod errors;
pub mod pem;
mod pki;
mod serving;

pub use self::errors::explain;
pub use self::pki::{BackendTls, Fingerprint, KeyFiles, Pki};
pub use self::serving::host_names;
