//! Calls the Kubernetes API as the gateway's own user, through whichever backend can serve.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::watch;

use super::backend_state::BackendState;
use super::control_connection::ControlConnection;
use super::front_proxy_trust::FrontProxyTrust;
use super::snapshot::ClusterSnapshot;
use crate::auth::User;
use crate::config::ClusterConfig;
use crate::kube::objects::ServerSideApply;
use crate::kube::status::Status;

pub struct ApiClient {
    snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    /// The open connection, and the `FrontProxyTrust` under which it was opened.
    connection: Option<(ControlConnection, Arc<FrontProxyTrust>)>,
    /// The kind of error that was logged last, so that a lasting error is logged only once.
    reported_error: Option<std::mem::Discriminant<ApiError>>,
    unanswered_rounds: u32,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}; run `kubectl apply -f deploy/rbac.yaml`")]
    NotSetUp(String),
    #[error("the object was changed by another writer")]
    Conflict,
    #[error("{0}")]
    Rejected(String),
    #[error("no answer: {0}")]
    Unanswered(String),
}

impl ApiClient {
    pub fn new(snapshot: watch::Receiver<Arc<ClusterSnapshot>>) -> Self {
        Self { snapshot, connection: None, reported_error: None, unanswered_rounds: 0, timeout: TIMEOUT }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Watches on the connection of the last call, and returns at the first event or the watch's end. The target has
    /// to set `timeoutSeconds`, and the caller a deadline.
    pub async fn until_event(&mut self, target: &str) -> Result<(), ApiError> {
        let unanswered = |why: &str| ApiError::Unanswered(why.into());
        let (connection, trust) = self.connection.take().ok_or(unanswered("the connection has closed"))?;
        let snapshot = self.snapshot.borrow().clone();
        let is_trusted =
            |state: &&BackendState| state.trust.as_ref().is_ok_and(|own| Arc::ptr_eq(own, &trust));
        let Some(state) = snapshot.backends.iter().find(is_trusted) else { return Ok(()) };
        let target = target.parse().map_err(|_| unanswered("the list's version is not valid"))?;
        let request = ControlConnection::request(&state.backend, Method::GET, target);
        let request = trust.check.identity_headers.assert(&User::gateway(), request).into_request();
        connection.until_event(request).await.map_err(|status| match status {
            Some(StatusCode::FORBIDDEN) => ApiError::NotSetUp("the gateway's user may not watch".into()),
            Some(status) => unanswered(status.as_str()),
            None => unanswered("the connection has closed"),
        })
    }

    /// Returns `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>, ApiError> {
        let Some(body) = self.call(Method::GET, path, String::new()).await? else { return Ok(None) };
        serde_json::from_slice(&body)
            .map_err(|error| ApiError::Rejected(format!("the answer to {path} cannot be read: {error}")))
    }

    /// Creates or updates an object. A `resourceVersion` in it makes the write conditional.
    pub async fn apply<T: ServerSideApply>(
        &mut self,
        path: &str,
        manager: &str,
        object: &T,
    ) -> Result<(), ApiError> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct WithType<'a, T> {
            api_version: &'static str,
            kind: &'static str,
            #[serde(flatten)]
            object: &'a T,
        }
        let body = json!(WithType { api_version: T::API_VERSION, kind: T::KIND, object }).to_string();
        match self.call(Method::PATCH, &format!("{path}?fieldManager={manager}&force=true"), body).await? {
            Some(_) => Ok(()),
            None => Err(ApiError::NotSetUp(format!("the namespace of {path} does not exist"))),
        }
    }

    /// With a `version`, the object is deleted only if it still has that version.
    pub async fn delete(&mut self, path: &str, version: Option<&str>) -> Result<(), ApiError> {
        let options = json!({"preconditions": {"resourceVersion": version}});
        self.call(Method::DELETE, path, options.to_string()).await.map(drop)
    }

    pub fn config(&self) -> Arc<ClusterConfig> {
        self.snapshot.borrow().config.clone()
    }

    /// Logs the outcome of a round of API calls, if it is of a different kind than the last one logged.
    pub fn log_outcome(&mut self, error: Option<&ApiError>) {
        // The first three unanswered rounds are ignored. The probes already report a backend's restart, and it must not
        // cause an earlier warning to be logged again.
        self.unanswered_rounds =
            if let Some(ApiError::Unanswered(_)) = error { self.unanswered_rounds + 1 } else { 0 };
        if (1..4).contains(&self.unanswered_rounds) {
            return;
        }
        let before = std::mem::replace(&mut self.reported_error, error.map(std::mem::discriminant));
        match error {
            _ if before == self.reported_error => {}
            Some(error) => tracing::warn!(
                cluster = self.config().name(),
                reason = error.to_string().as_str(),
                "the gateway's own API calls are failing; it continues to serve clients"
            ),
            None => tracing::info!(cluster = self.config().name(), "the gateway's own API calls work now"),
        }
    }

    /// Returns the body of a success, or `None` for a 404.
    async fn call(&mut self, method: Method, target: &str, body: String) -> Result<Option<Bytes>, ApiError> {
        let unanswered = |why: &dyn std::fmt::Display| ApiError::Unanswered(why.to_string());
        let snapshot = self.snapshot.borrow().clone();
        // With every backend drained, a gateway still has to be able to learn of the undrain.
        let has_usable = snapshot.backends.iter().any(|state| state.usable);
        let candidates: Vec<_> = snapshot
            .backends
            .iter()
            .filter(|state| state.usable || !has_usable && state.drained && state.is_ready())
            .filter_map(|state| Some((&state.backend, state.trust.as_ref().ok()?)))
            .collect();
        let open = self.connection.take().and_then(|(connection, trust)| {
            Some((connection, *candidates.iter().find(|(_, own)| Arc::ptr_eq(own, &trust))?))
        });
        let time_limit = self.timeout;
        let exchange = async {
            let (mut connection, (backend, trust)) = match open {
                Some(open) => open,
                None => {
                    let (backend, trust) =
                        *fastrand::choice(&candidates).ok_or_else(|| unanswered(&"no backend can serve"))?;
                    let connection = ControlConnection::open(
                        backend,
                        trust.pki.front_proxy(&backend.config).http1.clone(),
                        TIMEOUT,
                    )
                    .await
                    .map_err(|error| unanswered(&error))?;
                    (connection, (backend, trust))
                }
            };
            let mut request = ControlConnection::request(
                backend,
                method.clone(),
                target.parse().map_err(|error| unanswered(&error))?,
            );
            if method == Method::PATCH {
                request
                    .headers_mut()
                    .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/apply-patch+yaml"));
            }
            let request = trust.check.identity_headers.assert(&User::gateway(), request).into_request();
            let answer = connection.call(request, body).await.map_err(|error| unanswered(&error))?;
            // The connection to an overloaded or failing backend is dropped, because another backend may do better.
            let is_well =
                !answer.status().is_server_error() && answer.status() != StatusCode::TOO_MANY_REQUESTS;
            self.connection = is_well.then(|| (connection, trust.clone()));
            Ok(answer)
        };
        let answer = tokio::time::timeout(time_limit, Box::pin(exchange))
            .await
            .map_err(|error| unanswered(&error))??;
        let message =
            || Status::parse(answer.body()).map_or(answer.status().to_string(), |status| status.message);
        match answer.status() {
            status if status.is_success() => Ok(Some(answer.into_body())),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::FORBIDDEN => Err(ApiError::NotSetUp(message())),
            StatusCode::CONFLICT => Err(ApiError::Conflict),
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(ApiError::Unanswered(message()))
            }
            _ => Err(ApiError::Rejected(message())),
        }
    }
}

/// This is short enough that a frozen backend makes a Lease miss one renewal, but not expire.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The field manager name for the objects that the gateways write.
pub const FIELD_MANAGER: &str = "evenkeel";
