//! Message bodies that look the same over HTTP/2 and HTTP/1.1 and in both directions, so that each relay
//! is written once.

mod chunk;
mod pipe;
mod request_body;
mod sink;
mod source;
mod upload;

pub use self::chunk::{Broken, Chunk};
pub use self::pipe::PipeBody;
pub use self::request_body::RequestBody;
pub use self::sink::Sink;
pub use self::source::Source;
pub use self::upload::Upload;
