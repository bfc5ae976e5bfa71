//! The reasons why a request can get no response. The reason decides whether the request may be retried.

use http::Response;

use crate::auth::ImpersonationError;
use crate::cluster::DialError;
use crate::io::Source;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The request never reached the backend.
    Unreachable(Box<DialError>),
    /// The request never ran, because the backend refused the stream or had already sent a GOAWAY.
    Refused,
    /// The request was sent and may have run.
    Lost,
    /// The backend rejected the request as malformed, and any other backend would too.
    Malformed,
    /// The client aborted its own request.
    ClientAborted,
    /// The request was not sent, because of its `Impersonate-*` headers.
    Impersonation(Box<ImpersonationError>),
}

pub type ResponseResult = Result<Response<Source>, Failure>;

impl From<DialError> for Failure {
    fn from(error: DialError) -> Self {
        Self::Unreachable(Box::new(error))
    }
}

impl From<ImpersonationError> for Failure {
    fn from(error: ImpersonationError) -> Self {
        Self::Impersonation(Box::new(error))
    }
}
