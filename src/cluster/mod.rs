//! One cluster as the control thread knows it: its backends, their health, and the gateway's own API client.
//!
//! The control thread probes the backends and publishes an immutable snapshot, which the workers read.
//!
//! | A backend is | If |
//! |---|---|
//! | Ready | It is not silent, and its last `/readyz` probe passed in time |
//! | Faulty | A comparison in `outliers` has shown that it is worse than another, although it is ready |
//! | In step | Its caches are about as fresh as the best backend's |
//! | Usable | It may get new requests. It is ready and not faulty, or no better backend exists |
//! | Trusted | It has passed the front-proxy check, so it can serve users with certificates |
//! | Serving | It is usable, trusted and not silent |
//! | Eligible | It could take one given request: it is usable, and trusted if the caller has a certificate |

mod address;
mod api_client;
mod backend;
mod backend_state;
mod condition;
mod control_connection;
mod dial;
mod discovery;
mod eligibility;
mod fault;
mod front_proxy_trust;
mod heartbeat;
mod hints;
mod membership;
mod outliers;
mod probes;
mod publisher;
pub mod saved_drains;
mod snapshot;
mod timing;
mod watch_caches;

pub use self::api_client::{ApiClient, ApiError, FIELD_MANAGER};
pub use self::backend::Backend;
pub use self::backend_state::{BackendState, NoTrust};
pub use self::condition::{Condition, failed_checks};
pub use self::control_connection::ControlConnection;
pub use self::dial::{BackendStream, DialError, open_tls};
pub use self::discovery::{keep_discovering, ready_addresses, resolve, slices_path};
pub use self::eligibility::Abandon;
pub use self::fault::Fault;
pub use self::front_proxy_trust::FrontProxyTrust;
pub use self::heartbeat::MIN_PONGS_TO_BLAME;
pub use self::hints::{Hint, Hints, Question};
pub use self::membership::{Cluster, DrainError};
pub use self::probes::PROBE_HEADER;
pub use self::snapshot::{ClusterSnapshot, while_active};
pub use self::watch_caches::Watcher;
