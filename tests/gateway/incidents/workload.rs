//! Runs the clients of one proxy, and records their results.

use std::fmt;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lab::client::{Client, Dial};
use lab::control_plane::TOKEN;
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::rig::{CONFIG_MAPS, named};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A read with `resourceVersion=0`, which needs no etcd.
    CachedRead,
    Write,
    /// A change that is written straight to an apiserver, and has to reach an open watch.
    Event,
}

/// The clients of one proxy. Half have a certificate and half a token, and each has a connection of its own.
pub struct Workload {
    clients: Vec<Client>,
    /// The name of the ConfigMap that the clients read and write.
    name: String,
}

#[derive(Default)]
pub struct Tally {
    pub served: usize,
    pub failures: Vec<String>,
    harmed_clients: usize,
    pub longest_wait: Duration,
}

/// How long the work took, or why it failed.
type Outcome = Result<Duration, String>;

impl Workload {
    pub async fn connect(admin: Dial) -> Self {
        let by_token = Dial { credential: None, ..admin.clone() }.token(TOKEN);
        let clients: Vec<_> = [admin, by_token].into_iter().cycle().take(CLIENTS).map(Dial::client).collect();
        let name = format!("front-{}", clients[0].address().port());
        for name in [name.clone(), format!("{name}-watched")] {
            clients[0].create(CONFIG_MAPS, &named(&name)).await;
        }
        let workload = Self { clients, name };
        // Every connection is open, and every apiserver's cache has the object, before the fault.
        for client in workload.clients.iter().flat_map(|client| [client; 2]) {
            lab::until("it is cached", async || workload.request(client, Work::CachedRead, 0).await.is_ok())
                .await;
        }
        workload
    }

    /// Each client starts each kind of work in every round, whether or not its earlier work is done.
    pub async fn run(&self, work: &[Work], direct: &Client) -> Tally {
        let start = Instant::now();
        let requests = join_all(self.clients.iter().map(|client| {
            let kinds = work.iter().filter(|kind| **kind != Work::Event);
            join_all(kinds.flat_map(|kind| (0..ROUNDS).map(move |round| (*kind, round))).map(
                async |(kind, round)| {
                    sleep_until(start + ROUND * round).await;
                    self.request(client, kind, round).await
                },
            ))
        }));
        let events = async {
            if work.contains(&Work::Event) {
                self.events(direct, start).await
            } else {
                vec![Vec::new(); CLIENTS]
            }
        };
        let (requests, events) = tokio::join!(requests, events);
        let mut tally = Tally::default();
        for (requests, events) in requests.into_iter().zip(events) {
            tally.add_client([requests, events].concat());
        }
        tally
    }

    async fn request(&self, client: &Client, kind: Work, round: u32) -> Outcome {
        let call = match kind {
            Work::Write => change(client, &self.name, round),
            _ => client.call("GET", &format!("{CONFIG_MAPS}/{}?resourceVersion=0", self.name)),
        };
        let asked = Instant::now();
        match timeout(DEADLINE, call.try_reply()).await {
            Ok(Ok(reply)) if reply.status == 200 => Ok(asked.elapsed()),
            Ok(Ok(reply)) => Err(format!("{kind:?}: {} {:.300}", reply.status, reply.text())),
            Ok(Err(cut)) => Err(format!("{kind:?}: {cut:?}")),
            Err(_) => Err(format!("{kind:?}: no answer")),
        }
    }

    /// Returns the outcome of each round's event, for each client.
    async fn events(&self, direct: &Client, start: Instant) -> Vec<Vec<Outcome>> {
        let (name, version) = (format!("{}-watched", self.name), direct.version_of(CONFIG_MAPS).await);
        let target =
            format!("{CONFIG_MAPS}?watch=1&resourceVersion={version}&fieldSelector=metadata.name={name}");
        let watch = async |client: &Client| {
            let response = client.call("GET", &target).send().await.map_err(|cut| format!("{cut:?}"))?;
            (response.status() == 200).then(|| lab::client::Watch::new(response)).ok_or("refused".to_owned())
        };
        let watches =
            try_join_all(self.clients.iter().map(watch)).await.expect("a watch could not be opened");
        let write = join_all((0..ROUNDS).map(async |round| {
            sleep_until(start + ROUND * round).await;
            change(direct, &name, round).reply().await.ok();
        }));
        let read = join_all(watches.into_iter().map(async |mut watch| {
            let mut outcomes = Vec::new();
            for due in (0..ROUNDS).map(|round| start + ROUND * round) {
                outcomes.push(match timeout_at(due + DEADLINE, watch.next()).await {
                    Ok(Ok(Some(event))) if event.kind == "MODIFIED" => Ok(due.elapsed()),
                    Ok(other) => Err(format!("Event: {other:?}")),
                    Err(_) => Err("Event: none came".into()),
                });
            }
            outcomes
        }));
        tokio::join!(write, read).1
    }
}

fn change(client: &Client, name: &str, round: u32) -> lab::client::Call {
    let patch = json!({"data": {"round": round.to_string()}}).to_string();
    client.call("PATCH", &format!("{CONFIG_MAPS}/{name}")).body("application/merge-patch+json", patch)
}

impl Tally {
    fn add_client(&mut self, outcomes: Vec<Outcome>) {
        self.harmed_clients += usize::from(outcomes.iter().any(Result::is_err));
        for outcome in outcomes {
            match outcome {
                Ok(wait) => {
                    self.served += 1;
                    self.longest_wait = self.longest_wait.max(wait);
                }
                Err(why) => self.failures.push(why),
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { served, failures, harmed_clients, longest_wait } = self;
        let (all, seconds) = (served + failures.len(), longest_wait.as_secs_f64());
        write!(
            f,
            "{served} of {all} served, {harmed_clients} of {CLIENTS} clients harmed, slowest {seconds:.1} s"
        )
    }
}

const CLIENTS: usize = 6;
const ROUNDS: u32 = 20;
const ROUND: Duration = Duration::from_millis(500);
/// How long the clients work undisturbed before the first step of the incident that is taken while they work.
pub const CALM: Duration = Duration::from_millis(1250);
/// The time limit for one piece of work. It is below the 30 s that client-go needs to find a dead connection by itself.
const DEADLINE: Duration = Duration::from_secs(28);
