//! The reads with which the gateway compares backends. Each asks for one name that no object has, so it fetches no data
//! and costs the apiserver no scan.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::verdict::{Answer, Outcome};
use crate::auth::{AUTHENTICATION_CONFIG_MAP, User};
use crate::balance::BackendId;
use crate::cluster::backend::Backend;
use crate::cluster::backend_state::BackendState;
use crate::cluster::control_connection::ControlConnection;
use crate::cluster::front_proxy_trust::FrontProxyTrust;
use crate::cluster::snapshot::ClusterSnapshot;
use crate::kube::api_resource::ApiResource;
use crate::kube::responses::NotFound;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::list_version;

/// A backend that takes part in comparisons.
#[derive(Clone)]
pub struct Participant {
    pub backend: Arc<Backend>,
    /// A result counts only if the apiserver has not been replaced meanwhile.
    pub restarts: u64,
    trust: Arc<FrontProxyTrust>,
}

/// A resource that the apiserver stores itself, with the path of a collection that is scoped as that resource is.
#[derive(Clone, Debug)]
pub struct Collection {
    pub resource: ApiResource,
    path: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Read {
    /// A GET, which goes to etcd.
    Direct,
    /// A list with no version. From 1.31 the apiserver asks etcd for its revision and waits until the cache has reached
    /// it. After 3 s it gives up and reads from etcd, as earlier releases always do.
    Consistent,
    /// A list at version 0, which shows how far the cache is.
    Cached,
    /// A list that the cache answers once it has reached this version, or after 3 s with 504.
    NotOlderThan(ResourceVersion),
}

/// Makes reads, and keeps their connections for the next.
pub struct Reader {
    snapshots: watch::Receiver<Arc<ClusterSnapshot>>,
    idle: RefCell<HashMap<BackendId, Vec<IdleConnection>>>,
}

struct IdleConnection {
    connection: ControlConnection,
    trust: Arc<FrontProxyTrust>,
    since: Instant,
}

impl Participant {
    /// A backend that is not ready is the readiness probe's business, and a drained one the operator's.
    pub fn of(state: &BackendState) -> Option<Self> {
        let trust = state.trust.clone().ok().filter(|_| state.is_ready() && !state.drained)?;
        Some(Self { backend: state.backend.clone(), restarts: state.restarts, trust })
    }
}

impl Collection {
    pub fn new(resource: ApiResource, is_namespaced: bool) -> Self {
        // Without a namespace, a selector on the name would scan every object of a namespaced resource.
        let (parts, namespace) =
            (resource.as_resource(), if is_namespaced { "/namespaces/kube-system" } else { "" });
        Self { path: format!("{}{namespace}/{}", parts.api_path(), parts.plural), resource }
    }

    fn target(&self, read: Read) -> String {
        let name = &*ABSENT_NAME;
        let list = format!("{}?fieldSelector=metadata.name%3D{name}", self.path);
        match read {
            Read::Direct => format!("{}/{name}", self.path),
            Read::Consistent => list,
            Read::Cached => format!("{list}&resourceVersion=0"),
            Read::NotOlderThan(version) => {
                format!("{list}&resourceVersion={version}&resourceVersionMatch=NotOlderThan")
            }
        }
    }
}

impl Reader {
    pub fn new(snapshots: watch::Receiver<Arc<ClusterSnapshot>>) -> Self {
        Self { snapshots, idle: RefCell::default() }
    }

    /// Reads as a member of `system:masters`, so that neither RBAC nor a queue for a seat plays a part.
    pub async fn read(
        &self,
        from: &Participant,
        collection: &Collection,
        read: Read,
        limit: Duration,
    ) -> Answer {
        let (response, took) =
            self.get_while_ready(from, &User::gateway_as_admin(), &collection.target(read), limit).await;
        let outcome = response.map_or_else(std::convert::identity, |response| match response.status() {
            StatusCode::OK => Outcome::Served(list_version(response.body())),
            StatusCode::NOT_FOUND if NotFound::of(response.body()) == NotFound::Object => {
                Outcome::Served(None)
            }
            StatusCode::TOO_MANY_REQUESTS => Outcome::Busy,
            StatusCode::GATEWAY_TIMEOUT => Outcome::TimedOut,
            status if status.is_server_error() => Outcome::Failed,
            _ => Outcome::NotApplicable,
        });
        Answer { outcome, took }
    }

    /// Asks for a seat as a user with no rights. Priority and Fairness comes before authorisation, so a 403 shows that a
    /// seat was free. It queues a request for a quarter of its timeout, and then answers 429.
    pub async fn ask_for_seat(&self, from: &Participant) -> Outcome {
        let target = format!("{AUTHENTICATION_CONFIG_MAP}&timeout=2s");
        match self
            .get_while_ready(from, &User::gateway(), &target, Duration::from_secs(3))
            .await
            .0
            .map(|response| response.status())
        {
            Ok(StatusCode::TOO_MANY_REQUESTS) => Outcome::Busy,
            Ok(status) if status.is_server_error() => Outcome::Failed,
            Ok(_) => Outcome::Served(None),
            Err(outcome) => outcome,
        }
    }

    /// Fetches the discovery document of the resource's API version. An aggregated server may get this request, unless the
    /// resource is built in, and must not get it from a privileged user.
    pub async fn discover(
        &self,
        from: &Participant,
        resource: &ApiResource,
        limit: Duration,
    ) -> Option<Response<Bytes>> {
        let user = if resource.is_built_in() { User::gateway_as_admin() } else { User::gateway() };
        self.get(from, &user, &resource.as_resource().api_path(), limit).await.0.ok()
    }

    /// Closes the connections that a burst of reads has left behind, and those of backends that no longer take part.
    pub fn close_unused(&self, participants: &[Participant], now: Instant) {
        self.idle.borrow_mut().retain(|backend, connections| {
            connections.retain(|idle| now < idle.since + MAX_IDLE);
            participants.iter().any(|participant| participant.backend.id == *backend)
        });
    }

    /// A comparison waits for all its participants, so one that hangs would delay the verdict on the others.
    async fn get_while_ready(
        &self,
        from: &Participant,
        user: &User,
        target: &str,
        limit: Duration,
    ) -> (Result<Response<Bytes>, Outcome>, Duration) {
        let started = Instant::now();
        tokio::select! {
            biased;
            () = self.until_not_ready(from.backend.id) => (Err(Outcome::Unreachable), started.elapsed()),
            answer = self.get(from, user, target, limit) => answer,
        }
    }

    /// Returns the response and the time that it took, not counting a handshake.
    async fn get(
        &self,
        from: &Participant,
        user: &User,
        target: &str,
        limit: Duration,
    ) -> (Result<Response<Bytes>, Outcome>, Duration) {
        let Participant { backend, trust, .. } = from;
        let mut sent = Instant::now();
        let mut call = async |mut connection: ControlConnection| {
            let request = ControlConnection::request(backend, Method::GET, target.parse().ok()?);
            sent = Instant::now();
            let response = connection
                .call(trust.check.identity_headers.assert(user, request).into_request(), "")
                .await
                .ok()?;
            let idle = IdleConnection { connection, trust: trust.clone(), since: Instant::now() };
            self.idle.borrow_mut().entry(backend.id).or_default().push(idle);
            Some(response)
        };
        let exchange = async {
            if let Some(connection) = self.take_idle(from)
                && let Some(response) = call(connection).await
            {
                return Some(response);
            }
            call(
                ControlConnection::open(backend, trust.pki.front_proxy(&backend.config).http1.clone(), limit)
                    .await
                    .ok()?,
            )
            .await
        };
        match timeout(limit, exchange).await {
            Ok(response) => (response.ok_or(Outcome::Unreachable), sent.elapsed()),
            Err(_) => (Err(Outcome::TimedOut), limit),
        }
    }

    async fn until_not_ready(&self, backend: BackendId) {
        let is_not_ready =
            |snapshot: &Arc<ClusterSnapshot>| !snapshot.state_of(backend).is_some_and(BackendState::is_ready);
        // An error means that the cluster has been removed, and then no read is of use either.
        let _ = self.snapshots.clone().wait_for(is_not_ready).await;
    }

    fn take_idle(&self, from: &Participant) -> Option<ControlConnection> {
        let mut idle = self.idle.borrow_mut();
        let connections = idle.get_mut(&from.backend.id)?;
        connections.retain(|idle| Arc::ptr_eq(&idle.trust, &from.trust));
        Some(connections.pop()?.connection)
    }
}

/// Few resources allow a colon in a name. The random part keeps a tenant from creating an object of one that does.
static ABSENT_NAME: LazyLock<String> = LazyLock::new(|| format!("evenkeel:probe:{:016x}", fastrand::u64(..)));
const MAX_IDLE: Duration = Duration::from_secs(10);
