//! A byte queue that borrows its memory from a thread-local pool, and only while it is not empty.

use std::cell::{Cell, RefCell};
use std::ops::Range;

#[derive(Debug, Default)]
pub struct Buffer {
    memory: Option<Box<[u8]>>,
    filled: Range<usize>,
}

struct BufferPool {
    /// A buffer is nearly always emptied in the poll that filled it, so all of a thread's connections share a few
    /// buffers, which stay in the CPU cache.
    spares: RefCell<Vec<Box<[u8]>>>,
    lent: Cell<usize>,
}

thread_local! {
    static BUFFER_POOL: BufferPool = const { BufferPool { spares: RefCell::new(Vec::new()), lent: Cell::new(0) } };
}

impl Buffer {
    /// This is four full TLS records, and as much as rustls accepts in one call.
    pub const SIZE: usize = 64 * 1024;

    pub fn is_empty(&self) -> bool {
        self.filled.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| self.filled.end == memory.len())
    }

    pub fn bytes(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory[self.filled.clone()])
    }

    /// Calls `write` with the free space, which may still hold another connection's old bytes. `write` returns how many
    /// bytes it has filled.
    pub fn fill(&mut self, write: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let memory = self.memory.get_or_insert_with(|| BUFFER_POOL.with(BufferPool::lend));
        let length = write(&mut memory[self.filled.end..]);
        self.filled.end += length;
        self.consume(0);
        length
    }

    pub fn consume(&mut self, length: usize) {
        self.filled.start += length;
        if self.is_empty() {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        self.filled = 0..0;
        if let Some(memory) = self.memory.take().filter(|memory| memory.len() == Self::SIZE) {
            // This fails only while the thread is exiting.
            let _ = BUFFER_POOL.try_with(|buffer_pool| buffer_pool.take_back(memory));
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.clear();
    }
}

impl BufferPool {
    fn lend(&self) -> Box<[u8]> {
        if self.lent.get() >= MAX_LENT {
            return vec![0; SMALL].into();
        }
        self.lent.update(|lent| lent + 1);
        self.spares.borrow_mut().pop().unwrap_or_else(|| vec![0; Buffer::SIZE].into())
    }

    fn take_back(&self, memory: Box<[u8]>) {
        self.lent.update(|lent| lent.saturating_sub(1));
        let mut spares = self.spares.borrow_mut();
        if spares.len() < MAX_SPARES {
            spares.push(memory);
        }
    }
}

/// A peer that does not read keeps its buffers. Such peers can hold up to 16 MiB on each thread. Beyond that, all
/// connections get buffers of `SMALL` bytes.
const MAX_LENT: usize = 256;
const SMALL: usize = 4096;
const MAX_SPARES: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_buffers_are_lent_up_to_a_limit_and_come_back() {
        let filled = || {
            let mut buffer = Buffer::default();
            (buffer.fill(|room| room.len()), buffer)
        };
        let buffered: Vec<_> = (0..MAX_LENT).map(|_| filled()).collect();
        assert_eq!((buffered[MAX_LENT - 1].0, filled().0), (Buffer::SIZE, SMALL));
        drop(buffered);
        assert_eq!(filled().0, Buffer::SIZE);
    }
}
