//! A client's request body, which may be left unread when the answer comes early.
//!
//! h2 resets a stream whose request is dropped unfinished. The reset would reach the client together with the
//! answer, and some clients, such as curl, then report the reset and lose the status.

use std::future::poll_fn;
use std::time::Duration;

use super::source::Source;

/// When this is dropped, an unfinished HTTP/2 body is read and discarded for a moment longer. That gives the client
/// time to see the response and stop sending.
#[derive(Debug)]
pub struct RequestBody(pub Source);

impl Drop for RequestBody {
    fn drop(&mut self) {
        if matches!(self.0, Source::Http2(_)) && !self.0.is_finished() {
            let mut source = std::mem::replace(&mut self.0, Source::Empty);
            tokio::task::spawn_local(tokio::time::timeout(LINGER, async move {
                while poll_fn(|cx| source.poll_chunk(cx)).await.is_ok_and(|chunk| !chunk.is_end()) {}
            }));
        }
    }
}

const LINGER: Duration = Duration::from_secs(1);
