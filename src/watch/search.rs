//! Looks for a backend that will carry a watch on.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{StatusCode, header};
use tokio::time::{Instant, sleep, timeout};

use super::cursor::Resume;
use super::session::Watch;
use super::stream::{Item, Stream};
use super::warm::LookupError;
use crate::balance::BackendId;
use crate::cluster::Abandon;
use crate::io::Upload;
use crate::kube::responses;
use crate::kube::status::Status;
use crate::kube::version::{Release, ResourceVersion};
use crate::kube::watch::Event;
use crate::routing::PickConstraints;
use crate::upstream::{BackendHandle, InFlightGuard};

pub struct Search<'a> {
    pub(super) watch: &'a Watch,
    pub resume: Resume,
    /// Backends that are not to be asked, or have said no.
    pub excluded: Vec<BackendId>,
    /// The 410 that one of those has given.
    pub expired: Option<Bytes>,
    /// The release and the roster's count of outages where the watch has been.
    pub release: Option<Release>,
    pub outages: u64,
}

pub enum NotFound {
    /// No backend has the history. It holds the `ERROR` event that says so.
    Expired(Bytes),
    /// The caller is no longer allowed, or the resource is gone.
    Refused,
    /// No backend is there to ask, or those that are cannot answer now.
    Unavailable,
}

impl Search<'_> {
    /// Keeps asking for as long as there is hope. The caller sets the deadline.
    pub async fn persist(&mut self) -> Result<Stream, NotFound> {
        let registry = &self.watch.watches.registry;
        let mut pause = Duration::from_millis(50);
        loop {
            match self.ask_each().await {
                Err(NotFound::Unavailable) if !registry.is_ending() => {}
                outcome => return outcome,
            }
            tokio::select! {
                () = registry.changed.notified() => {}
                () = sleep(pause.mul_f32(0.5 + fastrand::f32())) => pause = (pause * 2).min(Duration::from_secs(2)),
            }
        }
    }

    /// Asks each backend once.
    pub async fn ask_each(&mut self) -> Result<Stream, NotFound> {
        let cursor = if let Resume::After(version) = self.resume { Some(version) } else { None };
        let (mut asked, mut hope) = (self.excluded.clone(), false);
        let route = |not: &[_]| {
            self.watch.watches.router.route(
                &self.watch.call,
                PickConstraints { excluded: not, cursor, rebalancing: false },
                Instant::now(),
            )
        };
        while let Some(load) = route(&asked) {
            let backend = load.handle.backend.id;
            asked.push(backend);
            match self.ask(load).await {
                Ok(stream) => return Ok(stream),
                Err(NotFound::Unavailable) => hope = true,
                Err(NotFound::Refused) => self.excluded.push(backend),
                Err(NotFound::Expired(event)) => {
                    self.excluded.push(backend);
                    self.expired = Some(event);
                }
            }
        }
        match &self.expired {
            _ if hope || self.watch.watches.router.eligible(&self.watch.call).is_empty() => {
                Err(NotFound::Unavailable)
            }
            Some(event) => Err(NotFound::Expired(event.clone())),
            None => Err(NotFound::Refused),
        }
    }

    pub async fn ask(&self, load: InFlightGuard) -> Result<Stream, NotFound> {
        let (watch, target) = (self.watch, load.handle.clone());
        // A Table's columns can differ between releases, and the client has been given them already.
        if !watch.caller_is_current() || (watch.request.table && target.state().release() != self.release) {
            return Err(NotFound::Refused);
        }
        if let (Resume::After(cursor), Some(encoding)) = (self.resume, watch.encoding)
            && watch.watches.view.snapshot().outages != self.outages
            && let Some(current) =
                self.current_version(&target, cursor).await?.filter(|current| *current < cursor)
        {
            // A watch from the future would be accepted, and miss events in silence.
            let message = format!(
                "resource version {cursor} is ahead of the server's {current}; etcd may have been restored"
            );
            return Err(NotFound::Expired(encoding.error_event(&Status::new(StatusCode::GONE, message))));
        }
        let mut stream = self.open(load).await?;
        // A 200 proves nothing, because a 410 comes in the body. A healthy quiet watch sends nothing.
        let first = target
            .unless_abandoned(
                Abandon::Repeatable,
                pin!(timeout(PROBATION, poll_fn(|cx| stream.poll_item(cx)))),
            )
            .await;
        match first.ok_or(NotFound::Unavailable)? {
            Err(_quiet) => {}
            Ok(Item::End | Item::Broken) => return Err(NotFound::Unavailable),
            Ok(Item::Event(frame)) if let Some(status) = watch.error_in(&frame, &target) => {
                return Err(match status.code {
                    StatusCode::GONE => NotFound::Expired(frame),
                    code => refusal(code),
                });
            }
            Ok(item) => stream.put_back(item),
        }
        Ok(stream)
    }

    /// `None` if the caller has no way to learn it, and the watch has to go on unchecked.
    async fn current_version(
        &self,
        target: &Rc<BackendHandle>,
        cursor: ResourceVersion,
    ) -> Result<Option<ResourceVersion>, NotFound> {
        match self.watch.current_version(target, cursor).await {
            Err(LookupError::Transient) => Err(NotFound::Unavailable),
            told => Ok(told.ok()),
        }
    }

    async fn open(&self, load: InFlightGuard) -> Result<Stream, NotFound> {
        let (watch, target) = (self.watch, load.handle.clone());
        // Those ahead hold their turns only until they have an answer's head. Tens of thousands may wait
        // here, so what comes after is boxed.
        let _turn = target
            .unless_abandoned(Abandon::Repeatable, pin!(target.resumes.acquire()))
            .await
            .ok_or(NotFound::Unavailable)?;
        let (uri, time_left) =
            (&watch.call.head.uri, watch.deadline.saturating_duration_since(Instant::now()));
        let path = match self.resume {
            Resume::Afresh => watch.request.repeat_target(uri, time_left),
            Resume::After(cursor) => watch.request.resume_target(uri, cursor, time_left),
        };
        let request =
            watch.call.head.get(&path).filter(|_| watch.caller_is_current()).ok_or(NotFound::Refused)?;
        let answer =
            Box::pin(watch.watches.sender.send(&target, &watch.call, request, &mut Upload::none())).await;
        let answer = answer.map_err(|_| NotFound::Unavailable)?;
        let headers = &answer.head.headers;
        if answer.head.status != StatusCode::OK {
            return Err(refusal(answer.head.status));
        }
        if !watch.has_content_type_of(headers)
            || headers.contains_key(header::CONTENT_ENCODING)
            || responses::is_aggregated(&watch.call.info, headers)
        {
            return Err(NotFound::Refused);
        }
        Ok(Stream::new(
            watch,
            answer.body,
            load,
            self.resume != Resume::Afresh && watch.request.adds_bookmarks(),
        ))
    }
}

impl Watch {
    /// What an `ERROR` event says. The floor that a 410 names is noted for later choices.
    pub(super) fn error_in(&self, frame: &[u8], from: &BackendHandle) -> Option<Status> {
        let status = Event::parse(self.encoding?, frame)?.status()?;
        if let Some(floor) = status.floor() {
            from.state().caches.of(&self.resource()).set_floor(floor);
        }
        Some(status)
    }
}

fn refusal(status: StatusCode) -> NotFound {
    if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
        NotFound::Unavailable
    } else {
        NotFound::Refused
    }
}

/// How long a new stream has to stay free of errors before the old one is given up for it.
const PROBATION: Duration = Duration::from_secs(1);
