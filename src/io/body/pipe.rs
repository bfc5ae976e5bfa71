//! Lets a relay push chunks into a body that hyper pulls from.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::chunk::{Broken, Chunk};

/// The reading end of a pipe. The default value is an empty body.
#[derive(Debug, Default)]
pub struct PipeBody(Option<Rc<RefCell<Pipe>>>);

#[derive(Debug)]
pub struct PipeWriter(Rc<RefCell<Pipe>>);

#[derive(Debug, Default)]
struct Pipe {
    queue: VecDeque<Chunk>,
    /// Whether either end has been dropped.
    closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

pub fn pipe() -> (PipeWriter, PipeBody) {
    let pipe = Rc::<RefCell<Pipe>>::default();
    (PipeWriter(pipe.clone()), PipeBody(Some(pipe)))
}

impl PipeWriter {
    pub fn send(&mut self, chunk: Chunk) -> Result<(), Broken> {
        let mut pipe = self.0.borrow_mut();
        if pipe.closed {
            return Err(Broken);
        }
        pipe.queue.push_back(chunk);
        wake(&mut pipe.reader);
        Ok(())
    }

    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        match self.poll_closed(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Broken)),
            Poll::Pending if self.0.borrow().queue.is_empty() => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        }
    }

    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut pipe = self.0.borrow_mut();
        pipe.writer = Some(cx.waker().clone());
        if pipe.closed { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Body for PipeBody {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let Some(shared) = self.0.clone() else { return Poll::Ready(None) };
        let mut pipe = shared.borrow_mut();
        let Some(chunk) = pipe.queue.pop_front() else {
            pipe.reader = Some(cx.waker().clone());
            return if pipe.closed { Poll::Ready(Some(Err(Broken))) } else { Poll::Pending };
        };
        wake(&mut pipe.writer);
        if chunk.is_end() {
            self.0 = None;
        }
        Poll::Ready(Some(Ok(match chunk {
            Chunk::Data(data) | Chunk::Last(data) => Frame::data(data),
            Chunk::Trailers(trailers) => Frame::trailers(*trailers),
        })))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.0.is_none() { SizeHint::with_exact(0) } else { SizeHint::default() }
    }
}

impl Pipe {
    fn close(&mut self) {
        self.closed = true;
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

impl Drop for PipeWriter {
    fn drop(&mut self) {
        self.0.borrow_mut().close();
    }
}

impl Drop for PipeBody {
    fn drop(&mut self) {
        if let Some(pipe) = &self.0 {
            pipe.borrow_mut().close();
        }
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}
