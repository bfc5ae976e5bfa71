//! Takes one list or watch-list through its herd.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::authorization::{Authorization, Check};
use super::fetch;
use super::herd::Unshared;
use super::key::{ListKey, ListKind, ListRequest};
use super::registry::{DirectRequest, Herds, NextStep, WaitingRequest};
use super::shareable::{Exit, Shareable};
use super::snapshot::{Answer, Snapshot};
use super::stored_resources::StoredResources;
use crate::auth::Caller;
use crate::balance::BackendId;
use crate::callers::Work;
use crate::config::Mode;
use crate::downstream::{Call, Responder, Stage};
use crate::io::Upload;
use crate::kube::api_resource::ResourceKey;
use crate::kube::cache_use::CacheUse;
use crate::kube::version::Release;
use crate::limits::WeakMap;
use crate::proxy::admission::Admission;
use crate::proxy::dispatcher::Dispatcher;
use crate::proxy::forward::relay_response;
use crate::routing::{PickConstraints, Router, Sender};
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
    stored_resources: StoredResources,
    /// Limits each user's checks in each herd.
    check_permits: WeakMap<(Arc<ListKey>, Arc<str>), Semaphore>,
}

/// A request that has left its herd, and why.
type Unanswered = (Shareable, Exit);

impl Sharer {
    pub fn new(
        herds: Arc<Herds>,
        view: Rc<CurrentView>,
        router: Rc<Router>,
        sender: Rc<Sender>,
        admission: Rc<Admission>,
        dispatcher: Rc<Dispatcher>,
        watches: Rc<Watches>,
    ) -> Self {
        let stored_resources = StoredResources::new(router.clone(), sender);
        Self {
            herds,
            view,
            router,
            admission,
            dispatcher,
            watches,
            stored_resources,
            check_permits: WeakMap::default(),
        }
    }

    /// Answers the call, or gives it back to be sent as it is.
    pub async fn serve(&self, call: Call, responder: Responder) -> Option<(Call, Responder)> {
        let shareable =
            match Shareable::new(call, responder, &self.view.snapshot().config.shared_lists.resources) {
                Ok(shareable) => shareable,
                Err(parts) => return Some(*parts),
            };
        let Some(key) = self.key_of(shareable.call(), shareable.request()) else {
            return Some(shareable.into_parts());
        };
        let mut waiting = match self.herds.arrive(key, shareable.call().account.principal().shared_name()) {
            Ok(waiting) => waiting,
            Err(direct) => return Some(send_direct(shareable, direct)),
        };
        let mut fetch_time = Duration::ZERO;
        match self.share(shareable, &mut waiting, &mut fetch_time).await {
            Ok(answer) => {
                drop(waiting);
                answer.send(fetch_time, &self.watches).await;
            }
            Err((shareable, Exit::Direct(why))) => {
                return Some(send_direct(shareable, waiting.go_direct(why)));
            }
            Err((shareable, Exit::Answered(response))) => {
                drop(waiting);
                let (call, mut responder) = shareable.into_parts();
                responder.meter().dispatched(Work::Listing, Instant::now());
                relay_response(&call, *response, Upload::none(), responder).await;
            }
            Err((shareable, Exit::Stop(stop))) => {
                let (call, responder) = shareable.into_parts();
                responder.stop(&call, stop);
            }
        }
        None
    }

    /// A list's check comes first, so that a caller without the right never fetches for others, and is repeated after a long
    /// wait. A watch-list's check needs the snapshot's version.
    async fn share(
        &self,
        mut shareable: Shareable,
        waiting: &mut WaitingRequest,
        fetch_time: &mut Duration,
    ) -> Result<Answer, Unanswered> {
        let operators_blocks = self.admission.blocks();
        if let Err(exit) = shareable.run(async |call| self.until_worth_sharing(call, waiting).await).await {
            return Err((shareable, exit));
        }
        let (authorization, snapshot) = match shareable.request().kind {
            ListKind::List => {
                let authorization = self.authorize(shareable, Check::List, waiting).await?;
                let (authorization, snapshot) = authorization
                    .run(async |call| self.wait_or_fetch(call, waiting, fetch_time).await)
                    .await?;
                match authorization.still_holds_at(snapshot.origin.answered_at) {
                    true => (authorization, snapshot),
                    false => (
                        self.authorize(authorization.into_shareable(), Check::List, waiting).await?,
                        snapshot,
                    ),
                }
            }
            ListKind::WatchList => {
                let snapshot = match shareable
                    .run(async |call| self.wait_or_fetch(call, waiting, fetch_time).await)
                    .await
                {
                    Ok(snapshot) => snapshot,
                    Err(exit) => return Err((shareable, exit)),
                };
                (self.authorize(shareable, snapshot.check, waiting).await?, snapshot)
            }
        };
        let still_admitted =
            async |call: &Call| Ok(self.admission.apply_changes_since(&operators_blocks, call).await?);
        let (authorization, ()) = authorization.run(still_admitted).await?;
        let (call, origin) = (authorization.shareable().call(), snapshot.origin);
        if CacheUse::of(&call.info, &call.head.uri) == CacheUse::Read {
            // The client's next cached read must not come from a cache that is behind this one.
            let mut affinity = call.client.handle.affinity();
            affinity.seen.record_read(resource_key(call), origin.backend, origin.asked_at, Instant::now());
        }
        Answer::new(authorization, snapshot).map_err(|shareable| (*shareable, Unshared::Mismatch.into()))
    }

    /// Returns `None` if the request is better sent as it is, whoever else is asking.
    fn key_of(&self, call: &Call, request: &ListRequest) -> Option<ListKey> {
        let is_watch_refused =
            request.kind == ListKind::WatchList && call.client.worker.stage() >= Stage::RefusingWatches;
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
        // A check that goes to etcd may scan the whole collection for one match.
        let scans_etcd = |backend: &Rc<BackendHandle>| {
            request.has_selector() && !release_of(backend).is_some_and(Release::lists_consistently_from_cache)
        };
        // A cached list needs no etcd, and its check does.
        let may_lack_etcd =
            request.is_cached_read() && !backends.iter().any(|backend| backend.state().is_ready());
        if request.kind == ListKind::List && (may_lack_etcd || backends.iter().any(scans_etcd)) {
            return None;
        }
        let source = request.is_cached_read().then(|| self.own_cache(call)).flatten();
        // Only its own request makes a client wait for a cache that may be behind what it has seen.
        let must_reach = |source| {
            call.client.handle.affinity().seen.must_reach(resource_key(call), source, Instant::now())
        };
        if source.and_then(must_reach).is_some() {
            return None;
        }
        let route = call.routing_rule().map(|rule| rule.name.as_str().into());
        Some(ListKey { request: request.clone(), release, route, source })
    }

    /// Returns the backend whose cache has to answer the call, or `None` if any may. A connection with no home has seen nothing,
    /// unless a rule routes its requests.
    fn own_cache(&self, call: &Call) -> Option<BackendId> {
        let home = || Some(self.router.pick(call, PickConstraints::default(), Instant::now())?.backend.id);
        let has_home = call.client.handle.affinity().home().is_some();
        match (self.view.snapshot().config.balance.mode, call.routing_rule()) {
            (Mode::Request, _) | (Mode::Connection, Some(_)) => None,
            (Mode::Adaptive, Some(_)) => call.client.handle.affinity().seen.last_backend(resource_key(call)),
            (Mode::Adaptive, None) if !has_home => None,
            (Mode::Adaptive | Mode::Connection, None) | (Mode::Source, _) => home(),
        }
    }

    /// Waits until the answer is known to be large, and the resource to be one that the apiservers store.
    async fn until_worth_sharing(&self, call: &Call, waiting: &WaitingRequest) -> Result<(), Exit> {
        waiting.until_worth_checking().await?;
        let is_stored = self.stored_resources.includes(call, &self.view.snapshot()).await;
        if is_stored { Ok(()) } else { Err(Unshared::Aggregated.into()) }
    }

    /// A whole herd's checks at once would overflow their user's queues in Priority and Fairness, so they are paced.
    async fn authorize(
        &self,
        mut shareable: Shareable,
        check: Check,
        waiting: &WaitingRequest,
    ) -> Result<Authorization, Unanswered> {
        let user = shareable.call().account.principal().shared_name();
        let per_worker = MAX_CHECKS.div_ceil(self.view.get().snapshot.config.process.workers);
        let permits = self
            .check_permits
            .get_or_insert_with((waiting.key().clone(), user), || Semaphore::new(per_worker));
        let turn = shareable.run(async |call| {
            let turn = async {
                let permit = permits.acquire().await.map_err(|_| Unshared::CheckFailed)?;
                Ok((permit, self.admission.pass_guard(call).await?))
            };
            tokio::select! {
                turn = turn => turn,
                why = waiting.until_reason_to_leave() => Err(why.into()),
            }
        });
        let (_permit, pass) = match turn.await {
            Ok(turn) => turn,
            Err(exit) => return Err((shareable, exit)),
        };
        if pass.was_held {
            shareable.note_held();
        }
        let may_need_no_etcd = check == Check::List && shareable.request().is_cached_read();
        let give_up = async {
            tokio::select! {
                why = waiting.until_reason_to_leave() => why,
                () = until_checks_stall(waiting), if may_need_no_etcd => {
                    // The checks that are queued behind this one would only stall in their turn.
                    permits.close();
                    Unshared::CheckFailed
                }
            }
        };
        let authorization = Authorization::obtain(shareable, check, &self.dispatcher, give_up).await?;
        waiting.note_check_passed();
        Ok(authorization)
    }

    /// Waits for a fetch that began after the request arrived, and makes that fetch if it is this request's turn.
    async fn wait_or_fetch(
        &self,
        call: &Call,
        waiting: &mut WaitingRequest,
        fetch_time: &mut Duration,
    ) -> Result<Arc<Snapshot>, Exit> {
        loop {
            let fetch = match waiting.next_step().await? {
                NextStep::Served(snapshot) => return Ok(snapshot),
                NextStep::Fetch(fetch) => fetch,
            };
            let (mut copy, began) = (call.duplicate(), Instant::now());
            copy.grant = call.grant.as_ref().map(|grant| Box::new(grant.with_route_only()));
            // The fetch is a task of its own, so that it goes on for the others if this client leaves.
            let task = spawn_local(fetch::run(fetch, copy, self.admission.clone(), self.dispatcher.clone()));
            let result = tokio::select! {
                biased;
                Some(snapshot) = waiting.until_served() => Ok(Some(snapshot)),
                result = task => result.unwrap_or(Err(Unshared::FetchFailed.into())).map(|()| None),
            };
            *fetch_time += began.elapsed();
            if let Some(snapshot) = result? {
                return Ok(snapshot);
            }
        }
    }
}

fn send_direct(shareable: Shareable, direct: DirectRequest) -> (Call, Responder) {
    let (mut call, responder) = shareable.into_parts();
    call.client.metrics().sharing.requests.with_label_values(&[direct.why().as_str()]).inc();
    call.grant.get_or_insert_default().when_listed(move |listed| direct.end(listed));
    (call, responder)
}

/// Under load each check is slow, and some pass all the time. When etcd is away none does.
async fn until_checks_stall(waiting: &WaitingRequest) {
    let began = Instant::now();
    let deadline = || waiting.last_check_passed().map_or(began, |at| at.max(began)) + CHECK_STALL_TIMEOUT;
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
