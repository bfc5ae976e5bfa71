//! One backend's stream of a watch, cut into whole events.

use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;

use super::session::Watch;
use crate::io::Chunk;
use crate::kube::version::Release;
use crate::kube::watch::{Boundary, Framer};
use crate::limits::Reservation;
use crate::upstream::{InFlightGuard, ResponseBody};

pub struct Stream {
    pub load: InFlightGuard,
    /// Whether bookmarks were asked for that the client did not ask for.
    pub hides_bookmarks: bool,
    pub opened: Instant,
    /// The backend's release and the roster's count of outages when it was opened.
    pub release: Option<Release>,
    pub outages: u64,
    body: ResponseBody,
    /// `None` once the stream has turned out not to be one that the gateway can take apart.
    framer: Option<Framer>,
    /// Read from the backend and not looked at yet.
    unread: Bytes,
    ended: bool,
    partial: Partial,
    reservation: Reservation,
    peeked: Option<Box<Item>>,
}

/// The event that has begun and not ended.
enum Partial {
    None,
    Gathering(BytesMut),
    /// It is too large to gather, and is being passed on as it comes.
    Spilling,
}

#[derive(Debug)]
pub enum Item {
    Event(Bytes),
    /// White space between events.
    Filler(Bytes),
    /// Part of an event that was too large to gather.
    Fragment {
        bytes: Bytes,
        last: bool,
    },
    /// Bytes of a stream that is not taken apart.
    Raw(Bytes),
    /// The backend has ended the stream after a whole event.
    End,
    /// It has broken off. Any part of an event that was gathered is dropped.
    Broken,
}

impl Stream {
    pub(super) fn new(watch: &Watch, body: ResponseBody, load: InFlightGuard, hides_bookmarks: bool) -> Self {
        let release = load.handle.state().release();
        Self {
            load,
            release,
            hides_bookmarks,
            opened: Instant::now(),
            outages: watch.watches.view.snapshot().outages,
            body,
            framer: watch.encoding.map(Framer::new),
            unread: Bytes::new(),
            ended: false,
            partial: Partial::None,
            reservation: Reservation::new(&watch.call.client.event_quota),
            peeked: None,
        }
    }

    pub fn may_be_queued(&self) -> bool {
        self.body.may_be_queued()
    }

    /// Makes `item` the next again.
    pub fn put_back(&mut self, item: Item) {
        self.peeked = Some(Box::new(item));
    }

    pub fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        if let Some(item) = self.peeked.take() {
            return Poll::Ready(*item);
        }
        loop {
            if !self.unread.is_empty() {
                match self.cut() {
                    Some(item) => return Poll::Ready(item),
                    None => continue,
                }
            }
            if self.ended {
                return Poll::Ready(if matches!(self.partial, Partial::None) {
                    Item::End
                } else {
                    Item::Broken
                });
            }
            // Reading returns credit to the backend, so an event may be larger than the stream's window.
            match ready!(self.body.poll_chunk(cx)) {
                Ok(Chunk::Data(data)) => self.unread = data,
                Ok(Chunk::Last(data)) => (self.unread, self.ended) = (data, true),
                Ok(Chunk::Trailers(_)) => self.ended = true,
                Err(_) => return Poll::Ready(Item::Broken),
            }
        }
    }

    /// An event that lies within one piece is passed on without a copy.
    fn cut(&mut self) -> Option<Item> {
        let (length, last) = match self.framer.as_mut().map(|framer| framer.advance(&self.unread)) {
            Some(Boundary::Event(length)) => (length, true),
            Some(Boundary::Partial) => (self.unread.len(), false),
            Some(Boundary::Filler(length)) => return Some(Item::Filler(self.take(length))),
            Some(Boundary::Malformed) | None => {
                self.framer = None;
                return Some(Item::Raw(self.take(self.unread.len())));
            }
        };
        let bytes = self.take(length);
        let mut gathered = match std::mem::replace(&mut self.partial, Partial::None) {
            Partial::None if last => return Some(Item::Event(bytes)),
            Partial::None => BytesMut::new(),
            Partial::Gathering(gathered) => gathered,
            Partial::Spilling => return Some(self.spill(bytes, last)),
        };
        gathered.extend_from_slice(&bytes);
        if last {
            self.reservation.release();
            Some(Item::Event(gathered.freeze()))
        } else if self.reservation.grow(bytes.len(), MAX_EVENT) {
            self.partial = Partial::Gathering(gathered);
            None
        } else {
            self.reservation.release();
            Some(self.spill(gathered.freeze(), false))
        }
    }

    fn spill(&mut self, bytes: Bytes, last: bool) -> Item {
        self.partial = if last { Partial::None } else { Partial::Spilling };
        Item::Fragment { bytes, last }
    }

    /// Leaves no empty slice behind, which would keep the connection's read buffer alive.
    fn take(&mut self, length: usize) -> Bytes {
        if length == self.unread.len() {
            std::mem::take(&mut self.unread)
        } else {
            self.unread.split_to(length)
        }
    }
}

/// client-go reads no larger event either.
const MAX_EVENT: usize = 16 << 20;
