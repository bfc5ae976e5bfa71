//! Finds out whether the apiserver at the other end of one connection treats a header as an identity header.
//!
//! An apiserver trusts whichever headers its `--requestheader-*` flags name, and the list that it publishes can
//! be late, stale or missing. So a header that clients do not usually send is first tried on the gateway's own
//! user, with a SelfSubjectReview. The result holds for that connection alone, because the next connection
//! may reach another process with other flags.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Request};
use tokio::time::{Instant, timeout};

use super::assertion::AssertedRequest;
use super::probe_connection::{ProbeConnection, probe_request};
use super::user::User;
use crate::kube::review;
use crate::limits::TokenBucket;

/// The results of the header probes on one connection.
#[derive(Debug, Default)]
pub struct ProbedHeaders {
    effects: RefCell<Effects>,
    /// This lock is held during a probe, so that a burst of requests with the same header needs only one probe.
    probing: tokio::sync::Mutex<()>,
}

type Effects = HashMap<HeaderName, Effect>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    None,
    ChangesIdentity,
}

/// Sends one worker's header probes to one backend, and limits their rate.
pub struct HeaderProber {
    budget: RefCell<TokenBucket>,
    /// The end of the pause that follows a failed probe. Until then, requests are sent without their unprobed headers,
    /// so that they do not each wait for another probe to fail.
    paused_until: Cell<Option<Instant>>,
}

/// A request that is ready to be sent. It must use `connection`, or may use any connection if that is `None`.
pub struct ProbedRequest<C> {
    pub connection: Option<C>,
    pub request: Request<()>,
    pub dropped_headers: usize,
}

impl HeaderProber {
    pub fn new(now: Instant) -> Self {
        Self { budget: RefCell::new(TokenBucket::new(BURST, PER_SECOND, now)), paused_until: Cell::new(None) }
    }

    /// Restores those withheld headers of `request` that are harmless on `connection`, and probes them first if
    /// necessary. `probed` holds the connection's earlier results. If a probe fails, `connection` is not returned, and
    /// none of the withheld headers is restored.
    pub async fn restore_headers<C: ProbeConnection>(
        &self,
        connection: C,
        probed: &ProbedHeaders,
        request: AssertedRequest,
    ) -> ProbedRequest<C> {
        let (connection, effects) = self.effects(connection, probed, &request).await.unzip();
        let is_harmless =
            |name: &HeaderName| effects.as_ref().and_then(|all| all.get(name)) == Some(&Effect::None);
        let dropped_headers = request.withheld().filter(|name| !is_harmless(name)).count();
        ProbedRequest { connection, request: request.into_request_with(is_harmless), dropped_headers }
    }

    async fn effects<C: ProbeConnection>(
        &self,
        connection: C,
        probed: &ProbedHeaders,
        request: &AssertedRequest,
    ) -> Option<(C, Effects)> {
        let names =
            || request.withheld().filter(|name| name.as_str().len() <= MAX_NAME_LENGTH).take(MAX_NAMES);
        let (mut effects, unknown) = probed.look_up(names());
        if unknown.is_empty() {
            return Some((connection, effects));
        }
        let Ok(_alone) = timeout(PROBE_TIMEOUT, probed.probing.lock()).await else {
            return Some((connection, effects));
        };
        let (learned_meanwhile, unknown) = probed.look_up(unknown.iter());
        effects.extend(learned_meanwhile);
        if unknown.is_empty() || !self.may_probe(Instant::now()) {
            return Some((connection, effects));
        }
        let Ok(Some((connection, found))) = timeout(PROBE_TIMEOUT, probe(connection, request, unknown)).await
        else {
            self.paused_until.set(Some(Instant::now() + PAUSE_AFTER_FAILURE));
            return None;
        };
        probed.remember(&found);
        effects.extend(found);
        Some((connection, effects))
    }

    fn may_probe(&self, now: Instant) -> bool {
        self.paused_until.get().is_none_or(|until| now >= until) && self.budget.borrow_mut().take(now)
    }
}

impl ProbedHeaders {
    /// Returns the effects that are known, and the names that have yet to be probed.
    fn look_up<'a>(&self, names: impl Iterator<Item = &'a HeaderName>) -> (Effects, Vec<HeaderName>) {
        let (effects, mut known, mut unknown) = (self.effects.borrow(), Effects::new(), Vec::new());
        for name in names {
            match effects.get(name) {
                Some(effect) => drop(known.insert(name.clone(), *effect)),
                None => unknown.push(name.clone()),
            }
        }
        (known, unknown)
    }

    /// Caches a probe's results. A full cache is cleared, so names that a client has made up cannot keep other names
    /// out permanently.
    fn remember(&self, found: &Effects) {
        let mut effects = self.effects.borrow_mut();
        if found.len() > MAX_REMEMBERED / 4 {
            return;
        } else if effects.len() + found.len() > MAX_REMEMBERED {
            effects.clear();
        }
        // A name that came from a client is a slice of that client's read buffer, and would keep it alive.
        let copies = found.iter().filter_map(|(name, effect)| Some((name.as_str().parse().ok()?, *effect)));
        effects.extend(copies);
    }
}

/// Sends SelfSubjectReviews with a distinct marker value in each header, and looks for the markers in the response. The
/// apiserver uses only the first username header that it finds, which can hide others. So the review is repeated
/// without the trusted headers, and only a response with no marker proves the remaining ones harmless.
async fn probe<C: ProbeConnection>(
    mut connection: C,
    request: &AssertedRequest,
    mut names: Vec<HeaderName>,
) -> Option<(C, Effects)> {
    let marker = |index: usize| format!("evenkeel-marker-{index}-end");
    let mut effects = Effects::new();
    while !names.is_empty() {
        let markers = (0..names.len()).map(|index| HeaderValue::try_from(marker(index)).ok());
        let marked = names.iter().cloned().zip(markers.collect::<Option<Vec<_>>>()?);
        let review = request.header_probe(probe_request(Method::POST, review::PATH), marked)?;
        let response;
        (connection, response) = connection.send(review, review::BODY).await.ok()?;
        let is_the_gateway = review::user_info(response.body())?.username == User::GATEWAY_NAME;
        // The whole answer is searched, because a later release may add fields to an identity.
        let answer = String::from_utf8_lossy(response.body());

        let (trusted, rest): (Vec<_>, Vec<_>) =
            names.into_iter().enumerate().partition(|(index, _)| answer.contains(&marker(*index)));
        names = rest.into_iter().map(|(_, name)| name).collect();
        if trusted.is_empty() && !is_the_gateway {
            // The backend has ignored all identity headers this time, so the response proves nothing about these ones.
            return None;
        } else if trusted.is_empty() {
            effects.extend(names.drain(..).map(|name| (name, Effect::None)));
        }
        effects.extend(trusted.into_iter().map(|(_, name)| (name, Effect::ChangesIdentity)));
    }
    Some((connection, effects))
}

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// The burst size of the probe rate limit. Every new connection, and so every exec, needs its own probe if its request
/// has an unusual header.
const BURST: u32 = 200;
const PER_SECOND: u32 = 50;
/// A request's unusual headers beyond this number are dropped, and so are those with names over `MAX_NAME_LENGTH`.
const MAX_NAMES: usize = 1024;
const MAX_NAME_LENGTH: usize = 128;
const MAX_REMEMBERED: usize = 128;
