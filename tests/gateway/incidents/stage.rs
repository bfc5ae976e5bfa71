//! Runs two real apiservers behind both the gateway and HAProxy, and injects faults into them.

use std::time::Duration;

use futures_util::future::join_all;
use lab::client::{Client, Dial};
use lab::control_plane::{Apiserver, ControlPlane, KmsPlugin, Webhook, WebhookFault};
use lab::gateway::{Gateway, Launch};
use lab::haproxy::HaProxy;
use lab::relay::Relay;
use lab::sandbox::Signal;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::rig::{BINARY, CONFIG_MAPS, service_account_token};

/// One step of an incident. The numbers are seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait(u64),
    RestartGateway,
    /// Everything that the apiservers send arrives this much later.
    DelayAll(u64),
    PauseAll(u64),
    PauseOne(u64),
    /// 100 clients list and watch 2,000 objects at once, bypassing both proxies.
    Herd,
    /// The KMS plugin hangs. The step ends when `/readyz` fails on every apiserver.
    StopKms,
    FreezeEtcd,
    /// Events are stored in a second etcd, and both freeze, so `/readyz` waits for both.
    FreezeBothEtcds,
    /// Requests that wait for etcd fill the priority level of ordinary users.
    TakeAllSeats,
    /// Clients whose token the gateway has not seen yet send it many requests that wait for etcd.
    HangNewTokens,
    Webhook(WebhookFault),
    /// An administrator deletes the webhook through the gateway, near the end of the clients' work.
    RemoveWebhook,
    /// Each proxy's busiest connection to the first apiserver stops passing packets.
    DropConnection,
}

pub struct Stage {
    pub gateway: Gateway,
    haproxy: HaProxy,
    /// The relays to each apiserver: first the gateway's, then HAProxy's.
    links: [Vec<Relay>; 2],
    etcd_links: [Relay; 2],
    kms: KmsPlugin,
    webhook: Option<Webhook>,
    /// The token of a service account that may read.
    token: String,
    load: JoinSet<()>,
    pub plane: ControlPlane,
}

const HERD: &str = "/api/v1/namespaces/kube-public/configmaps";

impl Stage {
    /// Starts everything. `steps` lists all the steps that will be taken, because some need extra apiserver flags.
    pub async fn set(steps: &[Step]) -> Self {
        let mut plane = ControlPlane::prepare(2, &[]).await;
        let (etcd_links, kms) =
            ([(); 2].map(|()| Relay::to(plane.etcd.address())), KmsPlugin::start(&plane.sandbox));
        for server in &mut plane.servers {
            server.etcd = etcd_links[0].address();
            server.flags.extend(steps.iter().flat_map(|step| match step {
                Step::StopKms => vec![kms.flag()],
                Step::FreezeBothEtcds => {
                    vec![format!("--etcd-servers-overrides=/events#http://{}", etcd_links[1].address())]
                }
                Step::TakeAllSeats => {
                    vec!["--max-requests-inflight=10".into(), "--max-mutating-requests-inflight=10".into()]
                }
                _ => Vec::new(),
            }));
        }
        plane.start_servers().await;
        let token = add_readers(&plane.direct()).await;
        // Once etcd is frozen, an apiserver that has not seen the binding, or the default flow schemas, never will.
        for server in &plane.servers {
            let reader = server.dial().credential(plane.pki.user("reader", &[])).client();
            lab::until("the binding is in force", async || reader.get(CONFIG_MAPS).await.status == 200).await;
            lab::until("the reader is in global-default", async || {
                reader.get(CONFIG_MAPS).await.ok();
                let (metrics, level) = (server.metrics().await, [("priority_level", "global-default")]);
                metrics.try_sum("apiserver_flowcontrol_dispatched_requests_total", &level) > Some(0.0)
            })
            .await;
        }
        if steps.contains(&Step::Herd) {
            add_objects(&plane.direct()).await;
        }

        let links = [(); 2].map(|()| plane.addresses().into_iter().map(Relay::to).collect::<Vec<_>>());
        let addresses = |links: &[Relay]| links.iter().map(Relay::address).collect::<Vec<_>>();
        // With one worker, all clients share the same few connections.
        let launch =
            Launch::new(BINARY, &plane.sandbox, &plane.pki, &addresses(&links[0])).args(&["--workers", "1"]);
        // If HAProxy's timeout cuts a KMS check short, the apiserver caches that failure and answers the
        // gateway's probe at once. A longer timeout prevents this.
        let setting = if steps.contains(&Step::StopKms) { "timeout check 10s" } else { "" };
        let haproxy = HaProxy::start_with(&plane.sandbox, &plane.pki, &addresses(&links[1]), setting).await;
        let gateway = launch.start().await;
        Self { gateway, haproxy, links, etcd_links, kms, webhook: None, token, load: JoinSet::new(), plane }
    }

    /// Returns an administrator's connection settings for the gateway and for HAProxy.
    pub fn fronts(&self) -> [Dial; 2] {
        let admin = self.gateway.admin_dial();
        [admin.clone(), Dial { address: self.haproxy.address(), ..admin }]
    }

    pub async fn take(&mut self, steps: &[Step]) {
        for step in steps {
            self.take_one(*step).await;
        }
    }

    async fn take_one(&mut self, step: Step) {
        let (links, servers) = (self.links.iter().flatten(), &mut self.plane.servers);
        match step {
            Step::Wait(seconds) => sleep(Duration::from_secs(seconds)).await,
            Step::RestartGateway => {
                self.gateway.process.signal(Signal::KILL);
                self.gateway.process.exit().await;
                self.gateway = self.gateway.launch.clone().listening().await;
            }
            Step::DelayAll(seconds) => links.for_each(|link| link.set_delay(Duration::from_secs(seconds))),
            Step::PauseAll(seconds) => pause(servers, seconds).await,
            Step::PauseOne(seconds) => pause(&mut servers[..1], seconds).await,
            Step::Herd => {
                for client in servers.iter().cycle().take(100).map(Apiserver::client) {
                    let target = format!("{HERD}?watch=1&resourceVersion=0");
                    self.load.spawn(async move {
                        let list = client.call("GET", HERD).header("accept-encoding", "gzip").try_reply();
                        drop(tokio::join!(list, client.call("GET", &target).try_reply()));
                    });
                }
            }
            Step::StopKms => {
                self.kms.stop();
                // An apiserver caches a successful KMS check for 20 s, and only then asks the plugin again.
                for client in servers.iter().map(Apiserver::client) {
                    lab::until("/readyz fails", async || client.get("/readyz").await.status == 500).await;
                }
            }
            Step::FreezeEtcd => self.etcd_links[0].set_flowing(false),
            Step::FreezeBothEtcds => self.etcd_links.iter().for_each(|link| link.set_flowing(false)),
            Step::TakeAllSeats => {
                for server in servers {
                    let client = server.dial().credential(self.plane.pki.user("reader", &[])).client();
                    (0..60).for_each(|_| drop(self.load.spawn(read_from_etcd(client.clone()))));
                    let level = [("priority_level", "global-default")];
                    lab::until("requests are queued", async || {
                        server
                            .metrics()
                            .await
                            .try_sum("apiserver_flowcontrol_current_inqueue_requests", &level)
                            .unwrap_or(0.0)
                            > 0.0
                    })
                    .await;
                }
            }
            Step::HangNewTokens => {
                for client in (0..12).map(|_| self.gateway.dial().token(&self.token).client()) {
                    (0..8).for_each(|_| drop(self.load.spawn(read_from_etcd(client.clone()))));
                }
                sleep(Duration::from_secs(1)).await;
                let newcomer = self.gateway.dial().token(&self.token).client();
                newcomer.get(&format!("{CONFIG_MAPS}?resourceVersion=0")).await.ok();
            }
            Step::Webhook(fault) => self.webhook = Some(Webhook::install(&self.plane, fault).await),
            Step::RemoveWebhook => {
                sleep(Duration::from_secs(8)).await;
                let path = self.webhook.as_ref().unwrap().path();
                let reply = self.gateway.client().call("DELETE", &path).reply().await;
                assert_eq!(reply.status, 200, "the administrator cannot remove the webhook: {reply:?}");
            }
            Step::DropConnection => {
                self.links.iter().for_each(|links| links[0].reset_counts());
                sleep(Duration::from_secs(1)).await;
                self.links.iter().for_each(|links| links[0].drop_busiest_connection());
            }
        }
    }
}

async fn pause(servers: &mut [Apiserver], seconds: u64) {
    servers.iter_mut().for_each(Apiserver::freeze);
    sleep(Duration::from_secs(seconds)).await;
    servers.iter_mut().for_each(Apiserver::thaw);
}

async fn read_from_etcd(client: Client) {
    drop(client.call("GET", &format!("{CONFIG_MAPS}/any")).try_reply().await);
}

/// Lets the user `reader` and the service account `reader` read, and returns the account's token.
async fn add_readers(admin: &Client) -> String {
    let binding = json!({
        "metadata": {"name": "readers"},
        "roleRef": {"kind": "ClusterRole", "name": "system:aggregate-to-view"},
        "subjects": [{"kind": "User", "name": "reader"}, {"kind": "ServiceAccount", "namespace": "default", "name": "reader"}],
    });
    admin.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding).await;
    service_account_token(admin, "reader").await
}

async fn add_objects(admin: &Client) {
    let data: serde_json::Map<_, _> = (0..20).map(|key| (format!("key-{key}"), json!("value"))).collect();
    let object = json!({"metadata": {"generateName": "herd-of-"}, "data": data});
    for _ in 0..40 {
        join_all((0..50).map(|_| admin.create(HERD, &object))).await;
    }
}
