//! The settings that tune each HTTP/2 lane's connections to its traffic.

use std::time::Duration;

use crate::io::{Buffer, FrameLimit, ReadLimit};

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub largest_frame: u32,
    /// The size of the HPACK table for response headers.
    pub header_table: u32,
    pub read_limit: ReadLimit,
    /// The number of streams that a burst opens at once. Further requests yield, so that the connection's task can send
    /// these first.
    pub opened_at_once: usize,
    /// A connection with open streams is pinged when it has received nothing for this long.
    pub ping_after: Duration,
}

impl Tuning {
    pub const SHORT: Self = Self {
        // This is HTTP/2's default. h2's read buffer grows to the largest frame, and any slice of the buffer keeps all
        // of it alive.
        largest_frame: 16 * 1024,
        header_table: 4096,
        read_limit: ReadLimit { bytes: Buffer::SIZE, frame_limit: FrameLimit::Unlimited },
        opened_at_once: usize::MAX,
        ping_after: Duration::from_millis(250),
    };

    /// A backend interleaves list responses frame by frame. Large frames and reads give each client enough data at a
    /// time to fill a write.
    pub const BULK: Self = Self {
        // With the HTTP/2 frame header and the TLS record headers added, a frame still fits into one buffer and one TCP
        // offload segment.
        largest_frame: Buffer::SIZE as u32 - 1024,
        read_limit: ReadLimit { bytes: 4 * Buffer::SIZE, frame_limit: FrameLimit::Unlimited },
        ..Self::SHORT
    };

    /// This lane has one connection for every hundred watches, so its reads and bursts are kept small. A large burst
    /// would permanently grow h2's queues on these connections, and on the clients' connections, whose queues start
    /// with room for four frames.
    pub const STREAMING: Self = Self {
        // This is enough for the headers that responses share. A larger table would only fill up with audit IDs.
        header_table: 1024,
        read_limit: ReadLimit { bytes: Buffer::SIZE, frame_limit: FrameLimit::Runs(4) },
        opened_at_once: 4,
        // Silence is usual here, and a large cluster has a thousand of these connections.
        ping_after: Duration::from_millis(900),
        ..Self::SHORT
    };

    /// Returns the limit on response headers, which is at least 1 MiB. It grows with the frame size, because h2 divides
    /// it by the largest frame to get the number of header frames to allow, and Go puts only 16 KiB in each.
    pub fn max_header_bytes(&self) -> u32 {
        64 * self.largest_frame
    }
}
