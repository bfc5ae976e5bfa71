//! How the connections of each HTTP/2 lane are tuned to its traffic.

use std::time::Duration;

use crate::io::{Buffer, FrameLimit, ReadLimit};

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub largest_frame: u32,
    /// HPACK's, for the answers.
    pub header_table: u32,
    pub read_limit: ReadLimit,
    /// Further requests of a burst let the connection's task send these first.
    pub opened_at_once: usize,
    /// A connection with open streams is pinged when it has received nothing for this long.
    pub ping_after: Duration,
}

impl Tuning {
    pub const SHORT: Self = Self {
        // HTTP/2's default. h2's read buffer grows to the largest frame, and any slice keeps all of it alive.
        largest_frame: 16 * 1024,
        header_table: 4096,
        read_limit: ReadLimit { bytes: Buffer::SIZE, frame_limit: FrameLimit::Unlimited },
        opened_at_once: usize::MAX,
        ping_after: Duration::from_millis(250),
    };

    /// A backend interleaves its lists frame by frame. These give each client enough at a time to fill a write.
    pub const BULK: Self = Self {
        // With the headers of frames and records, it still fits one buffer and one segment of TCP's offload.
        largest_frame: Buffer::SIZE as u32 - 1024,
        read_limit: ReadLimit { bytes: 4 * Buffer::SIZE, frame_limit: FrameLimit::Unlimited },
        ..Self::SHORT
    };

    /// There is a connection for every hundred watches. A burst over them would lengthen its queues in h2
    /// for good, and those of the clients' connections, which start with room for four frames.
    pub const STREAMING: Self = Self {
        // It holds the headers that answers share. More would only fill up with audit ids.
        header_table: 1024,
        read_limit: ReadLimit { bytes: Buffer::SIZE, frame_limit: FrameLimit::Runs(4) },
        opened_at_once: 4,
        // Silence is usual here, and a large cluster has a thousand of these connections.
        ping_after: Duration::from_millis(900),
        ..Self::SHORT
    };

    /// At least 1 MiB. h2 divides this by the largest frame to find how many frames of headers to allow, and
    /// Go puts only 16 KiB in each.
    pub fn max_header_bytes(&self) -> u32 {
        64 * self.largest_frame
    }
}
