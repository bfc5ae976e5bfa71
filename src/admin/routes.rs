//! The admin listener's routes.

use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;

use http::{Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use super::access;
use super::commands::{self, Drain};
use super::pages::{Page, json, page, text};
use super::reporter::{Reporter, Serving};
use crate::callers::MAX_HISTORY;
use crate::callers::report::{CallerQuery, MAX_CALLERS};
use crate::config::Endpoint;
use crate::kube::query::Query;

#[derive(Clone)]
pub struct Admin(pub Rc<Reporter>);

#[derive(Clone, Copy)]
enum Route {
    Livez,
    Readyz,
    Metrics,
    /// A part of the status page, with its content type.
    File(&'static str, &'static str),
    Private(PrivateRoute),
}

/// A route that shows users' names or changes something.
#[derive(Clone, Copy)]
enum PrivateRoute {
    Status,
    History,
    Callers,
    Overrides,
    SetDrained(bool),
    Block,
    Unblock,
}

impl Route {
    fn of(path: &str) -> Option<(Self, Method)> {
        let (get, post) = (Method::GET, Method::POST);
        Some(match path {
            "/livez" => (Self::Livez, get),
            "/readyz" => (Self::Readyz, get),
            "/metrics" => (Self::Metrics, get),
            "/" => (Self::File("text/html; charset=utf-8", include_str!("page/index.html")), get),
            "/page.css" => (Self::File("text/css; charset=utf-8", include_str!("page/page.css")), get),
            "/page.js" => (Self::File("text/javascript; charset=utf-8", include_str!("page/page.js")), get),
            "/status" => (Self::Private(PrivateRoute::Status), get),
            "/history" => (Self::Private(PrivateRoute::History), get),
            "/callers" => (Self::Private(PrivateRoute::Callers), get),
            "/overrides" => (Self::Private(PrivateRoute::Overrides), get),
            "/drain" => (Self::Private(PrivateRoute::SetDrained(true)), post),
            "/undrain" => (Self::Private(PrivateRoute::SetDrained(false)), post),
            "/block" => (Self::Private(PrivateRoute::Block), post),
            "/unblock" => (Self::Private(PrivateRoute::Unblock), post),
            _ => return None,
        })
    }
}

impl Admin {
    pub(super) async fn answer(self, request: Request<Incoming>, peer: IpAddr) -> Result<Page, Infallible> {
        let Some((route, method)) = Route::of(request.uri().path()) else {
            return Ok(text(StatusCode::NOT_FOUND, "try /, /metrics, /livez or /readyz"));
        };
        if request.method() != method && (request.method(), &method) != (&Method::HEAD, &Method::GET) {
            return Ok(text(StatusCode::METHOD_NOT_ALLOWED, format!("only {method} is served here")));
        }
        Ok(match (route, self.0.serving.get()) {
            (Route::Livez, _) => text(StatusCode::OK, "ok"),
            (Route::Readyz, _) => self.readyz(request.uri()),
            (Route::Metrics, _) => self.metrics().await,
            (Route::File(content_type, contents), _) => page(content_type, contents),
            (Route::Private(_), None) => text(StatusCode::SERVICE_UNAVAILABLE, "waiting for the key files"),
            (Route::Private(route), Some(serving)) => {
                let config = serving.snapshot.borrow().config.clone();
                match access::check(&request, peer, &config.admin_trusted) {
                    Err(why) => text(StatusCode::FORBIDDEN, why),
                    Ok(()) => {
                        let answer = self.private(route, serving, request).await;
                        answer.unwrap_or_else(|why| text(StatusCode::BAD_REQUEST, why))
                    }
                }
            }
        })
    }

    /// Answers `/readyz`. All gateways see the same backends and so would fail together; with
    /// `?exclude=backends` the answer is about this gateway alone.
    fn readyz(&self, uri: &Uri) -> Page {
        let unreadiness = match Query::of(uri).first("exclude").as_deref() {
            Some(b"backends") => self.0.own_unreadiness(),
            _ => self.0.unreadiness(),
        };
        match unreadiness {
            None => text(StatusCode::OK, "ok"),
            Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, why),
        }
    }

    /// The error says what is wrong with the request.
    async fn private(
        &self,
        route: PrivateRoute,
        serving: &Serving,
        request: Request<Incoming>,
    ) -> Result<Page, String> {
        let (reporter, uri) = (&self.0, request.uri().clone());
        let is_for_all = parameter(&uri, "scope").as_deref() == Some("all");
        Ok(match route {
            PrivateRoute::Status if is_for_all => json(&reporter.status_of_all(serving).await),
            PrivateRoute::Status => json(&reporter.status(serving).await),
            PrivateRoute::Callers if is_for_all => {
                json(&reporter.top_of_all(serving, &caller_query(&uri)?).await)
            }
            PrivateRoute::Callers => json(&reporter.top(serving, &caller_query(&uri)?).await),
            PrivateRoute::History => {
                let after = parameter(&uri, "after").and_then(|time| time.parse().ok());
                json(&reporter.history.borrow().after(after.unwrap_or(0)))
            }
            PrivateRoute::Overrides => json(&*serving.overrides.subscribe().borrow()),
            PrivateRoute::SetDrained(drained) => {
                let backend = parameter(&uri, "backend").and_then(|name| Endpoint::parse(&name).ok());
                let force = parameter(&uri, "force").as_deref() == Some("true");
                let drain =
                    Drain { backend: backend.ok_or("add ?backend=HOST:PORT")?, drained, force, is_for_all };
                commands::drain(serving, drain).await
            }
            PrivateRoute::Block => commands::block(serving, &reporter.shared, body(request).await?).await,
            PrivateRoute::Unblock => commands::unblock(serving, &body(request).await?).await,
        })
    }

    async fn metrics(&self) -> Page {
        let (shared, metrics) = (&self.0.shared, self.0.shared.metrics.clone());
        for (name, budget) in [
            ("header", &shared.header_budget),
            ("replay", &shared.replay_budget),
            ("event", &shared.event_budget),
            ("shared_list", &shared.shared_list_budget),
        ] {
            metrics.buffer_bytes.with_label_values(&[name]).set(budget.used() as i64);
        }
        match shared.client_certificates.soonest(1).first() {
            Some(soonest) => {
                metrics.client_certificate_expiry.with_label_values::<&str>(&[]).set(soonest.not_after)
            }
            None => metrics.client_certificate_expiry.reset(),
        }
        let serving = self.0.serving.get();
        let workers = serving.into_iter().flat_map(|serving| &serving.workers);
        metrics.tasks.set(workers.map(|worker| worker.metrics().num_alive_tasks() as i64).sum());
        let callers = match serving.map_or(0, |serving| serving.snapshot.borrow().config.callers.metrics) {
            0 => Default::default(),
            limit => {
                self.0
                    .callers(CallerQuery { limit, detailed: 0, fold_nodes: true, ..CallerQuery::default() })
                    .await
            }
        };
        // Rendering happens on another thread, because the backends' health probes run on this one.
        let Ok(Ok(rendered)) = tokio::task::spawn_blocking(move || metrics.render(&callers)).await else {
            return text(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be encoded");
        };
        page(prometheus::TEXT_FORMAT, rendered)
    }
}

fn parameter(uri: &Uri, key: &str) -> Option<String> {
    String::from_utf8(Query::of(uri).first(key)?.into()).ok()
}

fn caller_query(uri: &Uri) -> Result<CallerQuery, String> {
    let usual = CallerQuery::default();
    let number = |key, max: u64| {
        let parse = |text: String| text.parse().ok().filter(|number| *number <= max);
        parameter(uri, key)
            .map(|text| parse(text).ok_or(format!("{key} has to be from 0 to {max}")))
            .transpose()
    };
    let sort = parameter(uri, "sort").map(|name| clap::ValueEnum::from_str(&name, true)).transpose()?;
    Ok(CallerQuery {
        seconds: number("seconds", MAX_HISTORY.as_secs())?.unwrap_or(usual.seconds),
        fold_nodes: parameter(uri, "foldNodes").as_deref() == Some("true"),
        user: parameter(uri, "user"),
        sort: sort.unwrap_or(usual.sort),
        limit: number("limit", MAX_CALLERS as u64)?.map_or(usual.limit, |limit| limit as usize),
        detailed: number("detailed", usual.detailed as u64)?.map_or(usual.detailed, |count| count as usize),
    })
}

async fn body<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T, String> {
    let body = Limited::new(request.into_body(), MAX_BODY).collect().await;
    let body = body.map_err(|_| format!("the body is incomplete, or larger than {MAX_BODY} bytes"))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|error| format!("the body is not valid: {error}"))
}

const MAX_BODY: usize = 64 * 1024;
