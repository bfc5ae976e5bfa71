//! The unit in which a body is read and written.

use bytes::Bytes;
use http::HeaderMap;

/// A part of a body.
#[derive(Clone, Debug)]
pub enum Chunk {
    Data(Bytes),
    /// The end of the body, with any data that came with it.
    Last(Bytes),
    /// The end of the body, with trailers.
    Trailers(Box<HeaderMap>),
}

/// The peer stopped before the end of the body. This error deliberately carries no HTTP/2 error code: if the code were
/// forwarded, `REFUSED_STREAM` would invite a retry and `NO_ERROR` would hide the loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the stream broke off")]
pub struct Broken;

impl Chunk {
    pub const END: Self = Self::Last(Bytes::new());

    pub fn data(&self) -> &[u8] {
        match self {
            Self::Data(data) | Self::Last(data) => data,
            Self::Trailers(_) => &[],
        }
    }

    pub fn is_end(&self) -> bool {
        !matches!(self, Self::Data(_))
    }

    /// Returns the chunk in a form that is cheap to keep, and its memory cost in bytes. A short `Data` chunk is copied,
    /// because a slice of a read buffer would keep that whole buffer alive.
    pub fn into_retained(self) -> (Self, usize) {
        let cost = self.data().len() + size_of::<Self>();
        match self {
            Self::Data(data) if data.len() < 2048 => (Self::Data(Bytes::copy_from_slice(&data)), cost),
            chunk => (chunk, cost),
        }
    }
}
