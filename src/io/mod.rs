//! Byte-level I/O: message bodies, and the batching of reads and writes. Nothing here knows about Kubernetes.

mod batching;
mod body;

#[cfg(test)]
pub use self::batching::frame;
pub use self::batching::{
    Buffer, Cork, Corked, FrameHeader, FrameLimit, FrameScanner, MAX_BATCHING_DELAY, ReadAhead, ReadLimit,
    ReadLimiter,
};
pub use self::body::{Broken, Chunk, PipeBody, RequestBody, Sink, Source, Upload};
