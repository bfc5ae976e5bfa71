//! Objects that are created, changed, relabelled and deleted, with watchers that are compared with a direct watch.

use std::time::Duration;

use lab::client::{Client, Event, Protocol, Watch};
use lab::control_plane::Apiserver;
use lab::gateway::Gateway;
use serde_json::json;
use tokio::sync::watch::{Receiver, Sender};
use tokio::task::JoinSet;

const OBJECTS: &str = "/api/v1/namespaces/kube-public/configmaps";
const SELECTORS: [&str; 4] =
    ["", "labelSelector=colour%3Dred", "labelSelector=colour%21%3Dred", "fieldSelector=metadata.name%3Do0"];
const FORMATS: [&str; 3] = [
    "application/json",
    "application/vnd.kubernetes.protobuf",
    "application/json;as=Table;v=v1;g=meta.k8s.io",
];

/// The type, name and version of each event.
type History = Vec<(String, String, u64)>;

pub struct Churn {
    /// For each selector, the direct watcher comes first.
    watchers: Vec<Vec<Receiver<History>>>,
    tasks: JoinSet<()>,
    writer: JoinSet<()>,
}

impl Churn {
    /// `oracle` is an apiserver of the same cluster that suffers no fault, and that the gateway does not know.
    pub async fn start(gateway: &Gateway, oracle: &Apiserver, seed: u64) -> Self {
        let direct = oracle.client();
        let version = direct.version_of(OBJECTS).await;
        let (mut watchers, mut tasks) = (Vec::new(), JoinSet::new());
        let mut follow = |watch| {
            let history = Sender::default();
            tasks.spawn(collect(watch, history.clone()));
            history.subscribe()
        };
        for selector in SELECTORS {
            let target =
                format!("{OBJECTS}?watch=1&resourceVersion={version}&timeoutSeconds=86400&{selector}");
            let mut group = vec![follow(direct.call("GET", &target).watch().await)];
            for (format, protocol) in
                FORMATS.into_iter().flat_map(|format| [(format, Protocol::Http2), (format, Protocol::Http1)])
            {
                let call = gateway.admin_dial().protocol(protocol).client().call("GET", &target);
                group.push(follow(call.header("accept", format).watch().await));
            }
            watchers.push(group);
        }
        let mut writer = JoinSet::new();
        writer.spawn(write(direct, fastrand::Rng::with_seed(seed)));
        Self { watchers, tasks, writer }
    }

    /// Returns how many events were compared.
    pub async fn assert_same_as_direct(mut self) -> usize {
        assert!(self.writer.try_join_next().is_none(), "the writer has failed");
        self.writer.shutdown().await;
        let mut compared = 0;
        for (selector, group) in SELECTORS.iter().zip(&self.watchers) {
            for (index, watcher) in group.iter().enumerate().skip(1) {
                lab::until(
                    &format!("watcher {index} of {selector:?} agrees with the direct watch"),
                    async || {
                        if let Some(ended) = self.tasks.try_join_next() {
                            panic!("a watcher has failed: {ended:?}");
                        }
                        *watcher.borrow() == *group[0].borrow()
                    },
                )
                .await;
                compared += watcher.borrow().len();
            }
            for kind in ["ADDED", "MODIFIED", "DELETED"] {
                assert!(
                    group[0].borrow().iter().any(|(seen, ..)| seen == kind),
                    "{selector}: no event was {kind}"
                );
            }
        }
        compared
    }
}

async fn collect(mut watch: Watch, history: Sender<History>) {
    loop {
        let Event { kind, name, version, code, .. } =
            watch.next().await.unwrap().expect("the watch has ended");
        assert_ne!(kind, "ERROR", "status {code}");
        history.send_modify(|history| history.push((kind, name, version)));
    }
}

async fn write(client: Client, mut random: fastrand::Rng) {
    loop {
        let (name, colour) = (format!("o{}", random.u8(..8)), ["red", "blue"][random.usize(..2)]);
        let object = json!({"metadata": {"name": name, "labels": {"colour": colour}}, "data": {"n": random.u32(..).to_string()}});
        let call = match random.u8(..4) {
            0 => client.call("POST", OBJECTS).json(&object),
            1 => client.call("DELETE", &format!("{OBJECTS}/{name}")),
            _ => client.call("PUT", &format!("{OBJECTS}/{name}")).json(&object),
        };
        assert!(matches!(call.reply().await.status, 200 | 201 | 404 | 409));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
