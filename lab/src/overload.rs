//! Clients that overload a control plane with lists, and one that measures what that does to others.

use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flate2::read::MultiGzDecoder;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::client::{Client, Cut, Dial};

/// Clients that each repeat one GET until this is dropped.
pub struct Loop {
    results: Arc<Mutex<Vec<Timed>>>,
    _tasks: JoinSet<()>,
}

#[derive(Clone, Copy)]
pub struct Timed {
    pub ended: Instant,
    pub took: Duration,
    /// It is 0 if there was no whole response.
    pub status: u16,
}

impl Loop {
    /// Each dial becomes a connection of its own.
    pub fn start(dials: impl IntoIterator<Item = Dial>, target: &str, pause: Duration) -> Self {
        let (results, mut tasks) = (Arc::<Mutex<Vec<_>>>::default(), JoinSet::new());
        for dial in dials {
            let (client, target, results) = (dial.client(), target.to_owned(), results.clone());
            tasks.spawn(async move {
                loop {
                    let sent = Instant::now();
                    let status = fetch(&client, &target).await.map_or(0, |(status, _)| status);
                    results.lock().unwrap().push(Timed {
                        ended: Instant::now(),
                        took: sent.elapsed(),
                        status,
                    });
                    sleep(if status == 200 { pause } else { pause.max(Duration::from_secs(1)) }).await;
                }
            });
        }
        Self { results, _tasks: tasks }
    }

    pub fn ended_in(&self, time: Range<Instant>) -> Vec<Timed> {
        self.results.lock().unwrap().iter().filter(|result| time.contains(&result.ended)).copied().collect()
    }
}

/// Reads a response without keeping it. Returns its status and its `Retry-After`.
pub async fn fetch(client: &Client, target: &str) -> Result<(u16, Option<Duration>), Cut> {
    let (head, mut body) = client.call("GET", target).send().await?.into_parts();
    while body.chunk().await?.is_some() {}
    let retry_after = head.headers.get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
    Ok((head.status.as_u16(), retry_after.map(Duration::from_secs)))
}

/// Returns a body as it was before compression, if it has been compressed.
pub fn inflate(body: &[u8]) -> Vec<u8> {
    if !body.starts_with(&[0x1f, 0x8b]) {
        return body.into();
    }
    let mut inflated = Vec::new();
    MultiGzDecoder::new(body).read_to_end(&mut inflated).unwrap();
    inflated
}

/// Creates ConfigMaps named `n-0` and up, each of which is about `size` bytes in JSON.
pub async fn fill(admin: &Client, collection: &str, count: usize, size: usize) {
    let create = async |index| {
        let data: String =
            std::iter::repeat_with(fastrand::alphanumeric).take(size.saturating_sub(400)).collect();
        admin
            .create(collection, &json!({"metadata": {"name": format!("n-{index}")}, "data": {"a": data}}))
            .await;
    };
    stream::iter(0..count).for_each_concurrent(16, create).await;
}
