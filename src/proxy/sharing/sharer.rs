//! Takes one list or watch-list through its herd.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::answer::answer;
use super::authorization::{Authorization, Check};
use super::fetch;
use super::herd::Unshared;
use super::key::{ListKey, ListKind, ListRequest};
use super::member::{Exit, Member};
use super::registry::{DirectRequest, Herds, Place, Turn};
use super::snapshot::{Reader, Snapshot};
use crate::auth::Caller;
use crate::balance::BackendId;
use crate::callers::Work;
use crate::cluster::Question;
use crate::config::Mode;
use crate::downstream::{Call, Responder, Stage};
use crate::io::Upload;
use crate::kube::api_resource::{ApiResource, ResourceKey};
use crate::kube::version::Release;
use crate::limits::WeakMap;
use crate::proxy::admission::Admission;
use crate::proxy::dispatcher::Dispatcher;
use crate::proxy::forward::relay_response;
use crate::routing::{PickConstraints, Router};
use crate::upstream::{BackendHandle, CurrentView};
use crate::watch::Watches;

/// One worker's sharer.
pub struct Sharer {
    herds: Arc<Herds>,
    view: Rc<CurrentView>,
    router: Rc<Router>,
    admission: Rc<Admission>,
    dispatcher: Rc<Dispatcher>,
    watches: Rc<Watches>,
    /// Limits each user's checks in each herd.
    check_permits: WeakMap<(Arc<ListKey>, Arc<str>), Semaphore>,
}

/// A request that has left its herd, and why.
type Left = (Member, Exit);

impl Sharer {
    pub fn new(
        herds: Arc<Herds>,
        view: Rc<CurrentView>,
        router: Rc<Router>,
        admission: Rc<Admission>,
        dispatcher: Rc<Dispatcher>,
        watches: Rc<Watches>,
    ) -> Self {
        Self { herds, view, router, admission, dispatcher, watches, check_permits: WeakMap::default() }
    }

    /// Answers the call, or gives it back to be sent as it is.
    pub async fn serve(&self, call: Call, responder: Responder) -> Option<(Call, Responder)> {
        let member = match Member::new(call, responder, &self.view.snapshot().config.shared_lists.resources) {
            Ok(member) => member,
            Err(parts) => return Some(*parts),
        };
        let Some(key) = self.key_of(member.call(), member.request()) else {
            return Some(member.into_parts());
        };
        let mut place = match self.herds.arrive(key, member.call().account.principal().shared_name()) {
            Ok(place) => place,
            Err(direct) => return Some(send_direct(member, direct)),
        };
        let mut fetch_time = Duration::ZERO;
        match self.share(member, &mut place, &mut fetch_time).await {
            Ok((authorization, reader)) => {
                drop(place);
                answer(authorization, reader, fetch_time, &self.watches).await;
            }
            Err((member, Exit::Direct(why))) => return Some(send_direct(member, place.go_direct(why))),
            Err((member, Exit::Answered(response))) => {
                drop(place);
                let (call, mut responder) = member.into_parts();
                responder.meter().dispatched(Work::Listing, Instant::now());
                relay_response(&call, *response, Upload::none(), responder).await;
            }
            Err((member, Exit::Stop(stop))) => {
                let (call, responder) = member.into_parts();
                responder.stop(&call, stop);
            }
        }
        None
    }

    /// A list's check comes first, so that a caller without the right never fetches for others. A watch-list's check needs the
    /// snapshot's version.
    async fn share(
        &self,
        mut member: Member,
        place: &mut Place,
        fetch_time: &mut Duration,
    ) -> Result<(Authorization, Reader), Left> {
        let blocks = self.view.snapshot().blocks.clone();
        if let Err(exit) = member.run(async |call| self.until_worth_sharing(call, place).await).await {
            return Err((member, exit));
        }
        let (authorization, snapshot) = match member.request().kind {
            ListKind::List => {
                let authorization = self.authorize(member, Check::List, place).await?;
                authorization.run(async |call| self.snapshot(call, place, fetch_time).await).await?
            }
            ListKind::WatchList => {
                let snapshot =
                    match member.run(async |call| self.snapshot(call, place, fetch_time).await).await {
                        Ok(snapshot) => snapshot,
                        Err(exit) => return Err((member, exit)),
                    };
                (self.authorize(member, snapshot.check, place).await?, snapshot)
            }
        };
        let still_admitted =
            async |call: &Call| Ok(self.admission.apply_changes_since(&blocks, call).await?);
        let (authorization, ()) = authorization.run(still_admitted).await?;
        let origin = snapshot.origin;
        let Some(reader) = snapshot.open(&authorization) else {
            return Err((authorization.into_member(), Unshared::Mismatch.into()));
        };
        // The client's next cached read must not come from a cache that is behind this one.
        let call = authorization.member().call();
        let mut affinity = call.client.handle.affinity();
        affinity.seen.record_read(resource_key(call), origin.backend, origin.asked_at, Instant::now());
        drop(affinity);
        Ok((authorization, reader))
    }

    /// Returns `None` if the request is better sent as it is, whoever else is asking.
    fn key_of(&self, call: &Call, request: &ListRequest) -> Option<ListKey> {
        let is_watch_refused =
            request.kind == ListKind::WatchList && call.client.worker.stage.get() >= Stage::RefusingWatches;
        if matches!(call.caller, Caller::Anonymous) || is_watch_refused {
            return None;
        }
        let backends = self.router.eligible(call);
        let release_of = |backend: &Rc<BackendHandle>| backend.state().release();
        let first = release_of(backends.first()?);
        let release = match backends.iter().all(|backend| release_of(backend) == first) {
            true => first,
            false => call.client.release.get(),
        };
        // A cached list needs no etcd, and its check does.
        if request.kind == ListKind::List && request.is_cached_read() {
            let scans_etcd = |backend: &Rc<BackendHandle>| {
                request.has_selector()
                    && !release_of(backend).is_some_and(Release::lists_consistently_from_cache)
            };
            if backends.iter().any(scans_etcd) || !backends.iter().any(|backend| backend.state().is_ready()) {
                return None;
            }
        }
        let source = if request.is_cached_read() { self.cache_to_read(call)? } else { None };
        let route = call.routing_rule().map(|rule| rule.name.as_str().into());
        Some(ListKey { request: request.clone(), release, route, source })
    }

    /// Returns the backend whose cache has to answer, if it matters which. Returns `None` if the client has to wait for that
    /// cache to catch up, which only its own request does.
    fn cache_to_read(&self, call: &Call) -> Option<Option<BackendId>> {
        let (resource, now) = (resource_key(call), Instant::now());
        let is_any_cache_fine = match self.view.get().snapshot.config.balance.mode {
            Mode::Request => true,
            Mode::Adaptive => !call.client.handle.affinity().seen.is_remembered(resource, now),
            Mode::Connection | Mode::Source => false,
        };
        if is_any_cache_fine {
            return Some(None);
        }
        let home = self.router.pick(call, PickConstraints::default(), now)?.backend.id;
        call.client.handle.affinity().seen.must_reach(resource, home, now).is_none().then_some(Some(home))
    }

    /// An aggregated server may answer each user differently, and need not show in its response that it has answered.
    async fn until_worth_sharing(&self, call: &Call, place: &Place) -> Result<(), Exit> {
        place.until_worth_checking().await?;
        let resource = call.info.resource().as_ref().and_then(ApiResource::of).ok_or(Unshared::Aggregated)?;
        let is_stored = resource.is_built_in()
            || self.view.snapshot().hints.ask(Question::IsStored(resource), DISCOVERY_TIMEOUT).await
                == Some(true);
        if is_stored { Ok(()) } else { Err(Unshared::Aggregated.into()) }
    }

    /// A whole herd's checks at once would overflow their user's queues in Priority and Fairness, so they are paced.
    async fn authorize(
        &self,
        mut member: Member,
        check: Check,
        place: &Place,
    ) -> Result<Authorization, Left> {
        let user = member.call().account.principal().shared_name();
        let per_worker = MAX_CHECKS.div_ceil(self.view.get().snapshot.config.workers);
        let permits =
            self.check_permits.get_or_insert_with((place.key().clone(), user), || Semaphore::new(per_worker));
        let (began, may_stall) = (Instant::now(), check == Check::List && member.request().is_cached_read());
        let give_up = || async {
            tokio::select! {
                why = place.until_reason_to_leave() => why,
                () = until_checks_stall(place, began), if may_stall => Unshared::CheckFailed,
            }
        };
        let turn = member.run(async |call| {
            let turn = async { Ok((permits.acquire().await, self.admission.pass_guard(call).await?)) };
            tokio::select! {
                turn = turn => turn,
                why = give_up() => Err(why.into()),
            }
        });
        let (_permit, pass) = match turn.await {
            Ok(turn) => turn,
            Err(exit) => return Err((member, exit)),
        };
        if pass.was_held {
            member.note_held();
        }
        let authorization = Authorization::obtain(member, check, &self.dispatcher, give_up()).await?;
        place.note_check_passed();
        Ok(authorization)
    }

    /// Waits for a fetch that began after the request arrived, and makes that fetch if it is this request's turn.
    async fn snapshot(
        &self,
        call: &Call,
        place: &mut Place,
        fetch_time: &mut Duration,
    ) -> Result<Arc<Snapshot>, Exit> {
        loop {
            let fetch = match place.next_turn().await? {
                Turn::Served(snapshot) => return Ok(snapshot),
                Turn::Fetch(fetch) => fetch,
            };
            let (mut copy, began) = (call.duplicate(), Instant::now());
            copy.grant = call.grant.as_ref().map(|grant| Box::new(grant.with_route_only()));
            // The fetch is a task of its own, so that it goes on for the others if this client leaves.
            let task = spawn_local(fetch::run(fetch, copy, self.admission.clone(), self.dispatcher.clone()));
            let result = task.await.unwrap_or(Err(Unshared::FetchFailed.into()));
            *fetch_time += began.elapsed();
            result?;
        }
    }
}

fn send_direct(member: Member, direct: DirectRequest) -> (Call, Responder) {
    let (mut call, responder) = member.into_parts();
    call.client.metrics().sharing.requests.with_label_values(&[direct.why().as_str()]).inc();
    call.grant.get_or_insert_default().when_listed(move |listed| direct.end(listed));
    (call, responder)
}

/// Under load each check is slow, and some pass all the time. When etcd is away none does.
async fn until_checks_stall(place: &Place, began: Instant) {
    let deadline = || place.last_check_passed().map_or(began, |at| at.max(began)) + CHECK_STALL_TIMEOUT;
    while Instant::now() < deadline() {
        sleep_until(deadline()).await;
    }
}

fn resource_key(call: &Call) -> ResourceKey {
    ResourceKey::of(&call.info.resource().unwrap_or_default())
}

/// By default Priority and Fairness queues 300 requests of one user. A check can wait 100 ms for the watch cache, so this
/// many at once still make 640 a second.
const MAX_CHECKS: usize = 64;
const CHECK_STALL_TIMEOUT: Duration = Duration::from_secs(2);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(2);
