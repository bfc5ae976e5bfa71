//! The certificate of one client connection, and the cached result of verifying it.

use std::rc::Rc;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;

use super::chain::{Authorities, ChainError};
use super::rejection::Rejection;
use super::user::User;
use crate::clock::UnixSeconds;

/// A client's certificate chain. The apiserver verifies the chain on every request. The gateway instead caches the
/// result until the passing of time or a new CA bundle could change it.
#[derive(Debug)]
pub struct ClientCertificate {
    chain: Box<[CertificateDer<'static>]>,
    verification: Option<Verification>,
}

#[derive(Debug)]
struct Verification {
    user: Result<Rc<User>, Rejection>,
    authorities: Arc<Authorities>,
    holds_until: UnixSeconds,
}

impl ClientCertificate {
    /// `chain` comes from a finished handshake, which has proved that the client holds the leaf's key.
    pub fn new(chain: &[CertificateDer<'static>]) -> Self {
        Self { chain: chain.into(), verification: None }
    }

    pub fn user(&mut self, authorities: &Arc<Authorities>, now: UnixSeconds) -> Result<Rc<User>, Rejection> {
        let holds = |verification: &&Verification| {
            now <= verification.holds_until && Arc::ptr_eq(&verification.authorities, authorities)
        };
        if let Some(verification) = self.verification.as_ref().filter(holds) {
            return verification.user.clone();
        }
        let (user, holds_until) = match authorities.verify(&self.chain, now) {
            Ok(chain) => (User::from_chain(&chain).map(Rc::new), chain.not_after()),
            Err(error @ ChainError::NotYetValid) => (Err(error.into()), now),
            Err(error) => (Err(error.into()), UnixSeconds::MAX),
        };
        self.verification =
            Some(Verification { user: user.clone(), authorities: authorities.clone(), holds_until });
        user
    }

    /// Returns when the first certificate of the chain expires. The value is meaningful only after `user` has
    /// succeeded.
    pub fn valid_until(&self) -> UnixSeconds {
        self.verification.as_ref().map_or(0, |verification| verification.holds_until)
    }
}
