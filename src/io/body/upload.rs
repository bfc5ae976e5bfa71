//! A request's body. It is passed on as it arrives, and a copy is kept so that it can be sent again.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::chunk::{Broken, Piece};
use super::request_body::RequestBody;
use super::sink::Sink;
use super::source::Source;
use crate::limits::{Quota, Reservation};

#[derive(Debug)]
pub struct Upload {
    source: RequestBody,
    pieces: VecDeque<Piece>,
    /// How many of `pieces` the current attempt has sent.
    sent: usize,
    /// Present for as long as `pieces` starts at the body's beginning.
    copy: Option<Reservation>,
    received: u64,
    empty: bool,
}

impl Upload {
    pub fn new(source: RequestBody, quota: &Rc<Quota>) -> Self {
        if source.0.is_finished() {
            return Self::none();
        }
        Self { source, copy: Some(Reservation::new(quota)), empty: false, ..Self::none() }
    }

    pub fn none() -> Self {
        Self {
            source: RequestBody(Source::Empty),
            pieces: VecDeque::new(),
            sent: 0,
            copy: None,
            received: 0,
            empty: true,
        }
    }

    /// For one attempt at a call of the gateway's own.
    pub fn of(body: &'static str) -> Self {
        Self { pieces: [Piece::Last(body.into())].into(), empty: false, ..Self::none() }
    }

    /// Reads ahead until the client has sent everything, or more than is worth keeping for this.
    /// Cancelling it loses nothing.
    pub async fn gather(&mut self) -> Result<(), Broken> {
        while !self.is_whole() && self.received < MOST_GATHERED {
            let (piece, cost) = poll_fn(|cx| self.poll_source(cx)).await?;
            self.received += piece.data().len() as u64;
            self.pieces.push_back(piece);
            if !self.copy.as_mut().is_some_and(|copy| copy.grow(cost, MOST_KEPT)) {
                self.commit();
                break;
            }
        }
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.empty || self.pieces.back().is_some_and(Piece::is_end)
    }

    pub fn is_empty(&self) -> bool {
        self.empty
    }

    pub fn bytes_received(&self) -> u64 {
        self.received
    }

    /// Goes back to the beginning for another attempt. False if the body was too large to keep.
    pub fn rewind(&mut self) -> bool {
        if self.copy.is_some() {
            self.sent = 0;
        }
        self.empty || self.copy.is_some()
    }

    /// Gives up the copy once the answer has begun.
    pub fn commit(&mut self) {
        self.copy = None;
        self.pieces.drain(..std::mem::take(&mut self.sent));
    }

    /// Ready when all is sent or the backend wants no more. The error means that the client broke off.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, sink: &mut Sink) -> Poll<Result<(), Broken>> {
        while ready!(sink.poll_ready(cx)).is_ok() {
            let piece = ready!(self.poll_piece(cx))?;
            let is_end = piece.is_end();
            if sink.send(piece).is_err() || is_end {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Trailers are dropped. The apiserver reads none, and closes the whole connection if they arrive
    /// for a stream that it has already answered.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Piece, usize), Broken>> {
        self.source
            .0
            .poll_piece(cx)
            .map_ok(|piece| if let Piece::Trailers(_) = piece { Piece::END } else { piece }.for_keeping())
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Broken>> {
        if self.sent == self.pieces.len() {
            let (piece, cost) = ready!(self.poll_source(cx))?;
            self.received += piece.data().len() as u64;
            if !self.copy.as_mut().is_some_and(|copy| copy.grow(cost, MOST_KEPT)) {
                self.commit();
                return Poll::Ready(Ok(piece));
            }
            self.pieces.push_back(piece);
        }
        self.sent += 1;
        Poll::Ready(Ok(self.pieces[self.sent - 1].clone()))
    }
}

const MOST_GATHERED: u64 = 64 * 1024;
/// The apiserver takes objects of up to 3 MiB. The rest is room for the bookkeeping.
const MOST_KEPT: usize = (3 << 20) + (256 << 10);
