//! A queue of bytes that borrows its memory from the thread only while it holds any.

use std::cell::Cell;
use std::ops::Range;

#[derive(Debug, Default)]
pub struct Buffer {
    memory: Option<Box<[u8]>>,
    filled: Range<usize>,
}

thread_local! {
    /// A buffer is nearly always emptied in the poll that filled it, so all of a thread's connections take
    /// turns with these two, which stay in the processor's cache.
    static SPARES: [Cell<Option<Box<[u8]>>>; 2] = const { [Cell::new(None), Cell::new(None)] };
}

impl Buffer {
    /// Four full TLS records, and as much as rustls takes in one call.
    pub const SIZE: usize = 64 * 1024;

    pub fn is_empty(&self) -> bool {
        self.filled.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.filled.end == Self::SIZE
    }

    pub fn bytes(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory[self.filled.clone()])
    }

    /// `write` gets the free room, which may hold another connection's old bytes, and says how much it filled.
    pub fn fill(&mut self, write: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let spare = || SPARES.with(|spares| spares.iter().find_map(Cell::take));
        let memory = self.memory.get_or_insert_with(|| spare().unwrap_or_else(|| vec![0; Self::SIZE].into()));
        let length = write(&mut memory[self.filled.end..]);
        self.filled.end += length;
        self.consume(0);
        length
    }

    pub fn consume(&mut self, length: usize) {
        self.filled.start += length;
        if self.is_empty() {
            self.filled = 0..0;
            SPARES.with(|spares| {
                spares.iter().fold(self.memory.take(), |moved, spare| spare.replace(Some(moved?)))
            });
        }
    }
}
