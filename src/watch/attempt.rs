//! Opens a further stream for a watch on one backend, and reads how it begins.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::{Instant, timeout};

use super::lookup;
use super::session::Watch;
use super::stream::{Item, Stream};
use crate::auth::ImpersonationError;
use crate::cluster::Abandon;
use crate::io::Upload;
use crate::kube::responses;
use crate::kube::status::Status;
use crate::kube::watch::WatchRequest;
use crate::upstream::{BackendHandle, BackendResponse, Failure, InFlightGuard, ResponseBody};
use crate::watch::machine::{Attempt, AttemptError, LookupError, OpenFrom};

pub struct Opened {
    pub stream: Stream,
    /// It is `None` if the stream has been silent so far.
    pub first: Option<Item>,
}

pub async fn open(
    watch: Rc<Watch>,
    in_flight: InFlightGuard,
    attempt: Attempt,
    deadline: Instant,
) -> Result<Opened, AttemptError> {
    let handle = in_flight.handle.clone();
    let work = async {
        // A Table's columns can differ between releases, and the client has been given them already.
        if watch.request.table && handle.state().release() != watch.release {
            return Err(AttemptError::Incompatible);
        }
        let queues = watch.watches.queues(attempt.backend);
        let request = || async {
            if attempt.checks_for_restore || watch.request.is_sharded {
                Box::pin(check_backend(&watch, &handle, attempt)).await?;
            }
            send(&watch, &handle, attempt.from, deadline).await
        };
        let body = queues.in_turn(watch.user_key(), watch.priority_level, request).await?;
        Box::pin(read_first_item(
            &watch,
            Stream::new(watch.encoding, &watch.call.client.event_quota, body, in_flight),
            attempt.from,
        ))
        .await
    };
    let opened = handle.unless_abandoned(Abandon::Repeatable, pin!(work)).await;
    opened.unwrap_or(Err(AttemptError::NoAnswer))
}

async fn check_backend(
    watch: &Watch,
    handle: &Rc<BackendHandle>,
    attempt: Attempt,
) -> Result<(), AttemptError> {
    // A server that does not know `shardSelector` ignores it, and would send every shard's events.
    if watch.request.is_sharded
        && !lookup::honours_shard_selector(watch, handle).await.map_err(attempt_error)?
    {
        return Err(AttemptError::Incompatible);
    }
    let (true, OpenFrom::After(cursor)) = (attempt.checks_for_restore, attempt.from) else { return Ok(()) };
    match lookup::current_version(watch, handle, cursor).await {
        Ok(current) if current < cursor => {
            let message = format!(
                "resource version {cursor} is ahead of the server's {current}; etcd may have been restored"
            );
            let event =
                watch.encoding.map(|encoding| encoding.error_event(&Status::new(StatusCode::GONE, message)));
            Err(AttemptError::Status { code: StatusCode::GONE, retry_after: None, event })
        }
        // A caller that has no way to learn the version goes on unchecked.
        Ok(_) | Err(LookupError::Permanent) => Ok(()),
        Err(error) => Err(attempt_error(error)),
    }
}

fn attempt_error(error: LookupError) -> AttemptError {
    match error {
        LookupError::Transient => AttemptError::NoAnswer,
        LookupError::Busy(wait) => {
            AttemptError::Status { code: StatusCode::TOO_MANY_REQUESTS, retry_after: Some(wait), event: None }
        }
        LookupError::Permanent => AttemptError::Incompatible,
    }
}

async fn send(
    watch: &Watch,
    handle: &BackendHandle,
    from: OpenFrom,
    deadline: Instant,
) -> Result<ResponseBody, AttemptError> {
    let (uri, time_left) = (&watch.call.head.uri, deadline.saturating_duration_since(Instant::now()));
    let target = match from {
        OpenFrom::Start { adds_bookmarks } => watch.request.repeat_target(uri, time_left, adds_bookmarks),
        OpenFrom::After(cursor) => watch.request.resume_target(uri, cursor, time_left),
        OpenFrom::CurrentObject => watch.request.resume_target(uri, WatchRequest::ANY_VERSION, time_left),
    };
    let request =
        watch.call.head.get(&target).filter(|_| watch.is_caller_valid()).ok_or(AttemptError::Incompatible)?;
    let sent = watch.watches.sender.send(handle, &watch.call, request, &mut Upload::none()).await;
    let BackendResponse { head, body } = sent.map_err(|failure| match failure {
        Failure::Impersonation(error) if matches!(*error, ImpersonationError::Forbidden(_)) => {
            AttemptError::Status { code: StatusCode::FORBIDDEN, retry_after: None, event: None }
        }
        _ => AttemptError::NoAnswer,
    })?;
    if head.status != StatusCode::OK {
        return Err(AttemptError::Status {
            code: head.status,
            retry_after: responses::retry_after(&head.headers),
            event: None,
        });
    }
    if watch.is_same_stream(&head.headers) { Ok(body) } else { Err(AttemptError::Incompatible) }
}

/// A 200 proves nothing, because a 410 comes in the body. A healthy quiet watch sends nothing at all.
async fn read_first_item(watch: &Watch, mut stream: Stream, from: OpenFrom) -> Result<Opened, AttemptError> {
    let wait = if from == OpenFrom::CurrentObject { OBJECT_TIMEOUT } else { PROBATION };
    let Ok(item) = timeout(wait, poll_fn(|cx| stream.poll_item(cx))).await else {
        return Ok(Opened { stream, first: None });
    };
    match &item {
        Item::End | Item::Broken => return Err(AttemptError::NoAnswer),
        Item::Event(frame) => {
            if let Some(status) =
                watch.parse(frame).and_then(|event| watch.read_error(&event, &stream.in_flight.handle))
            {
                return Err(AttemptError::Status {
                    code: status.code,
                    retry_after: status.retry_after,
                    event: Some(frame.clone()),
                });
            }
        }
        Item::Filler(_) | Item::Fragment { .. } | Item::Raw(_) => {}
    }
    Ok(Opened { stream, first: Some(item) })
}

/// A new stream has to stay free of errors for this long before the old one is given up for it.
const PROBATION: Duration = Duration::from_secs(1);
/// An object that has not been shown by then is taken to be absent. From 1.34 a bookmark says so at once.
const OBJECT_TIMEOUT: Duration = Duration::from_secs(3);
