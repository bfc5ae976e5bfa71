//! The reasons why a client's certificate does not authenticate a user.

use super::chain::ChainError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    Chain(#[from] ChainError),
    #[error("it has no common name")]
    NoName,
    #[error("its subject has a leading or trailing space, a control character or an invalid UID")]
    UnsafeSubject,
}

impl Rejection {
    /// Returns the value of the metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Chain(ChainError::Expired) => "expired",
            Self::Chain(ChainError::NotYetValid) => "not_yet_valid",
            Self::Chain(ChainError::Untrusted) => "untrusted",
            Self::Chain(ChainError::WrongUsage) => "wrong_usage",
            Self::Chain(ChainError::Malformed) => "malformed",
            Self::NoName | Self::UnsafeSubject => "bad_subject",
        }
    }
}
