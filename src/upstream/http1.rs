//! HTTP/1.1 connections to a backend: a small keep-alive pool for callers that may fail authentication, and a dedicated
//! connection for each upgrade.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request, Uri, Version, header};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::dialer::{Credential, Dialer};
use super::failure::{Failure, ResponseResult};
use crate::cluster::DialError;
use crate::io::{PipeBody, Sink, Source};
use crate::telemetry::GaugeGuard;

/// The keep-alive pool. Its connections never carry the front-proxy certificate.
pub struct Http1Pool {
    dialer: Rc<Dialer>,
    /// The idle connections, with the most recently used one last.
    idle: RefCell<Vec<Rc<Connection>>>,
    returned: Notify,
    /// Limits the number of requests that are waiting for a response. Permits are granted in order of arrival.
    permits: Arc<Semaphore>,
    /// A separate limit for requests whose clients are still sending the body. Go reads a body before it rejects the
    /// request, so such a client controls how long its permit is held.
    slow_permits: Arc<Semaphore>,
    last_dial: Cell<Option<Instant>>,
}

#[derive(Debug)]
struct Connection {
    sender: RefCell<SendRequest<PipeBody>>,
    uses: Cell<u64>,
    _counted: GaugeGuard,
}

/// A connection in use. It goes back to its pool, if it has one, on drop.
#[derive(Debug)]
pub struct PooledConnection {
    connection: Rc<Connection>,
    pool: Weak<Http1Pool>,
    permit: Option<PoolPermit>,
}

/// A permit for one request to wait for a response.
#[derive(Debug)]
struct PoolPermit {
    permit: OwnedSemaphorePermit,
    /// Whether the client is still sending the body, and so controls how long the wait lasts.
    slow: bool,
}

/// Runs `request`, and releases `permit` when the request ends or after a second, whichever comes first. The permits
/// limit a flood of requests that an apiserver rejects immediately. A request that waits longer, for example on etcd,
/// must not block other callers.
pub async fn hold_permit_briefly<T>(permit: impl Sized, request: impl Future<Output = T>) -> T {
    let mut request = pin!(request);
    let finished = timeout(MAX_PERMIT_HOLD, &mut request).await;
    drop(permit);
    match finished {
        Ok(outcome) => outcome,
        Err(_) => request.await,
    }
}

/// Opens a connection that is never reused, whatever the response. Bytes that a client sends after a refused upgrade
/// must never reach a backend as a request.
pub async fn single_use(dialer: &Dialer, credential: Credential) -> Result<Box<PooledConnection>, DialError> {
    Ok(Box::new(PooledConnection {
        connection: connect(dialer, credential).await?,
        pool: Weak::new(),
        permit: None,
    }))
}

impl Http1Pool {
    pub fn new(dialer: Rc<Dialer>) -> Rc<Self> {
        let [permits, slow_permits] =
            [MAX_AWAITING, MAX_AWAITING / 4].map(|count| Arc::new(Semaphore::new(count)));
        Rc::new(Self {
            dialer,
            idle: RefCell::default(),
            returned: Notify::new(),
            permits,
            slow_permits,
            last_dial: Cell::default(),
        })
    }

    /// Takes an idle connection or opens a new one. A burst of requests mostly waits for the existing connections,
    /// because these requests are quicker than a handshake.
    pub async fn checkout(self: &Rc<Self>, slow: bool) -> Result<Box<PooledConnection>, DialError> {
        let permit = self.acquire(slow).await?;
        let since = Instant::now();
        let connection = loop {
            let idle = self.idle.borrow_mut().pop();
            match idle {
                Some(connection) if connection.sender.borrow().is_ready() => break connection,
                Some(_closed) => {}
                None if self.should_dial(since) => {
                    self.last_dial.set(Some(Instant::now()));
                    break connect(&self.dialer, Credential::None).await?;
                }
                None => drop(timeout(DIAL_GAP, self.returned.notified()).await),
            }
        };
        connection.uses.update(|uses| uses + 1);
        Ok(Box::new(PooledConnection { connection, pool: Rc::downgrade(self), permit }))
    }

    /// Opens a connection for an upgrade. It needs a permit like any other request, or a client could bypass the queue
    /// by asking for an upgrade.
    pub async fn single_use(&self, slow: bool) -> Result<Box<PooledConnection>, DialError> {
        let permit = self.acquire(slow).await?;
        let mut pooled = single_use(&self.dialer, Credential::None).await?;
        pooled.permit = permit;
        Ok(pooled)
    }

    async fn acquire(&self, slow: bool) -> Result<Option<PoolPermit>, DialError> {
        let permits = if slow { &self.slow_permits } else { &self.permits };
        timeout(QUEUE_TIMEOUT, permits.clone().acquire_owned())
            .await
            .map(|permit| permit.ok().map(|permit| PoolPermit { permit, slow }))
            .map_err(|_| DialError::QueueTimeout)
    }

    pub fn close_idle(&self) {
        self.idle.take();
    }

    fn should_dial(&self, waiting_since: Instant) -> bool {
        let is_only_request = self.permits.available_permits() >= MAX_AWAITING - 1;
        let is_due = self.last_dial.get().is_none_or(|at| at.elapsed() >= DIAL_GAP);
        is_only_request || (is_due && waiting_since.elapsed() >= DIAL_GAP)
    }
}

async fn connect(dialer: &Dialer, credential: Credential) -> Result<Rc<Connection>, DialError> {
    let handshake = async |stream| {
        let mut builder = Builder::new();
        let handshake =
            builder.title_case_headers(true).max_headers(MAX_HEADERS).handshake(TokioIo::new(stream));
        handshake.await.map_err(|error| DialError::Broken(error.to_string()))
    };
    let (sender, driver) = dialer.connect(credential, |tls| &tls.http1, handshake).await?;
    // This task ends when the sender and the last body are dropped, or when the connection is upgraded.
    tokio::task::spawn_local(driver.with_upgrades());
    let _counted = GaugeGuard::new(&dialer.backend.metrics.connections);
    Ok(Rc::new(Connection { sender: RefCell::new(sender), uses: Cell::new(0), _counted }))
}

impl PooledConnection {
    /// Waits until the connection has finished its exchange. Returns false if it has closed.
    pub async fn until_reusable(&self) -> bool {
        std::future::poll_fn(|cx| self.connection.sender.borrow_mut().poll_ready(cx)).await.is_ok()
    }

    pub fn send(
        &mut self,
        request: Request<()>,
        without_body: bool,
    ) -> (impl Future<Output = ResponseResult> + use<>, Option<Sink>) {
        let (sink, body) = (!without_body).then(Sink::http1).unzip();
        let response = self
            .connection
            .sender
            .borrow_mut()
            .try_send_request(origin_form(request, body.unwrap_or_default()));
        // The permit is released by the time the response head arrives, so a long body does not block the next caller.
        let permit = self.permit.take();
        let response = async move {
            let answer = match permit {
                Some(PoolPermit { permit, slow: false }) => hold_permit_briefly(permit, response).await,
                _held_until_the_answer => response.await,
            };
            answer.map(|response| response.map(Source::Http1)).map_err(|mut error| {
                match error.take_message() {
                    Some(_unsent) => Failure::Refused,
                    None => Failure::Lost,
                }
            })
        };
        (response, sink)
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if self.pool.strong_count() > 0 {
            tokio::task::spawn_local(return_to_pool(self.connection.clone(), self.pool.clone()));
        }
    }
}

/// Returns a connection to the pool once it has finished its exchange, and closes it if it then stays idle.
async fn return_to_pool(connection: Rc<Connection>, pool: Weak<Http1Pool>) {
    let finished = std::future::poll_fn(|cx| connection.sender.borrow_mut().poll_ready(cx));
    let (Ok(Ok(())), Some(owner)) = (timeout(Duration::from_secs(1), finished).await, pool.upgrade()) else {
        return;
    };
    owner.idle.borrow_mut().push(connection.clone());
    owner.returned.notify_one();
    let (uses, resting) = (connection.uses.get(), Rc::downgrade(&connection));
    drop((owner, connection));

    for (pause, keep_last) in [(SPARE_IDLE_TIMEOUT, true), (LAST_IDLE_TIMEOUT, false)] {
        sleep(pause).await;
        let (Some(connection), Some(pool)) =
            (resting.upgrade().filter(|c| c.uses.get() == uses), pool.upgrade())
        else {
            return;
        };
        let mut idle = pool.idle.borrow_mut();
        if idle.len() > 1 || !keep_last {
            idle.retain(|other| !Rc::ptr_eq(other, &connection));
        }
    }
}

fn origin_form(request: Request<()>, body: PipeBody) -> Request<PipeBody> {
    let (mut head, ()) = request.into_parts();
    let uri = std::mem::take(&mut head.uri).into_parts();
    if let Some(host) = uri.authority.and_then(|authority| HeaderValue::from_str(authority.as_str()).ok()) {
        head.headers.insert(header::HOST, host);
    }
    (head.uri, head.version) = (uri.path_and_query.map(Uri::from).unwrap_or_default(), Version::HTTP_11);
    Request::from_parts(head, body)
}

const MAX_AWAITING: usize = 32;
const MAX_PERMIT_HOLD: Duration = Duration::from_secs(1);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADERS: usize = 1000;
/// A caller waits this long for a busy connection before it dials. The pool grows by at most one connection in this
/// time.
const DIAL_GAP: Duration = Duration::from_millis(100);
const SPARE_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// The idle timeout of the pool's last connection. It is well below the apiserver's 90 s, so that a request never races
/// with the apiserver closing the connection.
const LAST_IDLE_TIMEOUT: Duration = Duration::from_secs(20);
