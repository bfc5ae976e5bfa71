//! h2 would queue all that has arrived, and its queues never shrink. So it is fed in helpings, and the
//! streams' tasks run between them. What they pass on is then still in the processor's cache, too.

use super::frames::{FrameHeader, Frames};

/// A helping ends at whichever of these comes first.
#[derive(Clone, Copy, Debug)]
pub struct Helping {
    pub bytes: usize,
    /// Runs of headers and data that each belong to one stream. The last ends with its first frame.
    pub streams: usize,
}

#[derive(Debug)]
pub struct Helpings {
    frames: Frames,
    size: Helping,
    left: Helping,
    /// Zero at the start of a helping.
    stream: u32,
}

impl Helpings {
    pub fn new(frames: Frames, size: Helping) -> Self {
        Self { frames, size, left: size, stream: 0 }
    }

    pub fn begin(&mut self) {
        (self.left, self.stream) = (self.size, 0);
    }

    pub fn is_over(&self) -> bool {
        self.left.bytes == 0 || (self.left.streams == 0 && self.frames.is_between_frames())
    }

    /// How many of these bytes belong to the current helping.
    pub fn take(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() && !self.is_over() {
            let (taken, header) = self.frames.take(rest);
            (rest, self.left.bytes) = (&rest[taken..], self.left.bytes.saturating_sub(taken));
            if let Some(FrameHeader { kind: FrameHeader::HEADERS | FrameHeader::DATA, stream, .. }) = header
                && std::mem::replace(&mut self.stream, stream) != stream
            {
                self.left.streams = self.left.streams.saturating_sub(1);
            }
        }
        bytes.len() - rest.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::frame;

    /// The frames in each helping, for frames of ten bytes on these streams. Zero is a ping's.
    fn helpings(size: Helping, streams: &[u8], step: usize) -> Vec<usize> {
        let bytes: Vec<_> =
            streams.iter().flat_map(|id| frame(if *id == 0 { 6 } else { 0 }, 0, *id, b"x")).collect();
        let (mut helpings, mut lengths) = (Helpings::new(Frames::of_a_server(), size), vec![0]);
        for mut piece in bytes.chunks(step) {
            while !piece.is_empty() {
                if helpings.is_over() {
                    helpings.begin();
                    lengths.push(0);
                }
                let taken = helpings.take(piece);
                piece = &piece[taken..];
                *lengths.last_mut().unwrap() += taken;
            }
        }
        assert!(lengths.iter().all(|length| length % 10 == 0), "{lengths:?}");
        lengths.into_iter().map(|length| length / 10).collect()
    }

    #[test]
    fn a_burst_over_many_streams_is_divided_and_a_flood_on_one_only_by_its_bytes() {
        let size = Helping { bytes: 60, streams: 2 };
        for step in 1..100 {
            assert_eq!(helpings(size, &[1, 3, 5, 0, 0, 7, 9, 9, 1], step), [2, 4, 3]);
            assert_eq!(helpings(size, &[1; 14], step), [6, 6, 2]);
        }
    }
}
