//! The requests with which a watch learns about the backends' caches. All are made in the name of the watch's own user.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::{Instant, sleep, timeout};

use super::machine::Finding;
use super::queues::{BackendQueues, IdenticalWatches, SharedResult};
use super::session::{Watch, hash};
use super::stream::{Item, Stream};
use crate::balance::BackendId;
use crate::io::Upload;
use crate::kube::responses::{self, AUDIT_ID};
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{EventKind, WatchRequest, has_shard_info, list_version};
use crate::upstream::{BackendHandle, BackendResponse, InFlightGuard};
use crate::watch::machine::{Lookup, LookupError, QuietSpan};

/// Carries out `Action::StartLookup`. When a backend joins, every quiet watch waits in one of these, so all that
/// is large is boxed.
pub async fn run(
    watch: Rc<Watch>,
    own: Rc<BackendHandle>,
    lookup: Lookup,
    cursor: ResourceVersion,
    delay: Duration,
) -> Result<Finding, LookupError> {
    if !delay.is_zero() {
        Box::pin(sleep(delay)).await;
    }
    let count = |result| watch.call.client.metrics().watch_refreshes.with_label_values(&[result]).inc();
    match lookup {
        Lookup::Floors => {
            let result = Box::pin(learn_floors(&watch, &own)).await;
            if result == Err(LookupError::Permanent) {
                count("stale");
            }
            result.map(|()| Finding::Floors)
        }
        Lookup::Refresh { floor, is_speculative } => {
            let result = refresh(&watch, &own, cursor, floor, is_speculative).await;
            count(if result.is_ok_and(|span| span.to >= floor) { "fresh" } else { "stale" });
            if let Err(LookupError::Busy(wait)) = result {
                Box::pin(sleep(wait)).await;
            }
            result.map(Finding::NoEvents)
        }
        Lookup::FailbackTurn(origin) => {
            watch
                .watches
                .queues(origin)
                .failbacks
                .wait(watch.user_key(), watch.watches.share_of(FAILBACKS_PER_SECOND))
                .await;
            Ok(Finding::FailbackTurn)
        }
    }
}

/// The backends whose floors a watch on `own` has to stay above. A built-in resource's cache that has run since before
/// the gateway started is taken to be old enough. A custom resource's cache starts only when it is first asked for.
pub fn backends_with_young_caches(watch: &Watch, own: BackendId) -> impl Iterator<Item = Rc<BackendHandle>> {
    let is_built_in = watch.resource().is_built_in();
    let eligible = watch.watches.router.eligible(&watch.call).into_iter();
    eligible.filter(move |other| other.backend.id != own && !(is_built_in && other.state().joined.is_none()))
}

async fn learn_floors(watch: &Watch, own: &BackendHandle) -> Result<(), LookupError> {
    let mut outcome = Ok(());
    for other in backends_with_young_caches(watch, own.backend.id) {
        outcome = outcome.and(learn_floor(watch, &other).await);
    }
    outcome
}

/// A cache answers a watch from version 1 with a 410 that names its floor, and with 429 while it is starting. etcd's
/// 410 names none. A list could not tell these apart, because a cache that is not ready hands it to etcd.
async fn learn_floor(watch: &Watch, handle: &Rc<BackendHandle>) -> Result<(), LookupError> {
    let cache = handle.state().caches.of(&watch.resource());
    let probe = async || loop {
        let wait = match first_item(watch, handle, &WatchRequest::floor_target(&watch.call.head.uri)).await? {
            Opening::Busy(wait) => wait,
            Opening::Expired(Some(floor)) => return Ok(floor),
            Opening::Expired(None) => {
                cache.set_uncached();
                return Ok(ResourceVersion(0));
            }
            // A cluster's first apiserver has the whole history, and so has an etcd that has not been compacted.
            Opening::Change | Opening::Bookmark(_) | Opening::End => {
                cache.set_floor(ResourceVersion(1));
                return Ok(ResourceVersion(1));
            }
        };
        sleep(wait).await;
    };
    let known = || cache.is_probed().then_some(ResourceVersion(0));
    single_flight(watch, handle, "floor", known, probe).await.map(drop)
}

/// Returns the backend's version as of now, or an earlier finding if that is at least `enough`. The consistent list
/// that tells it also brings the backend's cache up to date.
pub async fn current_version(
    watch: &Watch,
    handle: &Rc<BackendHandle>,
    enough: ResourceVersion,
) -> Result<ResourceVersion, LookupError> {
    let cache = handle.state().caches.of(&watch.resource());
    let ask = async || {
        let version = match list_one(watch, handle).await? {
            Some(list) => list_version(&list).ok_or(LookupError::Permanent)?,
            None => {
                let target = WatchRequest::empty_watch_list_target(&watch.call.head.uri, &watch.resource());
                first_item(watch, handle, &target).await?.bookmark()?
            }
        };
        cache.note_listed(version);
        Ok(version)
    };
    single_flight(watch, handle, "version", || cache.listed().filter(|listed| *listed >= enough), ask).await
}

/// A server that applies a `shardSelector` says so in the metadata of a list.
pub async fn honours_shard_selector(watch: &Watch, handle: &BackendHandle) -> Result<bool, LookupError> {
    let list = timeout(TIMEOUT, list_one(watch, handle)).await.unwrap_or(Err(LookupError::Transient))?;
    Ok(list.is_some_and(|list| has_shard_info(&list)))
}

/// Opens a short second watch on the watch's own backend. If its first event is a bookmark, no event lies before that.
async fn refresh(
    watch: &Watch,
    own: &Rc<BackendHandle>,
    cursor: ResourceVersion,
    floor: ResourceVersion,
    is_speculative: bool,
) -> Result<QuietSpan, LookupError> {
    Box::pin(prepare_refresh(watch, own, floor)).await?;
    let (queues, uri) = (watch.watches.queues(own.backend.id), &watch.call.head.uri);
    let key = (watch.priority_level, WatchRequest::refresh_target(uri, WatchRequest::ANY_VERSION));
    let group = queues.identical_watches.get_or_insert_with(key, IdenticalWatches::default);
    let lowest = || group.lowest_cursor.take().map_or(cursor, |lowest| lowest.min(cursor));
    group.lowest_cursor.set(Some(lowest()));

    // The wait is outside the group's lock, so that no watch depends on the length of another user's queue.
    let is_enough = |span: &QuietSpan| span.from <= cursor && span.to >= floor;
    let mut results = group.span.subscribe();
    tokio::select! {
        biased;
        _ = results.wait_for(|span| span.as_ref().is_some_and(is_enough)) => {}
        () = wait_for_refresh_turn(watch, &queues, is_speculative) => {}
    }
    let _only_one = group.refreshing.lock().await;
    if let Some(span) = group.span.borrow().filter(is_enough) {
        return Ok(span);
    }
    let from = lowest();
    let ask = async {
        timeout(REFRESH_TIMEOUT, first_item(watch, own, &WatchRequest::refresh_target(uri, from))).await
    };
    match Box::pin(ask).await.unwrap_or(Err(LookupError::Transient)).and_then(Opening::bookmark) {
        Ok(to) => {
            group.span.send_replace(Some(QuietSpan { from, to }));
            Ok(QuietSpan { from, to })
        }
        // The fault may lie with another watch's cursor.
        Err(LookupError::Permanent) if from < cursor => Err(LookupError::Transient),
        Err(error) => Err(error),
    }
}

async fn wait_for_refresh_turn(watch: &Watch, queues: &BackendQueues, is_speculative: bool) {
    let rate = watch.watches.share_of(watch.watches.view.snapshot().config.watches.refresh_rate);
    if is_speculative {
        queues.speculative_refreshes.wait(watch.user_key(), rate / SPECULATIVE_REFRESH_SLOWDOWN).await;
    }
    queues.refreshes.wait(watch.user_key(), rate).await;
}

/// Only a cache sends bookmarks, and they are only as new as that cache.
async fn prepare_refresh(
    watch: &Watch,
    own: &Rc<BackendHandle>,
    floor: ResourceVersion,
) -> Result<(), LookupError> {
    if learn_floor(watch, own).await.is_ok() && own.state().caches.of(&watch.resource()).is_uncached() {
        return Err(LookupError::Permanent);
    }
    if current_version(watch, own, floor).await == Err(LookupError::Permanent) {
        // With no way to list, the next best is to wait for etcd to report its progress by itself.
        sleep(ETCD_PROGRESS_INTERVAL).await;
    }
    Ok(())
}

/// Lets one of the watches that want the same answer ask, and gives the others its result. A refusal is not shared,
/// because it may be about that watch's user.
async fn single_flight(
    watch: &Watch,
    handle: &BackendHandle,
    question: &str,
    known: impl Fn() -> Option<ResourceVersion>,
    ask: impl AsyncFnOnce() -> Result<ResourceVersion, LookupError>,
) -> Result<ResourceVersion, LookupError> {
    if let Some(version) = known() {
        return Ok(version);
    }
    let (resource, wanted_at) = (watch.resource(), Instant::now());
    let key = hash((watch.priority_level, question, resource.group, resource.version, resource.plural));
    let slot =
        watch.watches.queues(handle.backend.id).shared_lookups.get_or_insert_with(key, Default::default);
    let mut last = slot.lock().await;
    if let Some(result) =
        known().map(Ok).or(last.filter(|last| last.asked_at >= wanted_at).map(|last| last.result))
    {
        return result;
    }
    let asked_at = Instant::now();
    let result =
        Box::pin(async { timeout(TIMEOUT, ask()).await }).await.unwrap_or(Err(LookupError::Transient));
    if result != Err(LookupError::Permanent) {
        *last = Some(SharedResult { asked_at, result });
    }
    if result.is_err() {
        Box::pin(sleep(PAUSE_AFTER_FAILURE)).await;
    }
    result
}

/// How a watch of the gateway's own begins.
enum Opening {
    Bookmark(ResourceVersion),
    Change,
    /// The version is too old. A cache names its floor.
    Expired(Option<ResourceVersion>),
    /// The backend asks for this much time.
    Busy(Duration),
    End,
}

impl Opening {
    fn bookmark(self) -> Result<ResourceVersion, LookupError> {
        match self {
            Self::Bookmark(version) => Ok(version),
            Self::Expired(_) => Err(LookupError::Permanent),
            Self::Busy(wait) => Err(LookupError::Busy(wait)),
            Self::Change | Self::End => Err(LookupError::Transient),
        }
    }
}

async fn first_item(watch: &Watch, handle: &Rc<BackendHandle>, target: &str) -> Result<Opening, LookupError> {
    let mut request =
        watch.call.head.get(target).filter(|_| watch.is_caller_valid()).ok_or(LookupError::Permanent)?;
    request.headers_mut().remove(AUDIT_ID);
    let sent = watch.watches.sender.send(handle, &watch.call, request, &mut Upload::none()).await;
    let BackendResponse { head, body } = sent.map_err(|_| LookupError::Transient)?;
    match head.status {
        StatusCode::OK if watch.is_same_stream(&head.headers) => {}
        StatusCode::TOO_MANY_REQUESTS => {
            return Ok(Opening::Busy(responses::retry_after(&head.headers).unwrap_or(BUSY_PAUSE)));
        }
        status => return Err(error_for(status)),
    }
    let mut stream = Stream::new(
        watch.encoding,
        &watch.call.client.event_quota,
        body,
        InFlightGuard::uncounted(handle.clone()),
    );
    let frame = match poll_fn(|cx| stream.poll_item(cx)).await {
        Item::Event(frame) => frame,
        Item::Fragment { .. } => return Ok(Opening::Change),
        Item::End => return Ok(Opening::End),
        Item::Filler(_) | Item::Raw(_) | Item::Broken => return Err(LookupError::Transient),
    };
    let event = watch.parse(&frame).ok_or(LookupError::Permanent)?;
    match (event.kind, watch.read_error(&event, handle)) {
        (EventKind::Bookmark, _) => {
            watch.learn_type(&event);
            event.version().map(Opening::Bookmark).ok_or(LookupError::Permanent)
        }
        (_, None) => Ok(Opening::Change),
        (_, Some(status)) => match status.code {
            StatusCode::GONE => Ok(Opening::Expired(status.floor())),
            StatusCode::TOO_MANY_REQUESTS => Ok(Opening::Busy(status.retry_after.unwrap_or(BUSY_PAUSE))),
            code => Err(error_for(code)),
        },
    }
}

/// Lists one item of what the watch covers. Returns `None` if the user may not list.
async fn list_one(watch: &Watch, handle: &BackendHandle) -> Result<Option<Bytes>, LookupError> {
    const METADATA: &str =
        "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
    let target = WatchRequest::list_target(&watch.call.head.uri, &watch.resource());
    let request = watch.call.head.internal_get(&target, METADATA).filter(|_| watch.is_caller_valid());
    let response =
        watch.watches.sender.fetch(handle, &watch.call, request.ok_or(LookupError::Permanent)?).await;
    let (head, list) = response.ok_or(LookupError::Transient)?.into_parts();
    match head.status {
        StatusCode::OK => Ok(Some(list)),
        StatusCode::FORBIDDEN => Ok(None),
        StatusCode::TOO_MANY_REQUESTS => {
            Err(LookupError::Busy(responses::retry_after(&head.headers).unwrap_or(BUSY_PAUSE)))
        }
        status => Err(error_for(status)),
    }
}

/// A new CustomResourceDefinition reaches the apiservers at different times, so a 404 may be temporary.
fn error_for(status: StatusCode) -> LookupError {
    if matches!(status.as_u16(), 404 | 500..) { LookupError::Transient } else { LookupError::Permanent }
}

/// This many watches go back to one backend each second. A third of 10,000 are back within 7 s.
const FAILBACKS_PER_SECOND: u32 = 500;
const SPECULATIVE_REFRESH_SLOWDOWN: f64 = 10.0;
/// This is a little more than kubeadm's interval.
const ETCD_PROGRESS_INTERVAL: Duration = Duration::from_secs(6);
const TIMEOUT: Duration = Duration::from_secs(10);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);
const BUSY_PAUSE: Duration = Duration::from_millis(200);
