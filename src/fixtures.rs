//! One worker with three healthy backends and no sockets, for unit tests.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use http::Request;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::auth::{Caller, TokenCache};
use crate::cluster::{Backend, BackendState, ClusterSnapshot, Condition, Hints};
use crate::config::Sources;
use crate::downstream::{Budgets, Call, Client, Head, SharedState, WorkerState};
use crate::kube::request_info::RequestInfo;
use crate::policy::Policy;
use crate::routing::{Router, Sender};
use crate::telemetry::Metrics;
use crate::tls::KeyFiles;
use crate::upstream::CurrentView;

pub struct Worker {
    pub view: Rc<CurrentView>,
    pub tokens: Rc<RefCell<TokenCache>>,
    pub router: Rc<Router>,
    pub sender: Rc<Sender>,
    client: Rc<Client>,
    snapshots: watch::Sender<Arc<ClusterSnapshot>>,
}

impl Worker {
    /// `settings` is added to a config whose backends are `a:1`, `b:1` and `c:1`.
    pub fn new(settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        lab::pki::Pki::generate(folder.path().join("pki"));
        let file = format!(
            "apiVersion: evenkeel/v1\nlisten: ':1'\npki: {{dir: pki}}\nbackends: ['a:1', 'b:1', 'c:1']\n{settings}"
        );
        let sources = Sources { file: Some(folder.path().join("config.yaml")), flags: Vec::new() };
        let config = sources.parse(file.as_bytes()).unwrap().clusters.remove(0);
        let totals = Budgets::default();
        totals.configure(&config.limits);
        let shared = SharedState::new(Arc::new(Metrics::new(None).unwrap()), &totals);
        shared.budgets.configure(&config.limits);

        let backends = config.backends.iter().map(|backend| {
            let backend = Arc::new(Backend::new(backend.clone(), &shared.metrics));
            BackendState {
                usable: true,
                condition: Condition::Ready,
                ..BackendState::new(backend, Instant::now())
            }
        });
        let snapshots = watch::Sender::new(Arc::new(ClusterSnapshot {
            pki: Arc::new(KeyFiles::read(&config.pki).load().unwrap()),
            policy: Arc::new(Policy::new(&config.rules, &Policy::default())),
            blocks: Arc::default(),
            backends: backends.collect(),
            hints: Hints::channel().0,
            config: config.clone(),
            is_idle: false,
            joins: 0,
            outages: 0,
            all_failing_at: None,
        }));
        let view = CurrentView::new(snapshots.subscribe());
        let tokens = Rc::new(RefCell::new(TokenCache::new(Instant::now())));
        let (handle, address) = (
            shared.connections.register(shared.budgets.connections.charge(1).unwrap()),
            "192.0.2.1:1".parse().unwrap(),
        );
        Self {
            router: Router::new(view.clone(), tokens.clone()),
            sender: Sender::new(view.clone(), tokens.clone()),
            client: Client::new(WorkerState::new(shared, Default::default()), handle, [address; 2], None),
            view,
            tokens,
            snapshots,
        }
    }

    /// Makes a GET on the one client connection.
    pub fn call(&self, caller: Caller, path: &str) -> Call {
        let (request, ()) = Request::get(path).body(()).unwrap().into_parts();
        let info = RequestInfo::classify(&request.method, &request.uri, &request.headers);
        let head = Head::new(request, &info, &self.client).unwrap();
        let account = self.client.account(Some(&caller), &head.headers);
        Call::new(self.client.clone(), caller, account, info, head)
    }

    pub fn set_usable(&self, backend: usize, usable: bool) {
        self.snapshots.send_modify(|snapshot| Arc::make_mut(snapshot).backends[backend].usable = usable);
        self.view.update();
    }
}
