//! The request path.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use http::Request;
use tokio::sync::Notify;
use tokio::sync::watch::Receiver;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::dispatcher::read_replays;
use super::rule_enforcer::{Grant, TokenUserCache};
use super::{forward, tunnel};
use crate::auth::{Caller, StripList, TokenCache};
use crate::cluster::{ClusterSnapshot, PROBE_HEADER};
use crate::config::Config;
use crate::downstream::{Client, ConnectionRegistry, Head, Refusal, Reply, Responder, SlowReaders};
use crate::io::{RequestBody, Source, Upload};
use crate::kube::request_info::{RequestInfo, RequestKind};
use crate::limits::{Budget, TokenBucket};
use crate::policy::Policy;
use crate::telemetry::callers::Callers;
use crate::telemetry::client_certificates::ClientCertificates;
use crate::telemetry::{Metrics, Record, SeriesCache};
use crate::upstream::BackendHandle;
use crate::watch::{Registry, keep_rebalancing, start_watch};

/// What all workers share.
pub struct SharedState {
    pub metrics: Arc<Metrics>,
    pub connections: Arc<ConnectionRegistry>,
    pub callers: Callers,
    pub client_certificates: ClientCertificates,
    /// Workers take it up with the next roster.
    policy: RwLock<Arc<Policy>>,
    pub header_budget: Arc<Budget>,
    pub replay_budget: Arc<Budget>,
    pub event_budget: Arc<Budget>,
}

/// One worker's gateway. An ordinary request takes no lock that another worker could hold, unless its caller
/// is not the one before it on its connection.
pub struct Proxy {
    pub shared: Arc<SharedState>,
    snapshots: RefCell<Receiver<Arc<ClusterSnapshot>>>,
    pub view: RefCell<Rc<ClusterView>>,
    pub snapshot_changed: Notify,
    pub turn: Cell<u64>,
    pub tokens: RefCell<TokenCache>,
    pub owners: RefCell<TokenUserCache>,
    pub read_replays: RefCell<TokenBucket>,
    /// For the requests that no backend has answered.
    pub series: SeriesCache,
    pub watches: Registry,
    pub slow_readers: SlowReaders,
    /// Each open request holds a clone.
    open: Rc<()>,
}

/// The current roster, with this worker's side of each member.
pub struct ClusterView {
    pub snapshot: Arc<ClusterSnapshot>,
    pub targets: Vec<Rc<BackendHandle>>,
    pub strip: StripList,
    /// `None` where there are no rules.
    policy: Option<Arc<Policy>>,
}

/// One request, with all that is needed to send it any number of times.
pub struct Call {
    pub client: Rc<Client>,
    pub caller: Caller,
    pub info: RequestInfo,
    pub head: Head,
    pub grant: Option<Box<Grant>>,
    _counted: Rc<()>,
}

impl SharedState {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        let connections = ConnectionRegistry::new(metrics.client_connections.clone());
        Arc::new(Self {
            metrics,
            connections,
            callers: Callers::new(Instant::now()),
            client_certificates: ClientCertificates::default(),
            policy: RwLock::default(),
            header_budget: Arc::default(),
            replay_budget: Arc::default(),
            event_budget: Arc::default(),
        })
    }

    pub fn configure(&self, Config { limits, rules, .. }: &Config) {
        let mut policy = self.policy.write().unwrap_or_else(PoisonError::into_inner);
        *policy = Arc::new(Policy::new(rules, &policy));
        self.header_budget.set_limit(limits.header_buffer);
        self.replay_budget.set_limit(limits.replay_buffer);
        self.event_budget.set_limit(limits.event_buffer);
    }
}

impl Proxy {
    pub fn new(shared: Arc<SharedState>, mut snapshots: Receiver<Arc<ClusterSnapshot>>) -> Rc<Self> {
        let (snapshot, now) = (snapshots.borrow_and_update().clone(), Instant::now());
        Rc::new(Self {
            view: RefCell::new(Rc::new(ClusterView::new(snapshot, &shared, &[]))),
            snapshots: RefCell::new(snapshots),
            snapshot_changed: Notify::new(),
            turn: Cell::new(0),
            tokens: RefCell::new(TokenCache::new(now)),
            owners: RefCell::default(),
            read_replays: RefCell::new(read_replays(now)),
            series: SeriesCache::new(shared.metrics.requests.of_backend("none")),
            watches: Registry::default(),
            slow_readers: SlowReaders::default(),
            open: Rc::default(),
            shared,
        })
    }

    /// Starts a task for the request. It ends with the response, or as soon as the client is gone.
    pub fn serve(self: &Rc<Self>, client: &Rc<Client>, request: Request<Source>, reply: Reply) {
        // A request that follows a change, such as the removal of a CA, must not get ahead of it.
        self.update();
        let view = self.view();
        let (request, body) = request.map(RequestBody).into_parts();
        let info = RequestInfo::classify(&request.method, &request.uri, &request.headers);
        let caller = match info.path() == "/readyz" && request.headers.contains_key(PROBE_HEADER) {
            true => Err(Refusal::NotAnApiserver),
            false => client.identify(&request.headers, &view.snapshot.pki, &self.shared),
        };
        client.count_request(&view.snapshot.config.balance);

        let mut record = Record::start(Instant::now());
        if view.snapshot.config.log.access {
            let user = caller.as_ref().map_or("(rejected)".into(), Caller::describe);
            record.log_access(client.address, &user, &request.method, &info, &request.headers);
        }
        let responder = Responder::new(reply, record, request.method == http::Method::HEAD);
        let (caller, head) = match self
            .admit(client, &view.snapshot.config)
            .and(caller)
            .and_then(|caller| Ok((caller, Head::new(request, &info, client)?)))
        {
            Ok(admitted) => admitted,
            Err(refusal) => return responder.refuse(self, &info, &refusal),
        };
        let call =
            Call { client: client.clone(), caller, info, head, grant: None, _counted: self.open.clone() };
        match &view.policy {
            None => self.relay(call, body, responder),
            Some(policy) => {
                drop(spawn_local(self.clone().relay_if_granted(policy.clone(), call, body, responder)))
            }
        }
    }

    async fn relay_if_granted(
        self: Rc<Self>,
        policy: Arc<Policy>,
        call: Call,
        body: RequestBody,
        mut responder: Responder,
    ) {
        let granted = responder.unless_gone(pin!(self.apply_rules(&policy, &call))).await;
        match granted {
            Ok(grant) => self.relay(Call { grant: Some(Box::new(grant)), ..call }, body, responder),
            Err(stop) => responder.stop(&self, &call, stop),
        }
    }

    fn relay(self: &Rc<Self>, call: Call, body: RequestBody, responder: Responder) {
        let upload = Upload::new(body, &call.client.replay_quota);
        match call.info.kind {
            // A future that is not boxed is copied several times on its way into a task and out of it.
            RequestKind::Plain | RequestKind::LongRunning => {
                drop(spawn_local(Box::pin(forward::forward(self.clone(), call, upload, responder))))
            }
            RequestKind::Watch => start_watch(self.clone(), call, responder),
            RequestKind::Upgrade => drop(spawn_local(tunnel::open(self.clone(), call, upload, responder))),
        }
    }

    pub fn snapshot(&self) -> Arc<ClusterSnapshot> {
        self.view.borrow().snapshot.clone()
    }

    /// Takes up a new roster, if there is one.
    pub fn update(&self) {
        if !self.snapshots.borrow().has_changed().unwrap_or(false) {
            return;
        }
        let (old, snapshot) = (self.view(), self.snapshots.borrow_mut().borrow_and_update().clone());
        old.targets.iter().for_each(|target| target.update(&snapshot));
        *self.view.borrow_mut() = Rc::new(ClusterView::new(snapshot.clone(), &self.shared, &old.targets));
        // When a backend fails, the watches on the others have nothing to do, and would only be in the way.
        let concerns_all =
            snapshot.joins != old.snapshot.joins || !Arc::ptr_eq(&snapshot.config, &old.snapshot.config);
        self.watches
            .nudge(|backend| concerns_all || !snapshot.state_of(backend).is_some_and(|state| state.usable));
        self.snapshot_changed.notify_waiters();
    }

    /// Ends this worker's watches one by one within `period`, and turns new ones away.
    pub fn end_watches(&self, period: Duration) {
        self.watches.end_all(Instant::now(), period);
    }

    pub async fn until_draining(&self) {
        self.watches.until_ending().await;
    }

    /// Runs for as long as the worker does.
    pub async fn run_maintenance(&self) {
        let sweep_stalls = async {
            loop {
                tokio::time::sleep(Duration::from_millis(250)).await;
                let config = &self.view().snapshot.config;
                let max = config.limits.stalled_streams;
                let cut =
                    self.slow_readers.sweep(max.div_ceil(config.workers), max.div_ceil(4), Instant::now());
                if cut > 0 {
                    self.shared.metrics.limit_hits.with_label_values(&["stalled_streams"]).inc_by(cut as u64);
                }
            }
        };
        tokio::join!(keep_rebalancing(self), sweep_stalls);
    }

    /// At the limit, only connections that have a lot open already are turned away.
    fn admit(&self, client: &Rc<Client>, config: &Config) -> Result<(), Refusal> {
        let is_full = Rc::strong_count(&self.open) > config.limits.requests.div_ceil(config.workers);
        if is_full && Rc::strong_count(client) > MODEST_CLIENT {
            Err(Refusal::TooMany("limits.requests"))
        } else {
            Ok(())
        }
    }

    pub fn view(&self) -> Rc<ClusterView> {
        self.view.borrow().clone()
    }
}

impl Call {
    /// The same caller and head, for a call of the gateway's own that may outlive the request.
    pub fn duplicate(&self) -> Self {
        Self {
            client: self.client.clone(),
            caller: self.caller.clone(),
            info: self.info.clone(),
            head: self.head.duplicate(&self.client),
            grant: None,
            _counted: self._counted.clone(),
        }
    }
}

impl ClusterView {
    fn new(snapshot: Arc<ClusterSnapshot>, shared: &SharedState, known: &[Rc<BackendHandle>]) -> Self {
        let policy = shared.policy.read().unwrap_or_else(PoisonError::into_inner).clone();
        let targets = snapshot.backends.iter().map(|state| {
            known.iter().find(|target| target.backend.id == state.backend.id).cloned().unwrap_or_else(|| {
                let target = BackendHandle::new(state, &snapshot);
                target.update(&snapshot);
                target
            })
        });
        Self {
            targets: targets.collect(),
            policy: Some(policy).filter(|policy| !policy.is_empty()),
            strip: StripList::default().with_configured(&snapshot.config.identity),
            snapshot,
        }
    }
}

/// As many requests as an apiserver allows on one connection.
const MODEST_CLIENT: usize = 100;
