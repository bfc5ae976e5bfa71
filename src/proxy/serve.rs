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
use super::rule_enforcer::{Grant, Owners};
use super::{forward, tunnel};
use crate::auth::{Caller, StripList, Tokens};
use crate::cluster::{PROBE_HEADER, Roster};
use crate::config::Config;
use crate::downstream::{Client, Head, Homes, Refusal, Reply, Responder, Stalls};
use crate::io::{RequestBody, Source, Upload};
use crate::kube::request_info::{ApiCall, Kind};
use crate::limits::{Allowance, Budget};
use crate::policy::Policy;
use crate::telemetry::callers::Callers;
use crate::telemetry::client_certificates::ClientCertificates;
use crate::telemetry::{Metrics, Record, SeriesCache};
use crate::upstream::Target;
use crate::watch::{Registry, keep_rebalancing, start_watch};

/// What all workers share.
pub struct Shared {
    pub metrics: Arc<Metrics>,
    pub homes: Arc<Homes>,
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
    pub shared: Arc<Shared>,
    rosters: RefCell<Receiver<Arc<Roster>>>,
    pub view: RefCell<Rc<View>>,
    pub roster_changed: Notify,
    pub turn: Cell<u64>,
    pub tokens: RefCell<Tokens>,
    pub owners: RefCell<Owners>,
    pub read_replays: RefCell<Allowance>,
    /// For the requests that no backend has answered.
    pub series: SeriesCache,
    pub watches: Registry,
    pub stalls: Stalls,
    /// Each open request holds a clone.
    open: Rc<()>,
}

/// The current roster, with this worker's side of each member.
pub struct View {
    pub roster: Arc<Roster>,
    pub targets: Vec<Rc<Target>>,
    pub strip: StripList,
    /// `None` where there are no rules.
    policy: Option<Arc<Policy>>,
}

/// One request, with all that is needed to send it any number of times.
pub struct Call {
    pub client: Rc<Client>,
    pub caller: Caller,
    pub api: ApiCall,
    pub head: Head,
    pub grant: Option<Box<Grant>>,
    _counted: Rc<()>,
}

impl Shared {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        let homes = Homes::new(metrics.client_connections.clone());
        Arc::new(Self {
            metrics,
            homes,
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
    pub fn new(shared: Arc<Shared>, mut rosters: Receiver<Arc<Roster>>) -> Rc<Self> {
        let (roster, now) = (rosters.borrow_and_update().clone(), Instant::now());
        Rc::new(Self {
            view: RefCell::new(Rc::new(View::new(roster, &shared, &[]))),
            rosters: RefCell::new(rosters),
            roster_changed: Notify::new(),
            turn: Cell::new(0),
            tokens: RefCell::new(Tokens::new(now)),
            owners: RefCell::default(),
            read_replays: RefCell::new(read_replays(now)),
            series: SeriesCache::new(shared.metrics.requests.of_backend("none")),
            watches: Registry::default(),
            stalls: Stalls::default(),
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
        let api = ApiCall::classify(&request.method, &request.uri, &request.headers);
        let caller = match api.path() == "/readyz" && request.headers.contains_key(PROBE_HEADER) {
            true => Err(Refusal::NotAnApiserver),
            false => client.identify(&request.headers, &view.roster.pki, &self.shared),
        };
        client.count_request(&view.roster.config.balance);

        let mut record = Record::start(Instant::now());
        if view.roster.config.log.access {
            let user = caller.as_ref().map_or("(rejected)".into(), Caller::describe);
            record.log_access(client.address, &user, &request.method, &api, &request.headers);
        }
        let responder = Responder::new(reply, record, request.method == http::Method::HEAD);
        let (caller, head) = match self
            .admit(client, &view.roster.config)
            .and(caller)
            .and_then(|caller| Ok((caller, Head::new(request, &api, client)?)))
        {
            Ok(admitted) => admitted,
            Err(refusal) => return responder.refuse(self, &api, &refusal),
        };
        let call =
            Call { client: client.clone(), caller, api, head, grant: None, _counted: self.open.clone() };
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
        let granted = responder.unless_gone(pin!(self.govern(&policy, &call))).await;
        match granted {
            Ok(grant) => self.relay(Call { grant: Some(Box::new(grant)), ..call }, body, responder),
            Err(stop) => responder.stop(&self, &call, stop),
        }
    }

    fn relay(self: &Rc<Self>, call: Call, body: RequestBody, responder: Responder) {
        let upload = Upload::new(body, &call.client.replay_quota);
        match call.api.kind {
            // A future that is not boxed is copied several times on its way into a task and out of it.
            Kind::Plain | Kind::LongRunning => {
                drop(spawn_local(Box::pin(forward::forward(self.clone(), call, upload, responder))))
            }
            Kind::Watch => start_watch(self.clone(), call, responder),
            Kind::Upgrade => drop(spawn_local(tunnel::open(self.clone(), call, upload, responder))),
        }
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.view.borrow().roster.clone()
    }

    /// Takes up a new roster, if there is one.
    pub fn update(&self) {
        if !self.rosters.borrow().has_changed().unwrap_or(false) {
            return;
        }
        let (old, roster) = (self.view(), self.rosters.borrow_mut().borrow_and_update().clone());
        old.targets.iter().for_each(|target| target.update(&roster));
        *self.view.borrow_mut() = Rc::new(View::new(roster.clone(), &self.shared, &old.targets));
        // When a backend fails, the watches on the others have nothing to do, and would only be in the way.
        let concerns_all =
            roster.joins != old.roster.joins || !Arc::ptr_eq(&roster.config, &old.roster.config);
        self.watches
            .nudge(|backend| concerns_all || !roster.member(backend).is_some_and(|member| member.usable));
        self.roster_changed.notify_waiters();
    }

    /// Ends this worker's watches one by one within `period`, and turns new ones away.
    pub fn end_watches(&self, period: Duration) {
        self.watches.end_all(Instant::now(), period);
    }

    pub async fn until_draining(&self) {
        self.watches.until_ending().await;
    }

    /// Runs for as long as the worker does.
    pub async fn keep_house(&self) {
        let sweep_stalls = async {
            loop {
                tokio::time::sleep(Duration::from_millis(250)).await;
                let config = &self.view().roster.config;
                let most = config.limits.stalled_streams;
                let cut = self.stalls.sweep(most.div_ceil(config.workers), most.div_ceil(4), Instant::now());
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

    pub fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }
}

impl Call {
    /// The same caller and head, for a call of the gateway's own that may outlive the request.
    pub fn duplicate(&self) -> Self {
        Self {
            client: self.client.clone(),
            caller: self.caller.clone(),
            api: self.api.clone(),
            head: self.head.duplicate(&self.client),
            grant: None,
            _counted: self._counted.clone(),
        }
    }
}

impl View {
    fn new(roster: Arc<Roster>, shared: &Shared, known: &[Rc<Target>]) -> Self {
        let policy = shared.policy.read().unwrap_or_else(PoisonError::into_inner).clone();
        let targets = roster.members.iter().map(|member| {
            known.iter().find(|target| target.backend.id == member.backend.id).cloned().unwrap_or_else(|| {
                let target = Target::new(member, &roster);
                target.update(&roster);
                target
            })
        });
        Self {
            targets: targets.collect(),
            policy: Some(policy).filter(|policy| !policy.is_empty()),
            strip: StripList::default().with_configured(&roster.config.identity),
            roster,
        }
    }
}

/// As many requests as an apiserver allows on one connection.
const MODEST_CLIENT: usize = 100;
