//! Keeps this gateway's orders in step with the shared ones, answers the other gateways' questions, and asks its own.
//!
//! Gateways need no route to one another for this, and open no further port.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::config_maps::{self, GatewayRecord, Message, SharedObjects, Stored};
use crate::clock::unix_now;
use crate::cluster::{ApiClient, ApiError, ClusterSnapshot};
use crate::overrides::Overrides;

pub struct Sharing {
    /// It is random, so that a new process is not mistaken for the one that it replaces.
    id: String,
    /// The name that operators see.
    pub name: String,
    snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    overrides: Rc<Overrides>,
    /// When this gateway last wrote its record.
    announced_at: Cell<Option<Instant>>,
    /// An operator's command cuts the pause after a failed round short.
    retry_now: Notify,
    /// The questions that this gateway has answered, and when it first saw each.
    answered: RefCell<HashMap<String, Instant>>,
}

/// Another gateway's name, and its answer if it has given one in time.
pub type PeerAnswer = (String, Option<Value>);

impl Sharing {
    pub fn new(
        name: String,
        snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
        overrides: Rc<Overrides>,
    ) -> Rc<Self> {
        Rc::new(Self {
            id: format!("{:016x}", fastrand::u64(..)),
            name,
            snapshot,
            overrides,
            announced_at: Cell::new(None),
            retry_now: Notify::new(),
            answered: RefCell::default(),
        })
    }

    /// Fetches the orders before the gateway serves, so that a restart lets no blocked caller in.
    pub async fn catch_up(&self) {
        if self.is_enabled() {
            let _ = timeout(START_TIMEOUT, self.exchange_orders(&mut self.api())).await;
        }
    }

    pub async fn keep_sharing(&self, answer: impl AsyncFn(Value) -> Option<Value>) -> Infallible {
        let (mut api, mut snapshot, mut orders) =
            (self.api(), self.snapshot.clone(), self.overrides.subscribe());
        let (mut failures, mut was_working) = (0, false);
        loop {
            snapshot.mark_unchanged();
            orders.mark_unchanged();
            if !self.is_enabled() {
                self.leave().await;
                let _ = snapshot.changed().await;
                continue;
            }
            let outcome = match self.round(&mut api, &answer).await {
                Err(error) => Err(error),
                Ok(version) => {
                    if !std::mem::replace(&mut was_working, true) {
                        tracing::info!(
                            cluster = api.config().name(),
                            name = self.name.as_str(),
                            "sharing blocks and drains with the other gateways"
                        );
                    }
                    let changed = config_maps::until_changed(&mut api, &version, RENEW_INTERVAL.as_secs());
                    // The watch is left at any change of health, because an apiserver that stops would wait for it.
                    tokio::select! {
                        changed = timeout(RENEW_INTERVAL + CALL_TIMEOUT, changed) => changed.unwrap_or(Ok(())),
                        _ = snapshot.changed() => Ok(()),
                        _ = orders.changed() => Ok(()),
                    }
                }
            };
            // A cluster without the RBAC objects is the usual case, and no cause for a warning.
            if was_working || matches!(outcome, Err(ApiError::Rejected(_))) {
                api.log_outcome(outcome.as_ref().err());
            }
            failures = if outcome.is_ok() { 0 } else { (failures + 1).min(10) };
            let pause = match outcome {
                Ok(()) | Err(ApiError::Conflict) => MIN_GAP,
                Err(ApiError::Unanswered(_)) => RETRY_PAUSE,
                Err(_) => (RETRY_PAUSE * (1 << failures) / 2).min(MAX_RETRY_PAUSE),
            };
            let _ = timeout(pause, self.retry_now.notified()).await;
        }
    }

    /// Shares this gateway's orders, and then asks all other gateways. Each has taken those orders up before it answers.
    /// The error says why none could be asked.
    pub async fn ask(self: &Rc<Self>, question: Value) -> Result<Vec<PeerAnswer>, String> {
        if !self.is_enabled() {
            let is_off = !self.snapshot.borrow().config.replicas.share;
            return Err(
                if is_off { "replicas.share is off" } else { "it has no credential for the API" }.into()
            );
        }
        // The task goes on if the operator leaves, so that it deletes its question.
        let sharing = self.clone();
        let asking = spawn_local(async move { sharing.ask_and_tidy(question).await });
        asking.await.map_err(|error| error.to_string())?.map_err(|error| match error {
            ApiError::NotSetUp(_) => {
                "the gateways may not share through the API; apply deploy/rbac.yaml".into()
            }
            ApiError::Unanswered(why) => format!("the API does not answer ({why})"),
            error => error.to_string(),
        })
    }

    /// Removes what this gateway has written about itself. If that fails, the others do it later.
    pub async fn leave(&self) {
        if self.announced_at.take().is_some() {
            let _ = timeout(LEAVE_TIMEOUT, config_maps::delete_all_of(&mut self.api(), &self.id)).await;
        }
    }

    /// Returns the version that has been acted on.
    async fn round(
        &self,
        api: &mut ApiClient,
        answer: impl AsyncFn(Value) -> Option<Value>,
    ) -> Result<String, ApiError> {
        let objects = self.exchange_orders(api).await?;
        let is_listed = objects.gateways.iter().any(|gateway| gateway.author == self.id);
        if !is_listed || self.announced_at.get().is_none_or(|at| at.elapsed() >= RENEW_INTERVAL) {
            self.announced_at.set(Some(Instant::now()));
            config_maps::write_record(
                api,
                &self.id,
                GatewayRecord { name: self.name.clone(), renewed_at: unix_now() },
            )
            .await?;
        }
        let is_new = |question: &&Stored<Message>| {
            question.author != self.id && !self.answered.borrow().contains_key(&question.name)
        };
        for question in objects.questions.iter().filter(is_new).take(MAX_QUESTIONS) {
            self.answered.borrow_mut().insert(question.name.clone(), Instant::now());
            if let Some(body) = answer(question.contents.body.clone()).await {
                let message = Message { from: self.name.clone(), body };
                config_maps::write_answer(api, &self.id, &question.name, message).await?;
            }
        }
        self.tidy(api, &objects).await?;
        Ok(objects.version)
    }

    async fn exchange_orders(&self, api: &mut ApiClient) -> Result<SharedObjects, ApiError> {
        let objects = config_maps::read_shared(api).await?;
        let mut shared = objects.orders.clone().map_err(|why| {
            ApiError::Rejected(format!(
                "the ConfigMap evenkeel/overrides cannot be read: {why}; delete it, or upgrade"
            ))
        })?;
        shared.drop_implausible(unix_now());
        self.overrides.merge(&shared);
        if shared.merge(&self.overrides.subscribe().borrow(), unix_now()) {
            shared.forget_old(unix_now());
            config_maps::write_orders(api, &shared, &objects.orders_version).await?;
        }
        Ok(objects)
    }

    /// Deletes the answers to questions that are gone, and what dead gateways have left.
    async fn tidy(&self, api: &mut ApiClient, objects: &SharedObjects) -> Result<(), ApiError> {
        let answered = self.answered.borrow().clone();
        for (question, seen_at) in answered {
            let is_open = objects.questions.iter().any(|open| open.name == question);
            if is_open && seen_at.elapsed() >= RENEW_INTERVAL {
                config_maps::delete(api, &question).await?;
            } else if !is_open {
                config_maps::delete(api, &config_maps::answer_name(&self.id, &question)).await?;
                self.answered.borrow_mut().remove(&question);
            }
        }
        let is_dead =
            |gateway: &&Stored<GatewayRecord>| gateway.author != self.id && age(gateway) > DEAD_AFTER;
        match objects.gateways.iter().find(is_dead) {
            Some(dead) => config_maps::delete_all_of(api, &dead.author).await,
            None => Ok(()),
        }
    }

    async fn ask_and_tidy(&self, question: Value) -> Result<Vec<PeerAnswer>, ApiError> {
        let (mut api, deadline) = (self.api(), Instant::now() + ASK_TIMEOUT);
        let too_slow = |_| ApiError::Unanswered("it took too long".into());
        let exchange = async {
            loop {
                match self.exchange_orders(&mut api).await {
                    Err(ApiError::Conflict) => {}
                    outcome => break outcome,
                }
            }
        };
        let objects = timeout_at(deadline, exchange).await.map_err(too_slow)??;
        if self.announced_at.get().is_none() {
            self.retry_now.notify_one();
        }
        let others: Vec<_> = objects.gateways.iter().filter(|gateway| gateway.author != self.id).collect();
        if others.is_empty() {
            return Ok(Vec::new());
        }
        let name = format!("question-{:016x}", fastrand::u64(..));
        let message = Message { from: self.name.clone(), body: question };
        timeout_at(deadline, config_maps::write_question(&mut api, &self.id, &name, message))
            .await
            .map_err(too_slow)??;

        let mut answers = Vec::new();
        let collect = async {
            for pause in (1..).map(|round| MIN_GAP * round) {
                sleep(pause).await;
                if let Ok(listed) = config_maps::read_answers(&mut api, &name).await {
                    answers = listed;
                }
                if missing(&self.name, &others, &answers).is_empty() {
                    break;
                }
            }
        };
        let _ = timeout_at(deadline.min(Instant::now() + ANSWER_TIMEOUT), collect).await;
        spawn_local(async move { config_maps::delete(&mut api, &name).await });
        let silent = missing(&self.name, &others, &answers).into_iter().map(|name| (name.to_owned(), None));
        let mut all: Vec<_> = silent.collect();
        all.extend(answers.into_iter().map(|answer| (answer.contents.from, Some(answer.contents.body))));
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }

    fn is_enabled(&self) -> bool {
        let snapshot = self.snapshot.borrow();
        snapshot.config.replicas.share && snapshot.pki.assertion_method.is_some()
    }

    fn api(&self) -> ApiClient {
        ApiClient::new(self.snapshot.clone()).with_timeout(CALL_TIMEOUT)
    }
}

/// Returns the gateways whose answers are due. A gateway that has crashed and restarted is listed twice under its name.
fn missing<'a>(
    own_name: &str,
    others: &[&'a Stored<GatewayRecord>],
    answers: &[Stored<Message>],
) -> HashSet<&'a str> {
    let has_answered =
        |name: &str| name == own_name || answers.iter().any(|answer| answer.contents.from == name);
    let alive = others.iter().filter(|gateway| age(gateway) <= EXPECTED_FOR);
    alive.map(|gateway| gateway.contents.name.as_str()).filter(|name| !has_answered(name)).collect()
}

/// This compares two hosts' clocks. It decides only whom to wait for, and a gateway that is wrongly deleted writes itself again.
fn age(gateway: &Stored<GatewayRecord>) -> Duration {
    Duration::from_secs(unix_now().saturating_sub(gateway.contents.renewed_at).max(0).unsigned_abs())
}

const RENEW_INTERVAL: Duration = Duration::from_secs(30);
const EXPECTED_FOR: Duration = Duration::from_mins(3);
const DEAD_AFTER: Duration = Duration::from_mins(15);
/// These calls matter most in an overload, when they may have to wait for a seat.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The admin listener gives a request 10 s.
const ASK_TIMEOUT: Duration = Duration::from_secs(7);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
const START_TIMEOUT: Duration = Duration::from_millis(500);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_GAP: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);
/// Further questions wait for the next round.
const MAX_QUESTIONS: usize = 16;
