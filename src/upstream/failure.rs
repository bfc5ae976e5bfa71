//! Why a request got no response, which decides whether it may be sent again.

use http::Response;

use crate::cluster::DialError;
use crate::io::Source;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It never reached the backend.
    Unreachable(Box<DialError>),
    /// It never ran: the backend refused the stream, or its GOAWAY came first.
    Refused,
    /// It may have run.
    Lost,
    /// The backend does not take it for a request at all, and no other would.
    Malformed,
    /// The client broke off its own request.
    Abandoned,
}

pub type ResponseResult = Result<Response<Source>, Failure>;

impl From<DialError> for Failure {
    fn from(error: DialError) -> Self {
        Self::Unreachable(Box::new(error))
    }
}
