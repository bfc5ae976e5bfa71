//! Creates the objects whose events the reflectors have to see.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::SharedStats;
use crate::client::Client;

pub const BUSY: &str = "busy";
pub const QUIET: &str = "quiet";

/// A namespaced resource whose objects need no more than a name.
#[derive(Clone, Copy, Debug)]
pub struct Collection {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

pub struct Writer {
    pen: Pen,
    quiet_writes: usize,
    _task: JoinSet<()>,
}

#[derive(Clone)]
struct Pen {
    collection: Collection,
    servers: Vec<Client>,
    current: usize,
}

impl Collection {
    pub const CONFIG_MAPS: Self = Self { api_version: "v1", kind: "ConfigMap", plural: "configmaps" };

    pub fn path(&self, namespace: &str) -> String {
        let prefix = if self.api_version.contains('/') { "apis" } else { "api" };
        format!("/{prefix}/{}/namespaces/{namespace}/{}", self.api_version, self.plural)
    }

    pub fn object(&self, name: &str) -> Value {
        json!({"apiVersion": self.api_version, "kind": self.kind, "metadata": {"name": name}})
    }
}

impl Writer {
    pub(super) async fn start(
        collection: Collection,
        servers: Vec<Client>,
        ledger: Arc<SharedStats>,
    ) -> Self {
        let mut pen = Pen { collection, servers, current: 0 };
        for namespace in [BUSY, QUIET] {
            pen.create("/api/v1/namespaces", &json!({"metadata": {"name": namespace}})).await;
        }
        let template = json!({"spec": {"containers": [{"name": "a", "image": "a"}]}});
        pen.create(
            "/api/v1/namespaces/quiet/podtemplates",
            &json!({"metadata": {"name": "read"}, "template": template}),
        )
        .await;
        let (mut task, mut busy) = (JoinSet::new(), pen.clone());
        task.spawn(async move {
            for number in 0.. {
                busy.write(BUSY, number).await;
                ledger.written.lock().unwrap().push(Instant::now());
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Self { pen, quiet_writes: 0, _task: task }
    }

    /// Creates an object in the quiet collection, and returns how many objects that collection now has.
    pub async fn write_quiet(&mut self) -> usize {
        crate::promptly("a write", self.pen.write(QUIET, self.quiet_writes)).await;
        self.quiet_writes += 1;
        self.quiet_writes
    }
}

impl Pen {
    async fn write(&mut self, namespace: &str, number: usize) {
        self.create(&self.collection.path(namespace), &self.collection.object(&format!("n-{number}"))).await;
    }

    /// Tries the servers in turn until the object is known to exist. Retrying is safe, since a repeated
    /// create gets 409.
    async fn create(&mut self, path: &str, object: &Value) {
        loop {
            let attempt = self.servers[self.current].call("POST", path).json(object).try_reply();
            match tokio::time::timeout(Duration::from_millis(500), attempt).await {
                Ok(Ok(reply)) if matches!(reply.status, 201 | 409) => return,
                _ => self.current = (self.current + 1) % self.servers.len(),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}
