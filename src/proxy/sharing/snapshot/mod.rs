//! The body of one response, held once for all the requests that it answers. Only `answer` can read it.

mod answer;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

pub use self::answer::Answer;
use super::authorization::Check;
use super::key::ListKey;
use crate::balance::BackendId;
use crate::kube::version::Release;
use crate::limits::{Budget, Charge};

/// A snapshot has no field for the response's other headers, so those of one caller cannot reach another.
pub struct Snapshot {
    key: Arc<ListKey>,
    blocks: Arc<Blocks>,
    format: Format,
    pub origin: Origin,
    pub uncompressed_size: u64,
    /// The check that a caller has to pass.
    pub check: Check,
    has_answered: AtomicBool,
}

/// Where and when a snapshot was fetched.
#[derive(Clone, Copy)]
pub struct Origin {
    pub backend: BackendId,
    pub release: Option<Release>,
    pub asked_at: Instant,
    /// The apiserver had read the objects by this time.
    pub answered_at: Instant,
}

/// The headers that describe a body.
struct Format {
    content_type: Option<HeaderValue>,
    content_encoding: Option<HeaderValue>,
}

/// The bytes. They are dropped after `MAX_AGE` at the latest, so that readers which have stopped cannot keep the budget full.
struct Blocks {
    unexpired: Mutex<Option<Vec<Bytes>>>,
    _stops_timer: oneshot::Sender<()>,
}

/// A block stays charged to the budget until the last copy of it has left a connection's send queue.
struct Block {
    data: Box<[u8]>,
    _charge: Charge,
}

pub struct SnapshotBuilder {
    budget: Arc<Budget>,
    format: Format,
    blocks: Vec<Bytes>,
    unfinished: Vec<u8>,
    size: usize,
}

pub struct OverBudget;

impl Blocks {
    fn new(blocks: Vec<Bytes>) -> Arc<Self> {
        let (_stops_timer, dropped) = oneshot::channel();
        let blocks = Arc::new(Self { unexpired: Mutex::new(Some(blocks)), _stops_timer });
        let weak = Arc::downgrade(&blocks);
        tokio::spawn(async move {
            let _ = timeout(MAX_AGE, dropped).await;
            if let Some(blocks) = weak.upgrade() {
                blocks.unexpired().take();
            }
        });
        blocks
    }

    fn unexpired(&self) -> MutexGuard<'_, Option<Vec<Bytes>>> {
        self.unexpired.lock().unwrap_or_else(PoisonError::into_inner)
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
        let (blocks, format) = (Blocks::new(self.blocks), self.format);
        Ok(Snapshot {
            key,
            blocks,
            format,
            origin,
            uncompressed_size,
            check,
            has_answered: AtomicBool::new(false),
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
/// This is twice the time that an apiserver gives a list's reader.
const MAX_AGE: Duration = Duration::from_mins(2);
