//! The part of a response that is kept back until it is known that the request need not be sent again.

use std::future::poll_fn;
use std::rc::Rc;

use crate::io::{Broken, Piece, Upload};
use crate::limits::{Quota, Reservation};
use crate::upstream::Download;

#[derive(Debug)]
pub struct Held {
    pub pieces: Vec<Piece>,
    reservation: Reservation,
}

impl Held {
    pub fn new(quota: &Rc<Quota>) -> Self {
        Self { pieces: Vec::new(), reservation: Reservation::new(quota) }
    }

    /// Reads until the body is whole, or too large to hold. Cancelling this loses nothing.
    pub async fn fill(&mut self, body: &mut Download, upload: &mut Upload) -> Result<(), Broken> {
        loop {
            let next = poll_fn(|cx| {
                body.keep_uploading(cx, upload);
                body.poll_piece(cx)
            });
            let (piece, cost) = next.await?.for_keeping();
            self.pieces.push(piece);
            if self.is_whole() || !self.reservation.grow(cost, MOST_HELD) {
                return Ok(());
            }
        }
    }

    pub fn is_whole(&self) -> bool {
        self.pieces.last().is_some_and(Piece::is_end)
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.pieces.iter().flat_map(Piece::data).copied().collect()
    }
}

pub const MOST_HELD: usize = 256 * 1024;
