//! Key material, and the checks on the certificates that clients and backends present.

mod backend;
mod chain;
mod errors;
mod handshake;
pub(crate) mod pem;
mod pki;
mod policies;
mod serving;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::CipherSuite;
use rustls::crypto::CryptoProvider;

pub use chain::{Authorities, ChainError, VerifiedChain};
pub use errors::explain;
pub use pki::{BackendTls, Fingerprint, KeyFiles, Pki};
pub use serving::{ServerConfigs, host_names};

/// Seconds since 1970, the unit of a certificate's validity.
pub type UnixSeconds = i64;

pub fn unix_now() -> UnixSeconds {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs() as i64)
}

pub fn date(time: UnixSeconds) -> impl std::fmt::Display {
    // The formatter takes no year beyond 9999, and neither does a certificate.
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.clamp(0, 253_402_300_799) as u64))
}

/// aws-lc-rs, because ring cannot verify P-521. AES-128-GCM comes first, as it does in Go.
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.cipher_suites.sort_by_key(|suite| {
        !matches!(
            suite.suite(),
            CipherSuite::TLS13_AES_128_GCM_SHA256
                | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
                | CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
        )
    });
    // aws-lc uses the wide AES instructions only together with AVX-512. Without that, ring is twice as fast.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        let rings = rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
        provider
            .cipher_suites
            .iter_mut()
            .filter(|suite| suite.suite() == rings.suite())
            .for_each(|suite| *suite = rings);
    }
    Arc::new(provider)
});
