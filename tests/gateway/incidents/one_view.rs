//! One apiserver's caches lag behind the others'. On one connection a client must still never go back in time.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use lab::client::{Client, Dial, Reply};
use lab::control_plane::GrayFault::{EtcdIsLate, WatchStalls};
use lab::control_plane::{TOKEN, served_by};
use lab::gateway::Launch;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::trio::Trio;
use crate::rig::{BINARY, CONFIG_MAPS, PER_REQUEST, Scripted, evenkeel, named, service_account_token};

const TRIALS: usize = 15;
const COUNTER: &str = "/api/v1/namespaces/default/configmaps/counter";

/// What a client does on one connection. It returns whether the client was set back.
#[derive(Clone, Copy, Debug)]
enum Trial {
    RoleBinding,
    PriorityClass,
    Definition,
    CachedReads,
}

impl Trial {
    const ALL: [Self; 4] = [Self::RoleBinding, Self::PriorityClass, Self::Definition, Self::CachedReads];

    async fn run(self, client: &Client, name: &str) -> bool {
        match self {
            Self::RoleBinding => {
                let binding = json!({
                    "metadata": {"name": name},
                    "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
                    "subjects": [{"kind": "User", "name": name}],
                });
                let created = client
                    .post("/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings", &binding)
                    .await;
                let used = client.call("GET", COUNTER).header("impersonate-user", name).reply().await;
                is_set_back(&created, &used, used.status == 200)
            }
            Self::PriorityClass => {
                let created = client.post("/apis/scheduling.k8s.io/v1/priorityclasses", &named(name)).await;
                let spec = json!({"priorityClassName": name, "containers": [{"name": "a", "image": "a"}]});
                let used = client
                    .post(
                        "/api/v1/namespaces/default/pods",
                        &json!({"metadata": {"name": name}, "spec": spec}),
                    )
                    .await;
                is_set_back(&created, &used, used.status == 201)
            }
            // As Helm does, this waits until the definition is established, and then reads discovery.
            Self::Definition => {
                const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
                let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
                let spec = json!({"group": format!("{name}.example"), "scope": "Cluster", "names": {"plural": "as", "kind": "A"}, "versions": [version]});
                client
                    .create(
                        DEFINITIONS,
                        &json!({"metadata": {"name": format!("as.{name}.example")}, "spec": spec}),
                    )
                    .await;
                let discover = async || client.get(&format!("/apis/{name}.example/v1")).await;
                let shown = lab::until_some("it is discovered", async || {
                    Some(discover().await).filter(|reply| reply.status == 200)
                })
                .await;
                let again = [client.get("/apis").await, client.get("/apis").await, client.get("/apis").await];
                again.iter().any(|again| {
                    is_set_back(&shown, again, again.text().contains(&format!("{name}.example")))
                })
            }
            Self::CachedReads => {
                let mut versions = Vec::new();
                for _ in 0..20 {
                    versions.push(read_cached(client).await.0);
                    sleep(Duration::from_millis(10)).await;
                }
                !versions.is_sorted()
            }
        }
    }
}

/// An apiserver can also be a moment late for a change that it has taken itself, and no proxy can help that.
fn is_set_back(first: &Reply, second: &Reply, has_worked: bool) -> bool {
    first.ok();
    !has_worked && served_by(first) != served_by(second)
}

/// Returns the counter's version, and the apiserver that has answered.
async fn read_cached(client: &Client) -> (u64, usize) {
    let reply = client.get(&format!("{COUNTER}?resourceVersion=0")).await;
    (reply.ok()["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap(), served_by(&reply).unwrap())
}

/// Starts the apiservers, and a writer that changes the counter all the time.
async fn start() -> (Trio, JoinSet<()>) {
    let (trio, mut writer) = (Trio::start().await, JoinSet::new());
    let direct = trio.direct();
    direct.create("/api/v1/namespaces/default/serviceaccounts", &named("default")).await;
    direct.create(CONFIG_MAPS, &named("counter")).await;
    for server in &trio.plane.servers {
        let (client, path) = (server.client(), format!("{COUNTER}?resourceVersion=0"));
        lab::until("the counter is cached", async || client.get(&path).await.status == 200).await;
    }
    writer.spawn(async move {
        for number in 0.. {
            let patch = json!({"data": {"number": number.to_string()}}).to_string();
            direct.call("PATCH", COUNTER).body("application/merge-patch+json", patch).reply().await.ok();
            sleep(Duration::from_millis(25)).await;
        }
    });
    (trio, writer)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_is_set_back_no_more_than_behind_haproxy() {
    let (mut trio, _writer) = start().await;
    trio.injectors[0].inject(EtcdIsLate(200));
    // This gateway shows that the trials can find the fault.
    let launch = Launch::new(BINARY, &trio.plane.sandbox, &trio.plane.pki, &trio.plane.addresses());
    let per_request = launch.args(PER_REQUEST).config("health: {compare: false}").start().await;
    let mut set_back_by_request = 0;
    for trial in Trial::ALL {
        let set_back = async |front: usize| {
            let mut count = 0;
            for name in (0..TRIALS).map(|number| format!("t{front}-{number}")) {
                let [gateway, haproxy] = trio.fronts(&name);
                let fronts = [gateway.clone(), haproxy, Dial { address: per_request.address(), ..gateway }];
                count += usize::from(trial.run(&fronts[front].clone().client(), &name).await);
            }
            count
        };
        let (gateway, haproxy, by_request) = tokio::join!(set_back(0), set_back(1), set_back(2));
        println!(
            "{trial:?}: {gateway} of {TRIALS} were set back; HAProxy {haproxy}; request mode {by_request}"
        );
        assert_eq!((gateway, haproxy), (0, 0), "{trial:?}");
        set_back_by_request += by_request;
    }
    // On a busy machine the steps of any one trial can be further apart than the lag.
    assert!(set_back_by_request > 0, "the trials cannot find the fault");
    let lagging = [("backend", &*trio.injectors[0].address().to_string())];
    assert!(trio.gateway.metric("requests_total", &lagging).await > 20.0, "the lagging backend took no part");
}

/// An apiserver's discovery follows its cache of definitions, so a wait for that cache does not help. Each of these two caches
/// is in step, and each apiserver has one API that the other lacks.
#[tokio::test]
async fn discovery_stays_with_the_apiserver_that_has_shown_a_new_api() {
    let rig = Scripted::new(2, async |index, seen| {
        match seen.path() == format!("/apis/not-at-{index}.example/v1") {
            true => lab::sim::text(404, "404 page not found"),
            false => lab::sim::text(200, index.to_string()),
        }
    });
    let gateway = rig.launch().args(&["--goaway-chance", "0"]).start().await;
    let client = gateway.client();
    let home = client.get("/apis").await.text();
    let other = client.get(&format!("/apis/not-at-{home}.example/v1")).await.text();
    assert_ne!(other, home);
    assert_eq!(client.get("/apis").await.text(), other);
}

/// The lag is small enough for the backend to count as in step, so the heavy connection is spread over it.
#[tokio::test(flavor = "multi_thread")]
async fn a_heavy_connection_leaves_the_load_even_and_is_not_set_back() {
    let (mut trio, _writer) = start().await;
    trio.injectors[0].inject(EtcdIsLate(30));
    let (heavy, counts) = (trio.gateway.dial().token(TOKEN).client(), <[Cell<f64>; 3]>::default());
    let nobody = service_account_token(&trio.direct(), "nobody").await;
    let read = async |client: &Client, pause| loop {
        let server = served_by(&client.get(COUNTER).await).unwrap();
        counts[server].update(|count| count + 1.0);
        sleep(Duration::from_millis(pause)).await;
    };
    let light: Vec<_> =
        (0..9).map(|index| trio.fronts(&format!("light-{index}"))[0].clone().client()).collect();
    // A controller-manager does both of these all the time, and they must not keep its other requests at home.
    trio.direct().create("/api/v1/namespaces/kube-public/resourcequotas", &named("quota")).await;
    let write_status_and_be_forbidden = async {
        loop {
            let status = heavy.call("PATCH", "/api/v1/namespaces/kube-public/resourcequotas/quota/status");
            status.body("application/merge-patch+json", "{}").reply().await.ok();
            let forbidden = heavy.call("GET", COUNTER).token(&nobody);
            // The lagging backend may not know the account yet.
            assert!(matches!(forbidden.reply().await.status, 401 | 403));
            sleep(Duration::from_secs(1)).await;
        }
    };
    let load = async {
        tokio::join!(
            write_status_and_be_forbidden,
            join_all((0..3).map(|_| read(&heavy, 20))),
            join_all(light.iter().map(|client| read(client, 500)))
        )
    };
    let check = async {
        lab::until("the connection is spread", async || {
            trio.gateway.metric("spread_connections", &[]).await == 1.0
        })
        .await;
        counts.iter().for_each(|count| count.set(0.0));
        lab::until("enough has been read", async || counts.iter().map(Cell::get).sum::<f64>() >= 900.0).await;
        let shares = counts.each_ref().map(Cell::get);
        println!("reads: {shares:?}");
        assert!(shares.iter().all(|share| *share <= 1.2 * shares.iter().sum::<f64>() / 3.0), "{shares:?}");
        for (number, trial) in Trial::ALL.into_iter().rev().flat_map(|trial| [trial; 5]).enumerate() {
            assert!(!trial.run(&heavy, &format!("heavy-{number}")).await, "{trial:?}");
        }
    };
    tokio::select! {
        () = check => {}
        _ = load => unreachable!(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_whose_backend_dies_goes_to_one_that_is_in_step() {
    let (mut trio, _writer) = start().await;
    trio.injectors[0].inject(EtcdIsLate(200));
    lab::until("the lag is measured", async || trio.status_of(0).await["lagSeconds"].as_f64() >= Some(0.19))
        .await;
    let mut clients = Vec::new();
    for index in 0..TRIALS {
        clients.push(trio.client_at(1, &format!("client-{index}")).await);
    }
    let before = join_all(clients.iter().map(read_cached)).await;
    trio.plane.servers[1].kill();
    for (client, (version, home)) in clients.iter().zip(before).filter(|(_, (_, home))| *home != 0) {
        let (new_version, new_home) = read_cached(client).await;
        assert!(
            new_version >= version && new_home == 2,
            "{version} from {home}, then {new_version} from {new_home}"
        );
    }
    assert!(trio.gateway.metric("connection_moves_total", &[("reason", "failover")]).await > 0.0);
}

/// The lag is small enough for the backend to count as in step, and far longer than the time between two reads.
#[tokio::test(flavor = "multi_thread")]
async fn connections_that_are_moved_to_even_the_load_are_not_set_back() {
    let (mut trio, _writer) = start().await;
    trio.injectors[0].inject(EtcdIsLate(50));
    let (backend, admin) =
        (trio.injectors[0].address().to_string(), trio.gateway.admin_address().to_string());
    let run = async |command| {
        evenkeel(&trio.plane.sandbox, &[command, &backend, "--admin-listen", &admin]).await.ok()
    };
    run("drain").await;
    let (clients, moved) = ([0; 6].map(|_| trio.fronts("reader")[0].clone().client()), Cell::new(0));
    let read = async |client: &Client| {
        let mut last = read_cached(client).await;
        loop {
            sleep(Duration::from_millis(10)).await;
            let next = read_cached(client).await;
            assert!(next.0 >= last.0, "{last:?}, then {next:?}");
            moved.update(|moved| moved + usize::from(next.1 == 0 && last.1 != 0));
            last = next;
        }
    };
    let refill = async {
        run("undrain").await;
        lab::until("two connections have moved", async || moved.get() >= 2).await;
    };
    join_all(clients.iter().map(read_cached)).await;
    tokio::select! {
        () = refill => {}
        _ = join_all(clients.iter().map(read)) => unreachable!(),
    }
    assert!(trio.gateway.metric("connection_moves_total", &[("reason", "balance")]).await >= 2.0);
}

/// The other backend's cache has stalled just now, so no comparison has shown that yet.
#[tokio::test(flavor = "multi_thread")]
async fn a_move_never_leads_to_a_cache_that_is_behind_the_client() {
    let (mut trio, _writer) = start().await;
    let mut clients = Vec::new();
    for index in 0..6 {
        clients.push(trio.client_at(1, &format!("client-{index}")).await);
    }
    let stale = trio.plane.direct();
    trio.injectors[0].inject(WatchStalls("/registry/configmaps/"));
    lab::until("the first apiserver is behind", async || {
        read_cached(&clients[0]).await.0 > read_cached(&stale).await.0 + 5
    })
    .await;
    let before = join_all(clients.iter().map(read_cached)).await;
    trio.plane.servers[1].kill();
    let end = Instant::now() + Duration::from_secs(3);
    join_all(clients.iter().zip(before).map(async |(client, (version, _))| {
        let mut versions = vec![version];
        while Instant::now() < end {
            versions.push(read_cached(client).await.0);
            sleep(Duration::from_millis(50)).await;
        }
        assert!(versions.is_sorted(), "{versions:?}");
    }))
    .await;
}
