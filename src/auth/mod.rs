//! The identity boundary. This folder holds every rule that keeps a client from passing for another user.
//!
//! - `proof_of_key` and `chain` verify a client's certificate, and only a verified chain makes a `User`.
//! - `assertion` writes that user into a request. It first removes every identity header that the client has sent
//!   (`strip`), and withholds headers that are not in `usual_headers` until `header_probe` has found them harmless.
//! - `front_proxy_check` makes sure that a backend believes those headers before any client's request depends on it.
//! - In `impersonate` mode the user is written as `Impersonate-*` headers, and `impersonation` authorises a client's own.
//!   The front-proxy check and the front-proxy connections then use the impersonator's credential.
//! - The gateway never vouches for a token. `token` and `token_cache` only choose a connection for it.
//!
//! `Sender::send` in `routing` applies these rules to each attempt, tunnels included. It cannot skip them, because the
//! connections in `upstream::lanes` that carry the front-proxy certificate take only an `AssertedRequest`.

mod asserted_user;
mod assertion;
mod caller;
mod certificate;
mod certificate_policies;
mod chain;
mod front_proxy_check;
mod header_probe;
mod impersonation;
mod probe_connection;
mod proof_of_key;
mod rejection;
mod strip;
mod subject;
mod token;
mod token_cache;
mod user;
mod usual_headers;

pub use self::assertion::{AssertedRequest, AssertionMethod, IdentityHeaders};
pub use self::caller::Caller;
pub use self::certificate::ClientCertificate;
pub use self::chain::{Authorities, ChainError};
pub use self::front_proxy_check::{PassedCheck, check_front_proxy};
pub use self::header_probe::{HeaderProber, ProbedHeaders};
pub use self::impersonation::{
    Impersonation, ImpersonationError, is_impersonation_header, remove_impersonation_headers,
};
pub use self::probe_connection::{AUTHENTICATION_CONFIG_MAP, CheckError, ProbeConnection};
pub use self::proof_of_key::ProofOfKey;
pub use self::rejection::Rejection;
pub use self::strip::StripList;
pub use self::subject::Subject;
pub use self::token::{TokenHash, claimed_service_account};
pub use self::token_cache::{TokenCache, TokenStatus};
pub use self::user::User;
