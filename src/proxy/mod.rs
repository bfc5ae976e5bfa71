//! The request path.

mod attempt;
mod canary;
mod client;
mod dispatch;
mod head;
mod held;
mod homes;
mod plain;
mod refusal;
mod reply;
mod route;
mod tokens;
mod tunnel;
mod verdict;
mod watch;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Request;
use tokio::task::spawn_local;

pub use self::client::Client;
use self::head::Head;
pub use self::homes::{Homes, Presence, Retirement};
use self::refusal::Refusal;
pub use self::reply::Reply;
use self::reply::Responder;
use self::tokens::Tokens;
use crate::api::call::{ApiCall, Kind};
use crate::backend::{Roster, Target};
use crate::balance::allowance::Allowance;
use crate::body::{Budget, Source, Upload};
use crate::config::Limits;
use crate::identity::{Caller, StripList};
use crate::telemetry::{Metrics, Record, SeriesCache};

/// What all workers share.
pub struct Shared {
    pub metrics: Arc<Metrics>,
    pub homes: Arc<Homes>,
    pub replay_budget: Arc<Budget>,
    pub event_budget: Arc<Budget>,
}

/// One worker's gateway. Nothing in it is shared with another thread, so it takes no locks.
pub struct Proxy {
    pub shared: Arc<Shared>,
    view: RefCell<Rc<View>>,
    turn: Cell<u64>,
    tokens: RefCell<Tokens>,
    read_replays: RefCell<Allowance>,
    series: SeriesCache,
    watches: watch::Registry,
}

/// The current roster, with this worker's side of each member.
struct View {
    roster: Arc<Roster>,
    targets: Vec<Rc<Target>>,
    strip: StripList,
}

/// One request, with all that is needed to send it any number of times.
struct Call {
    client: Rc<Client>,
    caller: Caller,
    api: ApiCall,
    head: Head,
}

impl Shared {
    pub fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        let homes = Homes::new(metrics.client_connections.clone());
        Arc::new(Self { metrics, homes, replay_budget: Arc::default(), event_budget: Arc::default() })
    }

    pub fn set_limits(&self, limits: &Limits) {
        self.replay_budget.set_limit(limits.replay_buffer);
        self.event_budget.set_limit(limits.event_buffer);
    }
}

impl Proxy {
    pub fn new(shared: Arc<Shared>, roster: Arc<Roster>) -> Rc<Self> {
        let now = Instant::now();
        Rc::new(Self {
            view: RefCell::new(Rc::new(View::new(roster, &[]))),
            turn: Cell::new(0),
            tokens: RefCell::new(Tokens::new(now)),
            read_replays: RefCell::new(dispatch::read_replays(now)),
            series: SeriesCache::new(shared.metrics.clone()),
            watches: watch::Registry::default(),
            shared,
        })
    }

    /// Starts a task for the request. It ends with the response, or as soon as the client is gone.
    pub fn serve(self: &Rc<Self>, client: &Rc<Client>, request: Request<Source>, reply: Reply) {
        let view = self.view();
        let (request, body) = request.into_parts();
        let api = ApiCall::classify(&request.method, &request.uri, &request.headers);
        let caller = client.identify(&request.headers, &view.roster.pki, &self.shared.metrics);
        client.count_request(view.roster.config.balance.goaway_chance);

        let mut record = Record::start(Instant::now());
        if view.roster.config.log.access {
            let user = caller.as_ref().map_or("(rejected)".into(), Caller::describe);
            record.log_access(client.address, &user, &request.method, &api, &request.headers);
        }
        let responder = Responder::new(reply, record, request.method == http::Method::HEAD);
        let (caller, head) = match caller.and_then(|caller| Ok((caller, Head::new(request, &api, client)?))) {
            Ok(admitted) => admitted,
            Err(refusal) => return responder.refuse(self, &api, &refusal),
        };
        let call = Call { client: client.clone(), caller, api, head };
        let upload = || Upload::new(body, &client.replay_quota);
        match call.api.kind {
            Kind::Plain | Kind::LongRunning => {
                spawn_local(plain::forward(self.clone(), call, upload(), responder))
            }
            Kind::Watch => spawn_local(watch::start(self.clone(), call, responder)),
            Kind::Upgrade => spawn_local(tunnel::open(self.clone(), call, upload(), responder)),
        };
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.view.borrow().roster.clone()
    }

    pub fn update(&self, roster: Arc<Roster>) {
        let old = self.view();
        old.targets.iter().for_each(|target| target.update(&roster));
        *self.view.borrow_mut() = Rc::new(View::new(roster, &old.targets));
        self.watches.nudge_all();
    }

    /// Ends this worker's watches one by one within `period`, and turns new ones away.
    pub fn end_watches(&self, period: Duration) {
        self.watches.end_all(Instant::now(), period);
    }

    pub async fn until_draining(&self) {
        self.watches.until_ending().await;
    }

    /// Runs for as long as the worker does.
    pub async fn keep_rebalancing(&self) {
        watch::keep_rebalancing(self).await;
    }

    fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }
}

impl View {
    fn new(roster: Arc<Roster>, known: &[Rc<Target>]) -> Self {
        let targets = roster.members.iter().map(|member| {
            known.iter().find(|target| target.backend.id == member.backend.id).cloned().unwrap_or_else(|| {
                let target = Target::new(member, &roster);
                target.update(&roster);
                target
            })
        });
        Self {
            targets: targets.collect(),
            strip: StripList::default().with_configured(&roster.config.identity),
            roster,
        }
    }
}
