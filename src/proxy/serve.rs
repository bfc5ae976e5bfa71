//! The request path, from top to bottom.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Method, Request};
use tokio::sync::watch::Receiver;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::admission::Admission;
use super::dispatcher::Dispatcher;
use super::forward::forward;
use super::sharing::{Herds, Sharer};
use super::token_namer::TokenNamer;
use super::token_users::TokenUserCache;
use super::tunnel::tunnel;
use super::watch_opener::WatchOpener;
use crate::auth::TokenCache;
use crate::callers::Work;
use crate::cluster::{ClusterSnapshot, PROBE_HEADER};
use crate::downstream::{Call, Client, Head, Refusal, Reply, Responder, Service, Stage, Stop, WorkerState};
use crate::guard;
use crate::io::{RequestBody, Source, Upload};
use crate::kube::cache_use::CacheUse;
use crate::kube::request_info::{RequestInfo, RequestKind};
use crate::routing::{Router, Sender};
use crate::telemetry::Record;
use crate::upstream::{CurrentView, hold_permit_briefly};
use crate::watch::{Watches, keep_rebalancing};

/// One cluster's request path on one worker. An ordinary request takes no lock that another worker could hold, unless it is a list, has a
/// new token, or is one of the guard's samples.
pub struct Proxy {
    worker: Rc<WorkerState>,
    view: Rc<CurrentView>,
    admission: Rc<Admission>,
    sharer: Sharer,
    dispatcher: Rc<Dispatcher>,
    watch_opener: Rc<WatchOpener>,
    watches: Rc<Watches>,
}

impl Service for Proxy {
    fn serve(self: &Rc<Self>, client: &Rc<Client>, request: Request<Source>, reply: Reply) {
        // A request that arrives after a change, such as the removal of a CA, must see that change.
        self.update();
        let view = self.view.get();
        let ClusterSnapshot { config, pki, policy, blocks, .. } = &*view.snapshot;
        let (request, body) = request.map(RequestBody).into_parts();

        // Classify the request, and identify its caller.
        let info = RequestInfo::classify(&request.method, &request.uri, &request.headers);
        let caller = match info.path() == "/readyz" && request.headers.contains_key(PROBE_HEADER) {
            true => Err(Refusal::NotAnApiserver),
            false if self.worker.stage() >= Stage::RefusingRequests => Err(Refusal::Draining),
            false => client.identify(&request.headers, pki),
        };
        let (now, writes_policy) =
            (Instant::now(), || CacheUse::of(&info, &request.uri) == CacheUse::PolicyWrite);
        client.note_request(caller.as_ref().ok(), &config.balance, writes_policy, now);

        // Start its record, which books it to its caller and reaches the access log when it is dropped.
        let account = client.account(caller.as_ref().ok(), &request.headers);
        let mut record = Record::new(account.clone());
        if config.access_log {
            record.log_access(
                config.name.clone(),
                client.address,
                &request.method,
                &info,
                &request.headers,
                now,
            );
        }
        let mut responder = Responder::new(reply, record, request.method == Method::HEAD, now);

        // Admit it within the gateway's own limits.
        let admitted = client
            .check_capacity(config)
            .and(caller)
            .and_then(|caller| Ok((caller, Head::new(request, &info, client)?)));
        let call = match admitted {
            Ok((caller, head)) => Call::new(client.clone(), caller, account, info, head),
            Err(refusal) => return responder.refuse(client, &info, &refusal),
        };

        // Relay it at once, unless something may make it wait.
        let work = if guard::is_listing(&call.info, &call.head.uri) { Work::Listing } else { Work::Other };
        if self.watch_opener.must_yield(&call) {
            self.open_watch_in_turn(call, !body.0.is_finished(), responder, work);
        } else if policy.is_empty() && blocks.0.is_empty() && work == Work::Other {
            responder.meter().dispatched(work, now);
            self.relay(call, body, responder);
        } else {
            let proxy = self.clone();
            spawn_local(async move {
                if let Some((call, responder)) =
                    proxy.admit(call, !body.0.is_finished(), responder, work).await
                {
                    proxy.relay(call, body, responder);
                }
            });
        }
    }

    fn worker(&self) -> &Rc<WorkerState> {
        &self.worker
    }

    fn snapshot(&self) -> Arc<ClusterSnapshot> {
        self.view.snapshot()
    }

    async fn until_draining(&self) {
        self.watches.registry.until_ending().await;
    }
}

impl Proxy {
    /// The watch waits out a storm before it is admitted, so that it holds no place under a rule or the guard meanwhile.
    fn open_watch_in_turn(
        self: &Rc<Self>,
        mut call: Call,
        has_body: bool,
        mut responder: Responder,
        work: Work,
    ) {
        call.head.detach(&call.client);
        let proxy = self.clone();
        spawn_local(async move {
            let turn = responder
                .unless_client_gone(pin!(proxy.watch_opener.wait_for_turn(&call.client).map(Ok)))
                .await;
            let Ok(permit) = turn else { return responder.stop(&call, Stop::ClientGone) };
            let open = Box::pin(async {
                if let Some((call, responder)) = proxy.admit(call, has_body, responder, work).await {
                    proxy.watch_opener.clone().open_paced(call, responder).await;
                }
            });
            Box::pin(hold_permit_briefly(permit, open)).await;
        });
    }

    /// Applies the blocks and the rules. A list then gets a shared answer, or else has to pass the guard. Returns `None` if
    /// the call has been answered.
    async fn admit(
        &self,
        mut call: Call,
        has_body: bool,
        mut responder: Responder,
        work: Work,
    ) -> Option<(Call, Responder)> {
        let granted = responder.unless_client_gone(pin!(self.admission.admit(&call))).await;
        match granted {
            Ok(grant) => call.grant = (!grant.is_empty()).then(|| Box::new(grant)),
            Err(stop) => {
                responder.stop(&call, stop);
                return None;
            }
        }
        if work == Work::Listing {
            if self.view.get().snapshot.config.shared_lists.enabled && !has_body {
                (call, responder) = Box::pin(self.sharer.serve(call, responder)).await?;
            }
            let passed = responder.unless_client_gone(pin!(self.admission.pass_guard(&call))).await;
            let pass = match passed {
                Ok(pass) => pass,
                Err(stop) => {
                    responder.stop(&call, stop);
                    return None;
                }
            };
            if pass.was_held {
                responder.meter().note_held();
            }
            call.grant.get_or_insert_default().hold_guard_permit(pass.permit);
        }
        responder.meter().dispatched(work, Instant::now());
        Some((call, responder))
    }

    /// Starts the relay for this kind of request. All three relays go through the `Dispatcher`, which has the `Router`
    /// pick a backend and the `Sender` pick a connection to it. For each attempt, `Sender::send` removes the client's
    /// identity headers and writes the gateway's own.
    fn relay(&self, call: Call, body: RequestBody, responder: Responder) {
        let upload = Upload::new(body, &call.client.replay_quota);
        match call.info.kind {
            // A future that is not boxed is copied several times on its way into a task and out of it.
            RequestKind::Plain | RequestKind::LongRunning => {
                spawn_local(Box::pin(forward(self.dispatcher.clone(), call, upload, responder)));
            }
            RequestKind::Watch => self.watch_opener.start(call, responder),
            RequestKind::Upgrade => {
                spawn_local(tunnel(self.dispatcher.clone(), call, upload, responder));
            }
        }
    }

    pub fn new(
        worker: Rc<WorkerState>,
        herds: Arc<Herds>,
        snapshots: Receiver<Arc<ClusterSnapshot>>,
    ) -> Rc<Self> {
        let view = CurrentView::new(snapshots);
        let tokens = Rc::new(RefCell::new(TokenCache::new(Instant::now())));
        let router = Router::new(view.clone(), tokens.clone());
        let sender = Sender::new(view.clone(), tokens.clone());
        let token_users = TokenUserCache::new(router.clone(), sender.clone(), tokens.clone());
        let namer = TokenNamer::new(view.clone(), token_users.clone());
        let dispatcher = Dispatcher::new(view.clone(), router.clone(), sender.clone(), tokens, namer.clone());
        let watches = Watches::new(view.clone(), router.clone(), sender.clone());
        let admission = Rc::new(Admission::new(view.clone(), token_users, namer));
        Rc::new(Self {
            worker,
            sharer: Sharer::new(
                herds,
                view.clone(),
                router,
                sender,
                admission.clone(),
                dispatcher.clone(),
                watches.clone(),
            ),
            watch_opener: WatchOpener::new(admission.clone(), dispatcher.clone(), watches.clone()),
            admission,
            view,
            dispatcher,
            watches,
        })
    }

    /// Applies the latest `ClusterSnapshot`, if there is a new one.
    pub fn update(&self) {
        if let Some(before) = self.view.update() {
            self.watches.cluster_changed(&before);
        }
    }

    pub fn enter(&self, stage: Stage) {
        self.worker.enter(stage);
        match stage {
            Stage::EndingWatches(period) => self.watches.registry.end_all(Instant::now(), period),
            Stage::RefusingRequests => self.watches.registry.end_all_now(),
            Stage::Closed => {
                self.watches.registry.end_all_now();
                self.view.get().handles.iter().for_each(|handle| handle.retire_connections());
            }
            Stage::Serving | Stage::FinishingRequests | Stage::RefusingWatches => {}
        }
    }

    /// Runs the timers that only a cluster with clients needs.
    pub async fn run_maintenance(&self) {
        let cut_slow_readers = async {
            loop {
                sleep(Duration::from_millis(250)).await;
                self.worker.cut_slow_readers(&self.snapshot().config, Instant::now());
            }
        };
        tokio::join!(
            keep_rebalancing(&self.watches),
            cut_slow_readers,
            self.dispatcher.reporter.keep_reporting_waits()
        );
    }
}
