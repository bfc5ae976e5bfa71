//! Lets a header probe use the same connection that the client's request will be sent on.
use bytes::Bytes;
use http::{Request, Response};

use super::exchange::{BackendResponse, RequestSlot};
use crate::auth::{CheckError, ProbeConnection};
use crate::cluster::Backend;
use crate::io::Upload;

pub(super) struct ProbedSlot<'a> {
    pub slot: RequestSlot,
    pub backend: &'a Backend,
}

impl ProbeConnection for ProbedSlot<'_> {
    async fn send(
        self,
        mut request: Request<()>,
        body: &'static str,
    ) -> Result<(Self, Response<Bytes>), CheckError> {
        let Self { slot, backend } = self;
        let exchange = async {
            *request.uri_mut() = format!("https://{}{}", backend.name, request.uri()).parse().ok()?;
            let BackendResponse { head, mut body } =
                slot.exchange(request, &mut Upload::of(body)).await.ok()?;
            let response = Response::from_parts(head, body.read_limited().await?);
            Some((Self { slot: body.into_slot().await?, backend }, response))
        };
        exchange.await.ok_or_else(|| CheckError::Unanswered("the connection has failed".into()))
    }
}
