//! Sends a watch's first request, and hands a successful one over to the watch relay.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::dispatcher::Dispatcher;
use super::forward::relay_response;
use crate::callers::Role;
use crate::downstream::{Call, Refusal, Responder, Stage, Stop};
use crate::io::Upload;
use crate::kube::watch::{Start, WatchRequest};
use crate::limits::{CountGuard, Counter};
use crate::upstream::{BackendResponse, hold_permit_briefly};
use crate::watch::{OpenedWatch, Watches, relay_watch};

pub struct WatchOpener {
    dispatcher: Rc<Dispatcher>,
    watches: Rc<Watches>,
    /// The watches that await their first response.
    starting: Counter,
    storm_permits: Semaphore,
}

impl WatchOpener {
    pub fn new(dispatcher: Rc<Dispatcher>, watches: Rc<Watches>) -> Rc<Self> {
        Rc::new(Self {
            dispatcher,
            watches,
            starting: Counter::default(),
            storm_permits: Semaphore::new(MAX_STARTING_IN_STORM),
        })
    }

    /// Starts a watch. While it starts, a watch takes three times its usual memory, and a Priority and Fairness seat in
    /// the apiserver. So a watch may have to wait when a whole cluster connects at once.
    pub fn start(self: &Rc<Self>, call: Call, responder: Responder) {
        let is_storm = call.client.worker.arrival_queue.is_backed_up()
            || self.storm_permits.available_permits() == 0
            || self.starting.get() >= MAX_STARTING_IN_STORM;
        let role = || call.account.principal().user().map(|user| user.role(&[]));
        match is_storm && yields_in_storm(role(), call.client.connected_at.elapsed()) {
            true => self.start_in_turn(call, responder),
            false => self.start_paced(call, responder),
        }
    }

    /// The watch waits for all nodes' earlier watches, and for the clients that have yet to shake hands.
    fn start_in_turn(self: &Rc<Self>, mut call: Call, mut responder: Responder) {
        call.head.detach(&call.client);
        let (opener, since) = (self.clone(), Instant::now());
        spawn_local(async move {
            let wait = async {
                let permit = storm_permit(&opener.storm_permits, since).await;
                Box::pin(call.client.worker.arrival_queue.wait_for_watch_turn(since)).await;
                Ok(permit)
            };
            let waited = responder.unless_client_gone(pin!(wait)).await;
            let Ok(permit) = waited else { return responder.stop(&call, Stop::ClientGone) };
            let open = Box::pin(opener.clone().open(call, responder, (opener.starting.increment(), None)));
            Box::pin(hold_permit_briefly(permit, open)).await;
        });
    }

    /// The watch waits only for other watches of the same client, and only if very many are starting.
    fn start_paced(self: &Rc<Self>, mut call: Call, mut responder: Responder) {
        let opener = self.clone();
        if self.starting.get() < MAX_UNPACED {
            spawn_local(Box::pin(opener.open(call, responder, (self.starting.increment(), None))));
            return;
        }
        call.head.detach(&call.client);
        spawn_local(async move {
            let client = call.client.clone();
            let waited = responder
                .unless_client_gone(pin!(timeout(MAX_WAIT, client.watch_start_permits.acquire()).map(Ok)))
                .await;
            let Ok(permit) = waited else { return responder.stop(&call, Stop::ClientGone) };
            let guards = (opener.starting.increment(), permit.ok().and_then(Result::ok));
            Box::pin(opener.open(call, responder, guards)).await;
        });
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

/// A watch that has waited very long starts without a permit. Slow apiservers make each watch hold its permit for a whole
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
