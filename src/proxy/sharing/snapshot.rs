//! The body of one response, held once for all the requests that it answers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header};
use tokio::time::Instant;

use super::authorization::{Authorization, Check};
use super::key::ListKey;
use crate::balance::BackendId;
use crate::kube::version::Release;
use crate::limits::{Budget, Charge};

/// It has no field for the response's other headers, so those of one caller cannot reach another.
pub struct Snapshot {
    key: Arc<ListKey>,
    blocks: Vec<Bytes>,
    format: Format,
    pub origin: Origin,
    pub uncompressed_size: u64,
    /// The check that a caller has to pass.
    pub check: Check,
    has_been_read: AtomicBool,
}

/// Where and when a snapshot was asked for.
#[derive(Clone, Copy)]
pub struct Origin {
    pub backend: BackendId,
    pub release: Option<Release>,
    pub asked_at: Instant,
}

/// The headers that describe a body.
struct Format {
    content_type: Option<HeaderValue>,
    content_encoding: Option<HeaderValue>,
}

pub struct SnapshotBuilder {
    budget: Arc<Budget>,
    format: Format,
    blocks: Vec<Bytes>,
    unfinished: Vec<u8>,
    size: usize,
}

/// A block stays charged to the budget until the last copy of it has left a connection's send queue.
struct Block {
    data: Box<[u8]>,
    _charge: Charge,
}

pub struct OverBudget;

/// A snapshot's bytes, for a caller that may have them.
pub struct Reader {
    snapshot: Arc<Snapshot>,
    next_block: usize,
    /// Whether the snapshot has been read before, so that this reader has saved a fetch.
    pub saves_a_fetch: bool,
}

impl Snapshot {
    /// This is the only way to the bytes. Returns `None` if the authorisation is for another request, or if the caller's own
    /// answer would have looked different.
    pub fn open(self: Arc<Self>, authorization: &Authorization) -> Option<Reader> {
        let is_same = *authorization.member().request() == self.key.request
            && authorization.release() == self.origin.release
            && authorization.content_type() == self.format.content_type.as_ref()
            && authorization.check() == self.check
            && self.key.source.is_none_or(|source| source == self.origin.backend);
        is_same.then(|| Reader {
            saves_a_fetch: self.has_been_read.swap(true, Relaxed),
            snapshot: self,
            next_block: 0,
        })
    }
}

impl Reader {
    /// Makes the head of the caller's own response describe this body.
    pub fn describe(&self, headers: &mut HeaderMap) {
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::CONTENT_ENCODING);
        if let Some(encoding) = &self.snapshot.format.content_encoding {
            headers.insert(header::CONTENT_ENCODING, encoding.clone());
            headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
        }
    }
}

impl Iterator for Reader {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let block = self.snapshot.blocks.get(self.next_block)?;
        self.next_block += 1;
        Some(block.clone())
    }
}

impl SnapshotBuilder {
    pub fn new(budget: Arc<Budget>, headers: &HeaderMap) -> Self {
        // A header's value is a slice of its connection's read buffer, and would keep all of that alive.
        let copy = |name| headers.get(name).and_then(|value| HeaderValue::from_bytes(value.as_bytes()).ok());
        let format = Format {
            content_type: copy(header::CONTENT_TYPE),
            content_encoding: copy(header::CONTENT_ENCODING),
        };
        Self { budget, format, blocks: Vec::new(), unfinished: Vec::new(), size: 0 }
    }

    /// `data` is kept within one block, so that an event can be relayed from there without a copy. Returns whether a block
    /// has been finished.
    pub fn append(&mut self, data: &[u8]) -> Result<bool, OverBudget> {
        self.unfinished.extend_from_slice(data);
        let is_full = self.unfinished.len() >= BLOCK_SIZE;
        if is_full {
            self.finish_block()?;
        }
        Ok(is_full)
    }

    pub fn finish(
        mut self,
        key: Arc<ListKey>,
        origin: Origin,
        uncompressed_size: u64,
        check: Check,
    ) -> Result<Snapshot, OverBudget> {
        if !self.unfinished.is_empty() {
            self.finish_block()?;
        }
        let Self { blocks, format, .. } = self;
        Ok(Snapshot {
            key,
            blocks,
            format,
            origin,
            uncompressed_size,
            check,
            has_been_read: AtomicBool::new(false),
        })
    }

    /// One snapshot may take half of the budget, because the next is fetched while it is being sent.
    fn finish_block(&mut self) -> Result<(), OverBudget> {
        self.size += self.unfinished.len();
        let has_room = self.size <= self.budget.limit() / 2;
        let charge =
            has_room.then(|| self.budget.charge(self.unfinished.len())).flatten().ok_or(OverBudget)?;
        self.blocks.push(Bytes::from_owner(Block { data: self.unfinished[..].into(), _charge: charge }));
        self.unfinished.clear();
        Ok(())
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

const BLOCK_SIZE: usize = 64 * 1024;
