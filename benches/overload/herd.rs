//! Every apiserver is killed and comes back, and 200 informers list the collection again.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lab::client::{Client, Watch};
use lab::control_plane::{Apiserver, ControlPlane};
use lab::load::quantile;
use lab::overload::fetch;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::front::{self, COLLECTION, Front, GROUP, Kind};

struct Outcome {
    control_plane_synced: f64,
    all_synced: f64,
    longest_renewal_gap: f64,
    memory: String,
}

/// The informers' back-off is random, so each row is the median of three runs.
pub async fn run() -> Vec<String> {
    println!(
        "| Behind | The control plane is in sync | All are in sync | The longest gap in a Lease | Apiservers' peak memory |"
    );
    println!("|---|---|---|---|---|");
    let mut plane = ControlPlane::prepare(2, &[]).await;
    front::start_servers(&mut plane).await;
    let kinds = [Kind::HaProxy, Kind::Unguarded, Kind::Guarded(1)];
    let mut outcomes = kinds.map(|_| Vec::new());
    for _ in 0..3 {
        for (kind, outcomes) in kinds.iter().zip(&mut outcomes) {
            outcomes.push(measure(&mut plane, *kind).await);
        }
    }
    let median = |runs: &[Outcome], figure: fn(&Outcome) -> f64| {
        quantile(&runs.iter().map(figure).collect::<Vec<_>>(), 0.5)
    };
    let longest_gap = |runs: &[Outcome]| runs.iter().map(|run| run.longest_renewal_gap).fold(0.0, f64::max);
    for (kind, runs) in kinds.iter().zip(&mut outcomes) {
        runs.sort_by(|a, b| a.all_synced.total_cmp(&b.all_synced));
        println!(
            "| {} | {:.1} s | {:.1} s ({:.1} to {:.1}) | {:.1} s | {} |",
            kind.name(),
            median(runs, |run| run.control_plane_synced),
            runs[1].all_synced,
            runs[0].all_synced,
            runs[2].all_synced,
            longest_gap(runs),
            runs[1].memory
        );
    }
    println!();
    let [haproxy, _, guarded] = &outcomes;
    let targets = [
        (guarded[1].all_synced <= haproxy[1].all_synced, "the herd is in sync later than behind HAProxy"),
        (longest_gap(guarded) < RENEW_DEADLINE, "a leader would have lost its Lease"),
    ];
    targets.into_iter().filter(|(is_met, _)| !is_met).map(|(_, miss)| miss.into()).collect()
}

/// Times count from the kill.
async fn measure(plane: &mut ControlPlane, kind: Kind) -> Outcome {
    let front = Front::start(kind, plane, &plane.addresses()).await;
    let client = |user: &str| front.dial(plane, 0, plane.pki.user(user, &[GROUP])).client();
    let controllers = vec![client("system:kube-controller-manager"); 5];
    let clients: Vec<_> =
        controllers.into_iter().chain((0..200).map(|index| client(&format!("agent-{index}")))).collect();
    let (leader, version) = (client("system:kube-scheduler"), plane.direct().version_of(COLLECTION).await);
    let target = format!("{COLLECTION}?watch=true&resourceVersion={version}");
    let watches = join_all(clients.iter().map(|client| client.call("GET", &target).watch())).await;
    let informers: Vec<_> = clients
        .into_iter()
        .zip(watches)
        .map(|(client, watch)| tokio::spawn(resync(client, watch, version)))
        .collect();
    let (renewals, mut renewed) = tokio::sync::mpsc::unbounded_channel();
    let renewing = tokio::spawn(async move {
        loop {
            if renew(&leader).await {
                renewals.send(Instant::now()).unwrap();
            }
            sleep(Duration::from_secs(2)).await;
        }
    });
    // The renewals move etcd past the watches' version, and give the guard its calm figures.
    sleep(Duration::from_secs(8)).await;

    assert!(renewed.try_recv().is_ok(), "the Lease cannot be renewed");
    plane.servers.iter_mut().for_each(Apiserver::kill);
    let killed = Instant::now();
    sleep(DOWNTIME).await;
    plane.start_servers().await;
    let synced: Vec<_> =
        join_all(informers).await.into_iter().map(|at| (at.unwrap() - killed).as_secs_f64()).collect();
    renewing.abort();
    let mut times = vec![killed];
    times.extend(
        std::iter::from_fn(|| renewed.try_recv().ok()).filter(|at| *at > killed).chain([Instant::now()]),
    );
    Outcome {
        control_plane_synced: synced[..5].iter().copied().fold(0.0, f64::max),
        all_synced: synced.iter().copied().fold(0.0, f64::max),
        longest_renewal_gap: times
            .windows(2)
            .map(|pair| (pair[1] - pair[0]).as_secs_f64())
            .fold(0.0, f64::max),
        memory: front::peak_memory(plane),
    }
}

/// Follows client-go's reflector from an open watch until it has listed again, and returns when that was.
async fn resync(client: Client, mut watch: Watch, version: u64) -> Instant {
    let (mut watch_backoff, mut list_backoff) = (Backoff::default(), Backoff::default());
    let target = format!("{COLLECTION}?watch=true&resourceVersion={version}");
    'watching: loop {
        match watch.next().await {
            Ok(Some(event)) if event.kind == "ERROR" && event.code != 429 => break,
            Ok(Some(_)) => continue,
            Ok(None) | Err(_) => {}
        }
        watch = loop {
            match client.call("GET", &target).send().await {
                Ok(response) if response.status() == 200 => break Watch::new(response),
                Ok(response) if response.headers().contains_key("retry-after") => sleep(RETRY_PAUSE).await,
                Ok(_) => break 'watching,
                Err(lab::client::Cut::NoConnection(_)) => watch_backoff.wait().await,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
    }
    list_backoff.wait().await;
    loop {
        match fetch(&client, &format!("{COLLECTION}?resourceVersion={version}")).await {
            Ok((200, _)) => return Instant::now(),
            Ok((_, Some(retry_after))) => sleep(retry_after).await,
            _ => list_backoff.wait().await,
        }
    }
}

/// A leader gives one attempt half of its deadline.
async fn renew(leader: &Client) -> bool {
    let spec = json!({"holderIdentity": fastrand::u64(..).to_string()});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "kube-scheduler"}, "spec": spec});
    let call = leader.call(
        "PATCH",
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler?fieldManager=a",
    );
    let reply = timeout(
        Duration::from_secs(5),
        call.body("application/apply-patch+yaml", lease.to_string()).try_reply(),
    );
    matches!(reply.await, Ok(Ok(reply)) if reply.status < 300)
}

/// client-go waits 0.8 s, and twice as long each further time up to 30 s. It adds up to as much again at random.
#[derive(Default)]
struct Backoff(i32);

impl Backoff {
    async fn wait(&mut self) {
        sleep(Duration::from_secs_f64((0.8 * 2f64.powi(self.0)).min(30.0) * (1.0 + fastrand::f64()))).await;
        self.0 += 1;
    }
}

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const RENEW_DEADLINE: f64 = 10.0;
/// HAProxy needs this long to see that a server is down. A kubelet takes about as long to start one again.
const DOWNTIME: Duration = Duration::from_secs(2);
