//! One backend's stream of a watch, cut into whole events.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};

use super::gzip::Inflater;
use crate::io::{Broken, Chunk};
use crate::kube::watch::{Boundary, Encoding, Framer};
use crate::limits::{Quota, Reservation};
use crate::upstream::{InFlightGuard, ResponseBody};

pub struct Stream {
    pub in_flight: InFlightGuard,
    /// Few streams have one, and it is boxed to keep an open watch's task small.
    adapter: Option<Box<Adapter>>,
    body: ResponseBody,
    /// It is `None` once the stream has turned out not to be one that the gateway can take apart.
    framer: Option<Framer>,
    /// These bytes have been read from the backend, and not looked at yet.
    unread: Bytes,
    ended: bool,
    /// The start of an event whose end has yet to come.
    gathered: Option<Box<Gathered>>,
    /// Whether an event is too large to gather, and is being passed on as it comes.
    is_spilling: bool,
    quota: Rc<Quota>,
}

enum Adapter {
    Inflater(Inflater),
    /// These events come before the body.
    SharedEvents(SharedEvents),
}

/// A watch-list's initial events and the bookmark that ends them, which another request has fetched.
pub type SharedEvents = Box<dyn Iterator<Item = Result<Bytes, Broken>>>;

struct Gathered {
    bytes: BytesMut,
    reservation: Reservation,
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
    pub fn new(
        encoding: Option<Encoding>,
        quota: &Rc<Quota>,
        body: ResponseBody,
        in_flight: InFlightGuard,
    ) -> Self {
        Self {
            in_flight,
            adapter: None,
            body,
            framer: encoding.map(Framer::new),
            unread: Bytes::new(),
            ended: false,
            gathered: None,
            is_spilling: false,
            quota: quota.clone(),
        }
    }

    /// Call it for a response whose `Content-Encoding` is gzip.
    pub fn inflate(&mut self) {
        self.adapter = Some(Box::new(Adapter::Inflater(Inflater::default())));
    }

    /// Call it for an uncompressed response that begins where `events` end.
    pub fn begin_with(&mut self, events: SharedEvents) {
        self.adapter = Some(Box::new(Adapter::SharedEvents(events)));
    }

    pub fn may_be_queued(&self) -> bool {
        self.body.may_be_queued()
    }

    pub fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        loop {
            if !self.unread.is_empty() {
                match self.cut() {
                    Some(item) => return Poll::Ready(item),
                    None => continue,
                }
            }
            match self.read_adapter() {
                Ok(Some(bytes)) => {
                    self.unread = bytes;
                    continue;
                }
                Err(Broken) => return Poll::Ready(Item::Broken),
                Ok(None) => {}
            }
            if self.ended {
                let is_whole = self.gathered.is_none()
                    && !self.is_spilling
                    && !matches!(self.adapter.as_deref(), Some(Adapter::Inflater(inflater)) if !inflater.is_between_members());
                return Poll::Ready(if is_whole { Item::End } else { Item::Broken });
            }
            // Reading returns credit to the backend, so an event may be larger than the stream's window.
            let Ok(chunk) = ready!(self.body.poll_chunk(cx)) else { return Poll::Ready(Item::Broken) };
            self.ended = chunk.is_end();
            if let Chunk::Data(data) | Chunk::Last(data) = chunk {
                match self.adapter.as_deref_mut() {
                    Some(Adapter::Inflater(inflater)) => inflater.feed(data),
                    _ => self.unread = data,
                }
            }
        }
    }

    fn read_adapter(&mut self) -> Result<Option<Bytes>, Broken> {
        match self.adapter.as_deref_mut() {
            None => Ok(None),
            Some(Adapter::Inflater(inflater)) => inflater.read(),
            Some(Adapter::SharedEvents(events)) => {
                let next = events.next();
                self.adapter.take_if(|_| next.is_none());
                next.transpose()
            }
        }
    }

    /// An event that lies within one chunk is passed on without a copy.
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
        if self.is_spilling {
            return Some(self.spill(bytes, last));
        }
        let mut gathered = match self.gathered.take() {
            None if last => return Some(Item::Event(bytes)),
            None => Box::new(Gathered { bytes: BytesMut::new(), reservation: Reservation::new(&self.quota) }),
            Some(gathered) => gathered,
        };
        gathered.bytes.extend_from_slice(&bytes);
        if last {
            Some(Item::Event(gathered.bytes.freeze()))
        } else if gathered.reservation.grow(bytes.len(), MAX_EVENT) {
            self.gathered = Some(gathered);
            None
        } else {
            Some(self.spill(gathered.bytes.freeze(), false))
        }
    }

    fn spill(&mut self, bytes: Bytes, last: bool) -> Item {
        self.is_spilling = !last;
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
