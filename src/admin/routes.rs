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
use super::gateway::{GatewayReporter, Serving};
use super::pages::{Page, json, page, text};
use super::reporter::Reporter;
use super::scrape::scrape;
use crate::callers::MAX_HISTORY;
use crate::callers::report::{CallerQuery, MAX_CALLERS};
use crate::config::Endpoint;
use crate::kube::query::Query;

#[derive(Clone)]
pub struct Admin(pub Rc<GatewayReporter>);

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
        let name = parameter(request.uri(), "cluster");
        let cluster = self.0.find(name.as_deref());
        Ok(match (route, self.0.serving.get()) {
            (Route::Livez, _) => text(StatusCode::OK, "ok"),
            (Route::File(content_type, contents), _) => page(content_type, contents),
            // These two are public, and the reason why a cluster is not served may quote its files.
            (Route::Readyz, _) if cluster.is_err() => {
                text(StatusCode::SERVICE_UNAVAILABLE, "no such cluster is served")
            }
            (Route::Metrics, _) if cluster.is_err() => {
                text(StatusCode::NOT_FOUND, "no such cluster is served")
            }
            (Route::Readyz, _) => self.readyz(request.uri(), cluster.ok().flatten()),
            (Route::Metrics, _) => scrape(&self.0, name.and(cluster.ok().flatten())).await,
            (Route::Private(_), None) => text(StatusCode::SERVICE_UNAVAILABLE, "waiting for the key files"),
            (Route::Private(route), Some(serving)) => {
                let config = self.0.config.borrow().clone();
                let answer = match (access::check(&request, peer, &config.admin_trusted), cluster) {
                    (Err(why), _) => Ok(text(StatusCode::FORBIDDEN, why)),
                    (Ok(()), Err(why)) => Ok(text(StatusCode::NOT_FOUND, why)),
                    (Ok(()), Ok(Some(cluster))) => about_one(route, &cluster, request).await,
                    (Ok(()), Ok(None)) => self.about_all(route, serving, request.uri()).await,
                };
                answer.unwrap_or_else(|why| text(StatusCode::BAD_REQUEST, why))
            }
        })
    }

    /// Answers `/readyz`. All gateways see the same backends and so would fail together; with `?exclude=backends` the
    /// answer is about this gateway alone. So it is among named clusters, unless the request names one.
    fn readyz(&self, uri: &Uri, cluster: Option<Rc<Reporter>>) -> Page {
        let cluster = cluster.filter(|_| parameter(uri, "exclude").as_deref() != Some("backends"));
        match self.0.unreadiness().or_else(|| cluster?.unreadiness()) {
            None => text(StatusCode::OK, "ok"),
            Some(why) => text(StatusCode::SERVICE_UNAVAILABLE, why),
        }
    }

    /// Answers a request that names none of the named clusters. Other gateways can be asked only through one cluster's API.
    async fn about_all(&self, route: PrivateRoute, serving: &Serving, uri: &Uri) -> Result<Page, String> {
        match route {
            PrivateRoute::Status => Ok(json(&self.0.overview(serving))),
            PrivateRoute::Callers => Ok(json(&self.0.top(&caller_query(uri)?).await)),
            _ => {
                Err("this gateway has named clusters; choose one with --cluster, or with ?cluster=NAME"
                    .into())
            }
        }
    }
}

/// The error says what is wrong with the request.
async fn about_one(
    route: PrivateRoute,
    reporter: &Reporter,
    request: Request<Incoming>,
) -> Result<Page, String> {
    let uri = request.uri().clone();
    let is_for_all = parameter(&uri, "scope").as_deref() == Some("all");
    Ok(match route {
        PrivateRoute::Status if is_for_all => json(&reporter.status_of_all().await),
        PrivateRoute::Status => json(&reporter.status().await),
        PrivateRoute::Callers if is_for_all => json(&reporter.top_of_all(&caller_query(&uri)?).await),
        PrivateRoute::Callers => json(&reporter.top(&caller_query(&uri)?).await),
        PrivateRoute::History => {
            let after = parameter(&uri, "after").and_then(|time| time.parse().ok());
            json(&reporter.history.borrow().after(after.unwrap_or(0)))
        }
        PrivateRoute::Overrides => json(&*reporter.overrides.subscribe().borrow()),
        PrivateRoute::SetDrained(drained) => {
            let backend = parameter(&uri, "backend").and_then(|name| Endpoint::parse(&name).ok());
            let force = parameter(&uri, "force").as_deref() == Some("true");
            let drain =
                Drain { backend: backend.ok_or("add ?backend=HOST:PORT")?, drained, force, is_for_all };
            commands::drain(reporter, drain).await
        }
        PrivateRoute::Block => commands::block(reporter, body(request).await?).await,
        PrivateRoute::Unblock => commands::unblock(reporter, &body(request).await?).await,
    })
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
