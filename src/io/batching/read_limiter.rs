//! Feeds received bytes to h2 in batches.
//!
//! h2 would otherwise queue everything that has arrived, and its queues never shrink. With batches, h2 hands each one
//! over to the application before it reads the next. The data is then also still in the CPU cache when it is forwarded.

use std::time::Duration;

use tokio::time::Instant;

use super::frames::{FrameHeader, FrameScanner};

/// How long a connection's frames, or its new streams, may be held back so that h2 gets them in small batches. Each batch takes
/// a pass of the event loop, which on a busy worker is worse than long queues. One slow pass must not end the batching,
/// because a few handshakes or a preempted thread cause one, and a queue that has grown stays so.
pub const MAX_BATCHING_DELAY: Duration = Duration::from_millis(20);

/// The size of a batch. A batch ends at whichever of these limits it reaches first.
#[derive(Clone, Copy, Debug)]
pub struct ReadLimit {
    pub bytes: usize,
    pub frame_limit: FrameLimit,
}

/// A limit on the frames in a batch. It does not apply to a backlog that is older than `MAX_BATCHING_DELAY`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameLimit {
    Unlimited,
    /// The batch ends after a request's HEADERS frame.
    Request,
    /// The batch holds this many runs. A run is a sequence of HEADERS and DATA frames of one stream. The batch ends
    /// after the first frame of its last run.
    Runs(u8),
}

#[derive(Debug)]
pub struct ReadLimiter {
    frames: FrameScanner,
    size: ReadLimit,
    left: ReadLimit,
    /// The stream of the current run. It is zero at the start of a batch.
    stream: u32,
    is_paused: bool,
    /// The first pause since everything was last read.
    backlog_since: Option<Instant>,
}

impl ReadLimiter {
    pub fn new(frames: FrameScanner, size: ReadLimit) -> Self {
        Self { frames, size, left: size, stream: 0, is_paused: false, backlog_since: None }
    }

    /// Starts a new batch, because everything that has arrived has been read.
    pub fn reset(&mut self) {
        (self.left, self.stream, self.is_paused, self.backlog_since) = (self.size, 0, false, None);
    }

    /// Ends the current batch while bytes are still unread. They have to wait for the next batch.
    pub fn pause(&mut self, now: Instant) {
        (self.left, self.stream, self.is_paused) = (self.size, 0, true);
        self.backlog_since.get_or_insert(now);
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn resume(&mut self, now: Instant) {
        self.is_paused = false;
        if self.backlog_since.is_some_and(|since| now - since > MAX_BATCHING_DELAY) {
            self.left.frame_limit = FrameLimit::Unlimited;
        }
    }

    pub fn is_batch_full(&self) -> bool {
        self.left.bytes == 0
            || (self.left.frame_limit == FrameLimit::Runs(0) && self.frames.is_between_frames())
    }

    /// Consumes the leading bytes that belong to the current batch, and returns how many they are.
    pub fn take(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() && !self.is_batch_full() {
            let (taken, header) = self.frames.take(rest);
            (rest, self.left.bytes) = (&rest[taken..], self.left.bytes.saturating_sub(taken));
            header.into_iter().for_each(|header| self.count(header));
        }
        bytes.len() - rest.len()
    }

    fn count(&mut self, FrameHeader { kind, stream, .. }: FrameHeader) {
        match (self.left.frame_limit, kind) {
            (FrameLimit::Request, FrameHeader::HEADERS) => self.left.frame_limit = FrameLimit::Runs(0),
            (FrameLimit::Runs(runs), FrameHeader::HEADERS | FrameHeader::DATA) if stream != self.stream => {
                (self.left.frame_limit, self.stream) = (FrameLimit::Runs(runs.saturating_sub(1)), stream);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::batching::frames::frame;

    /// Returns `frames` with a space between batches. Each character is a frame of ten bytes, and a batch has at most
    /// 60 bytes. A capital letter is a stream's HEADERS, the same letter in lower case is its DATA, and a dot is a
    /// PING. Each pause lasts for `pass`.
    fn divide(frame_limit: FrameLimit, frames: &str, pass: Duration) -> String {
        let encode = |letter: u8| match letter {
            b'.' => frame(6, 0, 0, b"x"),
            _ => frame(letter.is_ascii_uppercase().into(), 0, letter.to_ascii_lowercase(), b"x"),
        };
        let bytes: Vec<_> = frames.bytes().flat_map(encode).collect();
        let in_steps = |step| {
            let mut read_limiter =
                ReadLimiter::new(FrameScanner::for_server(), ReadLimit { bytes: 60, frame_limit });
            let (mut divided, mut read, mut now) = (frames.to_owned(), 0, Instant::now());
            for mut chunk in bytes.chunks(step) {
                while !chunk.is_empty() {
                    if read_limiter.is_batch_full() {
                        assert_eq!(read % 10, 0);
                        divided.insert(divided.len() - frames.len() + read / 10, ' ');
                        read_limiter.pause(now);
                        now += pass;
                        read_limiter.resume(now);
                    }
                    let taken = read_limiter.take(chunk);
                    (chunk, read) = (&chunk[taken..], read + taken);
                }
            }
            divided
        };
        assert!((2..=bytes.len()).all(|step| in_steps(step) == in_steps(1)));
        in_steps(1)
    }

    #[test]
    fn a_burst_over_many_streams_is_divided_and_a_flood_on_one_only_by_its_bytes() {
        assert_eq!(divide(FrameLimit::Runs(2), "AbC..deea", Duration::ZERO), "Ab C..d eea");
        assert_eq!(divide(FrameLimit::Runs(2), "aaaaaaaa", Duration::ZERO), "aaaaaa aa");
    }

    #[test]
    fn a_client_is_stopped_after_each_request_but_not_within_its_uploads() {
        assert_eq!(divide(FrameLimit::Request, "ABabab.Cc", Duration::ZERO), "A B abab.C c");
    }

    #[test]
    fn a_backlog_is_divided_until_it_is_old_however_many_passes_that_takes() {
        for (pass, expected) in [
            (MAX_BATCHING_DELAY / 8, "ab cd ef gh ij kl mn op"),
            (MAX_BATCHING_DELAY / 2, "ab cd ef ghijkl mnop"),
            (MAX_BATCHING_DELAY * 2, "ab cdefgh ijklmn op"),
        ] {
            assert_eq!(divide(FrameLimit::Runs(2), "abcdefghijklmnop", pass), expected, "{pass:?}");
        }
    }
}
