//! Sends a watch's first request, and hands a successful one over to the watch relay.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::admission::Admission;
use super::dispatcher::Dispatcher;
use super::forward::relay_response;
use crate::callers::Role;
use crate::downstream::{Call, Client, Refusal, Responder, Stage};
use crate::io::Upload;
use crate::kube::request_info::RequestKind;
use crate::kube::watch::{Start, WatchRequest};
use crate::limits::{CountGuard, Counter};
use crate::upstream::BackendResponse;
use crate::watch::{OpenedWatch, Watches, relay_watch};

pub struct WatchOpener {
    admission: Rc<Admission>,
    dispatcher: Rc<Dispatcher>,
    watches: Rc<Watches>,
    /// The watches that await their first response.
    starting: Counter,
    storm_permits: Semaphore,
}

impl WatchOpener {
    pub fn new(admission: Rc<Admission>, dispatcher: Rc<Dispatcher>, watches: Rc<Watches>) -> Rc<Self> {
        Rc::new(Self {
            admission,
            dispatcher,
            watches,
            starting: Counter::default(),
            storm_permits: Semaphore::new(MAX_STARTING_IN_STORM),
        })
    }

    /// Whether the call is a watch that has to wait for its turn. While it starts, a watch takes three times its usual memory,
    /// and a Priority and Fairness seat in the apiserver. So not all can start at once when a whole cluster connects.
    pub fn must_yield(&self, call: &Call) -> bool {
        let is_storm = || {
            call.client.worker.arrival_queue.is_backed_up()
                || self.storm_permits.available_permits() == 0
                || self.starting.get() >= MAX_STARTING_IN_STORM
        };
        let role = || call.account.principal().user().map(|user| user.role(&[]));
        call.info.kind == RequestKind::Watch
            && is_storm()
            && yields_in_storm(role(), call.client.connected_at.elapsed())
    }

    /// Waits for all nodes' earlier watches, and for the clients that have yet to shake hands.
    pub async fn wait_for_turn(&self, client: &Client) -> Option<SemaphorePermit<'_>> {
        let since = Instant::now();
        let permit = storm_permit(&self.storm_permits, since).await;
        Box::pin(client.worker.arrival_queue.wait_for_watch_turn(since)).await;
        permit
    }

    pub fn start(self: &Rc<Self>, call: Call, responder: Responder) {
        // The watch is counted at once, because all of a connection's requests are read before any of their tasks runs.
        match self.start_unpaced() {
            Some(starting) => spawn_local(Box::pin(self.clone().open(call, responder, (starting, None)))),
            None => spawn_local(self.clone().open_paced(call, responder)),
        };
    }

    fn start_unpaced(&self) -> Option<CountGuard> {
        (self.starting.get() < MAX_UNPACED).then(|| self.starting.increment())
    }

    /// The watch waits only for other watches of the same client, and only if very many are starting.
    #[expect(clippy::manual_async_fn, reason = "an async fn would hold room for its arguments twice")]
    pub fn open_paced(self: Rc<Self>, mut call: Call, mut responder: Responder) -> impl Future<Output = ()> {
        async move {
            let client = call.client.clone();
            let starting = match self.start_unpaced() {
                Some(starting) => (starting, None),
                None => {
                    call.head.detach(&client);
                    responder.meter().stop_clock(Instant::now());
                    let waited =
                        responder.unless_client_gone(pin!(self.wait_for_own_watches(&client, &call))).await;
                    match waited {
                        Ok(permit) => {
                            responder.meter().resume_clock(Instant::now());
                            (self.starting.increment(), permit)
                        }
                        Err(stop) => return responder.stop(&call, stop),
                    }
                }
            };
            Box::pin(self.open(call, responder, starting)).await;
        }
    }

    async fn wait_for_own_watches<'a>(
        &self,
        client: &'a Client,
        call: &Call,
    ) -> Result<Option<SemaphorePermit<'a>>, Refusal> {
        let blocks = self.admission.blocks();
        let permit = timeout(MAX_WAIT, client.watch_start_permits.acquire()).await;
        Box::pin(self.admission.apply_changes_since(&blocks, call)).await?;
        Ok(permit.ok().and_then(Result::ok))
    }

    /// `starting` is held until the head of the response has arrived.
    async fn open(
        self: Rc<Self>,
        call: Call,
        mut responder: Responder,
        starting: (CountGuard, Option<SemaphorePermit<'_>>),
    ) {
        if call.client.worker.stage() >= Stage::RefusingWatches {
            return responder.refuse(&call.client, &call.info, &Refusal::Draining);
        }
        let (request, started) = (WatchRequest::parse(&call.head.uri, &call.head.headers), Instant::now());
        let with_bookmarks = request.first_target(&call.head.uri).and_then(|target| call.head.get(&target));
        let first = || with_bookmarks.clone().unwrap_or_else(|| call.head.request());
        let cursor = if let Start::After(version) = request.start { Some(version) } else { None };
        let sent = responder
            .unless_client_gone(pin!(self.dispatcher.dispatch(&call, first, cursor, &mut Upload::none())))
            .await;
        drop(starting);
        let mut response = match sent {
            Ok(response) => response,
            Err(stop) => return responder.stop(&call, stop),
        };
        let Some(body) = response.rest.take_if(|_| response.head.status == StatusCode::OK) else {
            return relay_response(&call, response, Upload::none(), responder).await;
        };
        let opened = OpenedWatch {
            call,
            request,
            started,
            response: BackendResponse { head: response.head, body },
            in_flight: response.in_flight,
            added_bookmarks: with_bookmarks.is_some(),
            shared_events: None,
        };
        relay_watch(self.watches.clone(), opened, responder);
    }
}

/// A watch that has waited very long goes on without a permit. Slow apiservers make each watch hold its permit for a whole
/// second, and the last of a large cluster's watches would otherwise wait for minutes.
async fn storm_permit(permits: &Semaphore, since: Instant) -> Option<SemaphorePermit<'_>> {
    permits.acquire().await.ok().filter(|_| since.elapsed() < MAX_WAIT_IN_STORM)
}

/// A storm must delay neither the control plane's watches, nor a person's, nor those that a connected node renews.
fn yields_in_storm(role: Option<Role>, connected_for: Duration) -> bool {
    role == Some(Role::Node) && connected_for < NEW_FOR
}

/// A kubelet opens its watches within this time after it has connected.
const NEW_FOR: Duration = Duration::from_secs(20);
/// This many watches of new nodes start at a time on one worker. It leaves room for other clients below `MAX_UNPACED`.
const MAX_STARTING_IN_STORM: usize = 512;
const MAX_WAIT_IN_STORM: Duration = Duration::from_secs(60);
/// Watches start without waiting until this many are starting on one worker, which happens only in a reconnect storm.
const MAX_UNPACED: usize = 1000;
/// This bounds the wait of a client whose earlier watches hang, as on an aggregated server that is down. A watch's
/// timeout counts from the end of the wait, as it does after a wait for Priority and Fairness.
const MAX_WAIT: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::hold_permit_briefly;

    #[tokio::test(start_paused = true)]
    async fn behind_slow_apiservers_no_watch_waits_much_longer_than_a_minute() {
        let (permits, since) = (Semaphore::new(1), Instant::now());
        let start = async |_| {
            let (permit, waited) = (storm_permit(&permits, since).await, since.elapsed());
            hold_permit_briefly(permit, tokio::time::sleep(Duration::from_secs(5))).await;
            waited.as_secs()
        };
        let waits = futures_util::future::join_all((0..100).map(start)).await;
        assert_eq!(waits, (0..100).map(|place| place.min(60)).collect::<Vec<_>>());
    }

    #[test]
    fn only_a_node_that_has_just_connected_yields_in_a_storm() {
        for (role, seconds, expected) in [
            (Some(Role::Node), 19, true),
            (Some(Role::Node), 20, false),
            (Some(Role::ControlPlane), 0, false),
            (Some(Role::Administrator), 0, false),
            (Some(Role::Other), 0, false),
            (None, 0, false),
        ] {
            assert_eq!(yields_in_storm(role, Duration::from_secs(seconds)), expected, "{role:?} {seconds}");
        }
    }
}
