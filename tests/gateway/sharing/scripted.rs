//! Simulated apiservers that hand each request to the test, which then decides when and how it is answered.

use lab::client::{Client, Cut, Reply};
use lab::gateway::Gateway;
use lab::sim::{self, Answer, Feed, Seen};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::Stalled;
use crate::rig::Scripted;

pub struct Stage {
    pub scripted: Scripted,
    pub gateway: Gateway,
    requests: mpsc::UnboundedReceiver<Request>,
}

pub struct Request {
    pub server: usize,
    pub seen: Seen,
    answer: oneshot::Sender<Answer>,
}

impl Stage {
    pub async fn start(settings: &str) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let scripted = Scripted::new(2, move |server, seen| {
            let (answer, answered) = oneshot::channel();
            let _ = sender.send(Request { server, seen, answer });
            async { answered.await.unwrap_or_else(|_| sim::text(504, "")) }
        });
        let launch = scripted.launch().args(&["--share-lists", "--goaway-chance", "0"]);
        Self { gateway: launch.config(settings).start().await, scripted, requests }
    }

    pub fn client(&self, user: &str) -> Client {
        self.gateway.dial().credential(self.scripted.pki.user(user, &[])).client()
    }

    pub fn get(&self, user: &str, target: &str) -> JoinHandle<Result<Reply, Cut>> {
        tokio::spawn(self.client(user).call("GET", target).try_reply())
    }

    pub async fn next(&mut self) -> Request {
        lab::promptly("a request", self.requests.recv()).await.unwrap()
    }

    /// Starts a lone request, and leaves it in flight.
    pub async fn stall(&mut self, target: &str) -> (Stalled, Feed) {
        let dial = self.gateway.admin_dial();
        let answer = async {
            let feed = self.next().await.feed();
            feed.send(vec![b' '; 300_000]).await;
            feed
        };
        tokio::join!(Stalled::start(dial, target, &[]), answer)
    }

    /// Passes `count` checks, and returns the fetch that their callers wait for. No check is answered before all have come,
    /// so all the callers are in one batch. A second fetch that a slow step has left behind is skipped.
    pub async fn pass_checks(&mut self, count: usize) -> Request {
        let mut checks = Vec::new();
        while checks.len() < count {
            checks.extend(Some(self.next().await).filter(Request::is_check));
        }
        checks.into_iter().for_each(|check| check.answer(200, "one item"));
        let fetch = self.next().await;
        assert!(!fetch.is_check());
        fetch
    }

    /// Runs `work`. Meanwhile it passes every check, and answers every fetch with `body`. After a step that has taken over a
    /// second the gateway makes more of both.
    pub async fn serve_during<T>(&mut self, body: &str, work: impl Future<Output = T>) -> T {
        let serve = async {
            loop {
                let request = self.next().await;
                let body = if request.is_check() { "one item" } else { body };
                request.answer(200, body);
            }
        };
        tokio::select! {
            done = work => done,
            () = serve => unreachable!(),
        }
    }
}

impl Request {
    pub fn is_check(&self) -> bool {
        self.seen.query("limit") == Some("1")
    }

    pub fn user(&self) -> String {
        self.seen.header("x-remote-user").unwrap().into()
    }

    pub fn answer(self, code: u16, body: &str) {
        let feed = self.feed_with(code, &[]);
        let body = body.to_owned();
        tokio::spawn(async move { feed.send(body).await });
    }

    pub fn feed(self) -> Feed {
        self.feed_with(200, &[])
    }

    /// Each response has a warning that names its user and its query.
    pub fn feed_with(self, code: u16, headers: &[(&'static str, &str)]) -> Feed {
        let (mut answer, feed) = sim::feed("application/json");
        *answer.status_mut() = code.try_into().unwrap();
        let warning = format!("{} {}", self.user(), self.seen.head.uri.query().unwrap_or_default());
        for (name, value) in headers.iter().chain([&("warning", &*warning)]) {
            answer.headers_mut().append(*name, value.parse().unwrap());
        }
        // The gateway may have given the request up.
        let _ = self.answer.send(answer);
        feed
    }
}

pub fn large(letter: &str) -> String {
    letter.repeat(400_000)
}
