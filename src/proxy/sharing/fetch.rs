//! Sends one caller's request, and reads the response into a snapshot for its whole herd.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;

use http::{StatusCode, header};
use tokio::time::{Instant, timeout};

use super::authorization::Check;
use super::herd::{FETCH_TIMEOUT, FetchFailure, Unshared};
use super::key::ListKind;
use super::registry::SharedFetch;
use super::shareable::Exit;
use super::snapshot::{Origin, OverBudget, Snapshot, SnapshotBuilder};
use crate::cluster::Abandon;
use crate::downstream::{Call, Refusal};
use crate::io::{Broken, Chunk, Upload};
use crate::kube::responses::{self, UncompressedSize};
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Encoding, Event, EventKind};
use crate::policy::Listed;
use crate::proxy::admission::Admission;
use crate::proxy::dispatcher::Dispatcher;
use crate::proxy::pending_response::PendingResponse;
use crate::watch::{Item, Stream};

enum Failure {
    /// The apiserver has answered with something other than 200.
    Answered(Box<PendingResponse>),
    Refused(Refusal),
    /// The response has broken off, or has taken too long.
    Broken,
    /// The response is not one that can be shared, such as a watch that ends in an error.
    Unusable,
    OverBudget,
    Unwanted,
}

/// `call` is a copy of the request in whose name the fetch is made, so the fetch can outlive that request. An error is for
/// that request alone. `Ok` tells it to look for its snapshot, or to wait for another fetch.
pub async fn run(
    fetch: SharedFetch,
    mut call: Call,
    admission: Rc<Admission>,
    dispatcher: Rc<Dispatcher>,
) -> Result<(), Exit> {
    let work = async {
        let pass = admission.pass_guard(&call).await.map_err(Failure::Refused)?;
        call.grant.get_or_insert_default().hold_guard_permit(pass.permit);
        timeout(FETCH_TIMEOUT, read(&fetch, &call, &dispatcher)).await.unwrap_or(Err(Failure::Broken))
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = fetch.until_unwanted() => Err(Failure::Unwanted),
    };
    let count = |result| call.client.metrics().sharing.fetches.with_label_values(&[result]).inc();
    let (failure, exit) = match outcome {
        Ok(snapshot) => {
            count("ok");
            call.listing_done(Listed { bytes: snapshot.uncompressed_size, is_whole: true });
            fetch.succeed(snapshot);
            return Ok(());
        }
        Err(Failure::Answered(response)) => match response.head.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                (FetchFailure::Refused, Some(Exit::Answered(response)))
            }
            _ => (FetchFailure::Error, Some(Exit::Answered(response))),
        },
        Err(Failure::Refused(refusal)) => (FetchFailure::Error, Some(refusal.into())),
        Err(Failure::Unusable) => (FetchFailure::Error, Some(Unshared::FetchFailed.into())),
        Err(Failure::Broken) => (FetchFailure::Error, None),
        Err(Failure::OverBudget) => (FetchFailure::OverBudget, None),
        Err(Failure::Unwanted) => (FetchFailure::Unwanted, None),
    };
    count(failure.as_str());
    fetch.fail(failure);
    exit.map_or(Ok(()), Err)
}

async fn read(fetch: &SharedFetch, call: &Call, dispatcher: &Dispatcher) -> Result<Snapshot, Failure> {
    let asked_at = Instant::now();
    let sent = dispatcher.dispatch(call, || call.head.request(), None, &mut Upload::none()).await;
    let response = sent.map_err(Failure::Refused)?;
    if response.head.status != StatusCode::OK {
        return Err(Failure::Answered(Box::new(response)));
    }
    if responses::has_passed_two_servers(&response.head.headers) {
        return Err(Failure::Unusable);
    }
    let handle = response.in_flight.handle.clone();
    let origin = Origin {
        backend: handle.backend.id,
        release: handle.state().release(),
        asked_at,
        answered_at: Instant::now(),
    };
    let mut builder =
        SnapshotBuilder::new(call.client.worker.shared.budgets.shared_list.clone(), &response.head.headers);
    let append = |data: &[u8]| {
        if builder.append(data)? {
            fetch.note_data();
        }
        Ok(())
    };
    let read_body = async {
        match fetch.key().request.kind {
            ListKind::List => Ok((read_list(response, append).await?, Check::List)),
            ListKind::WatchList => {
                let (size, version) = read_initial_events(response, call, append).await?;
                Ok::<_, Failure>((size, Check::Watch(version)))
            }
        }
    };
    let (size, check) =
        handle.unless_abandoned(Abandon::Repeatable, pin!(read_body)).await.ok_or(Broken)??;
    Ok(builder.finish(fetch.key().clone(), origin, size, check)?)
}

/// Returns the list's uncompressed size.
async fn read_list(
    mut response: PendingResponse,
    mut append: impl FnMut(&[u8]) -> Result<(), OverBudget>,
) -> Result<u64, Failure> {
    let (mut size, mut buffered) =
        (UncompressedSize::new(&response.head.headers), response.buffered.chunks.drain(..));
    loop {
        let chunk = match (buffered.next(), &mut response.rest) {
            (Some(chunk), _) => chunk,
            (None, Some(rest)) => poll_fn(|cx| rest.poll_chunk(cx)).await?,
            (None, None) => Chunk::END,
        };
        size.add(chunk.data());
        append(chunk.data())?;
        if chunk.is_end() {
            return Ok(size.total(true));
        }
    }
}

/// Reads up to the bookmark that ends the initial events, and returns their size and that bookmark's version. The events are
/// kept uncompressed, because each watch compresses its own stream.
async fn read_initial_events(
    response: PendingResponse,
    call: &Call,
    mut append: impl FnMut(&[u8]) -> Result<(), OverBudget>,
) -> Result<(u64, ResourceVersion), Failure> {
    let (encoding, body) =
        Encoding::of(&response.head.headers).zip(response.rest).ok_or(Failure::Unusable)?;
    let mut stream = Stream::new(Some(encoding), &call.client.event_quota, body, response.in_flight);
    if response.head.headers.contains_key(header::CONTENT_ENCODING) {
        stream.inflate();
    }
    let mut size = 0;
    loop {
        let frame = match poll_fn(|cx| stream.poll_item(cx)).await {
            Item::Event(frame) => frame,
            Item::Filler(_) => continue,
            Item::End | Item::Broken => return Err(Failure::Broken),
            Item::Fragment { .. } | Item::Raw(_) => return Err(Failure::Unusable),
        };
        let event = Event::parse(encoding, &frame).filter(|event| event.kind != EventKind::Error);
        let event = event.ok_or(Failure::Unusable)?;
        // A JSON event's newline may have come apart from it. Some clients read by lines.
        let lacks_newline = encoding == Encoding::Json && frame.last() != Some(&b'\n');
        if lacks_newline {
            append(&[&frame[..], b"\n"].concat())?
        } else {
            append(&frame)?
        }
        size += frame.len() as u64;
        if event.ends_initial_events() {
            return Ok((size, event.version().ok_or(Failure::Unusable)?));
        }
    }
}

impl From<Broken> for Failure {
    fn from(_: Broken) -> Self {
        Self::Broken
    }
}

impl From<OverBudget> for Failure {
    fn from(_: OverBudget) -> Self {
        Self::OverBudget
    }
}
