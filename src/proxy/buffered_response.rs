//! The part of a response that is kept back until it is known that the request need not be sent again.

use std::future::poll_fn;
use std::rc::Rc;

use crate::io::{Broken, Chunk, Upload};
use crate::limits::{Quota, Reservation};
use crate::upstream::ResponseBody;

#[derive(Debug)]
pub struct BufferedResponse {
    pub chunks: Vec<Chunk>,
    reservation: Reservation,
}

impl BufferedResponse {
    pub fn new(quota: &Rc<Quota>) -> Self {
        Self { chunks: Vec::new(), reservation: Reservation::new(quota) }
    }

    /// Reads until the body is complete or too large to buffer. Cancelling this loses no data.
    pub async fn fill(&mut self, body: &mut ResponseBody, upload: &mut Upload) -> Result<(), Broken> {
        loop {
            let next = poll_fn(|cx| {
                body.keep_uploading(cx, upload);
                body.poll_chunk(cx)
            });
            let (chunk, cost) = next.await?.into_retained();
            self.chunks.push(chunk);
            if self.is_whole() || !self.reservation.grow(cost, MAX_BUFFERED) {
                return Ok(());
            }
        }
    }

    pub fn is_whole(&self) -> bool {
        self.chunks.last().is_some_and(Chunk::is_end)
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.chunks.iter().flat_map(Chunk::data).copied().collect()
    }
}

pub const MAX_BUFFERED: usize = 256 * 1024;
