//! The cryptography that every TLS configuration uses.

use std::sync::{Arc, LazyLock};

use rustls::CipherSuite;
use rustls::crypto::CryptoProvider;

/// The provider is aws-lc-rs, because ring cannot verify P-521 signatures. AES-128-GCM is preferred, as it is in Go.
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
    // aws-lc uses the wide AES instructions (VAES) only together with AVX-512. On a CPU that has VAES but not AVX-512,
    // ring is twice as fast.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        let ring_suite = rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
        provider
            .cipher_suites
            .iter_mut()
            .filter(|suite| suite.suite() == ring_suite.suite())
            .for_each(|suite| *suite = ring_suite);
    }
    Arc::new(provider)
});
