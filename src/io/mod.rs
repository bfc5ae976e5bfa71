//! Moves bytes, and knows nothing of Kubernetes.

mod batching;
mod body;

#[cfg(test)]
pub use self::batching::frame;
pub use self::batching::{
    BUSY_ROUND, Buffer, Cork, Corked, FrameHeader, Frames, Helping, Helpings, Portion, ReadAhead,
};
pub use self::body::{Broken, Piece, PipeBody, RequestBody, Sink, Source, Upload};
