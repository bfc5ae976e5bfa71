//! Calls the Kubernetes API as the gateway's own user, through whichever backend can serve.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, StatusCode, header};
use serde_json::Value;
use tokio::sync::watch;

use super::control_connection::ControlConnection;
use super::snapshot::ClusterSnapshot;
use crate::auth::{FrontProxyTrust, User};

pub struct ApiClient {
    snapshot: watch::Receiver<Arc<ClusterSnapshot>>,
    /// With the pass that it was opened under.
    connection: Option<(ControlConnection, Arc<FrontProxyTrust>)>,
    /// What has been reported, so that each trouble is reported once.
    reported_error: Option<std::mem::Discriminant<ApiError>>,
    unanswered_rounds: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}; run `kubectl apply -f deploy/rbac.yaml`")]
    NotSetUp(String),
    #[error("another writer came first")]
    Conflict,
    #[error("{0}")]
    Rejected(String),
    #[error("no answer: {0}")]
    Unanswered(String),
}

impl ApiClient {
    pub fn new(snapshot: watch::Receiver<Arc<ClusterSnapshot>>) -> Self {
        Self { snapshot, connection: None, reported_error: None, unanswered_rounds: 0 }
    }

    /// `Null` if there is no such object.
    pub async fn get(&mut self, path: &str) -> Result<Value, ApiError> {
        self.call(Method::GET, path, None).await
    }

    /// Creates or updates. A `resourceVersion` in the object makes it conditional.
    pub async fn apply(&mut self, path: &str, manager: &str, object: &Value) -> Result<(), ApiError> {
        match self
            .call(Method::PATCH, &format!("{path}?fieldManager={manager}&force=true"), Some(object))
            .await?
        {
            Value::Null => Err(ApiError::NotSetUp(format!("the namespace of {path} does not exist"))),
            _ => Ok(()),
        }
    }

    pub async fn delete(&mut self, path: &str, options: &Value) -> Result<(), ApiError> {
        self.call(Method::DELETE, path, Some(options)).await.map(drop)
    }

    /// Logs a round's outcome if it differs in kind from the last.
    pub fn note(&mut self, error: Option<&ApiError>) {
        // A backend's restart is reported by its probe, and must not bring the other warnings round again.
        self.unanswered_rounds =
            if let Some(ApiError::Unanswered(_)) = error { self.unanswered_rounds + 1 } else { 0 };
        if (1..4).contains(&self.unanswered_rounds) {
            return;
        }
        let before = std::mem::replace(&mut self.reported_error, error.map(std::mem::discriminant));
        match error {
            _ if before == self.reported_error => {}
            Some(error) => tracing::warn!(
                reason = error.to_string().as_str(),
                "the gateway's own API calls fail; it serves on"
            ),
            None => tracing::info!("the gateway's own API calls work now"),
        }
    }

    async fn call(&mut self, method: Method, target: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let unanswered = |why: &dyn std::fmt::Display| ApiError::Unanswered(why.to_string());
        let snapshot = self.snapshot.borrow().clone();
        let able: Vec<_> = snapshot
            .backends
            .iter()
            .filter(|m| m.usable)
            .filter_map(|m| Some((&m.backend, m.trust.as_ref().ok()?)))
            .collect();
        let open = self.connection.take().and_then(|(connection, trust)| {
            Some((connection, *able.iter().find(|(_, own)| Arc::ptr_eq(own, &trust))?))
        });
        let exchange = async {
            let (mut connection, (backend, trust)) = match open {
                Some(open) => open,
                None => {
                    let (backend, trust) =
                        *fastrand::choice(&able).ok_or_else(|| unanswered(&"no backend can serve"))?;
                    let connection =
                        ControlConnection::open(backend, trust.pki.front_proxy.http1.clone(), TIMEOUT)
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
            let request = trust.identity_headers.assert(&User::gateway(), request).into_request();
            let answer = connection
                .call(request, body.map(Value::to_string).unwrap_or_default())
                .await
                .map_err(|error| unanswered(&error))?;
            // Another backend may do better than one that is overloaded.
            let is_well =
                !answer.status().is_server_error() && answer.status() != StatusCode::TOO_MANY_REQUESTS;
            self.connection = is_well.then(|| (connection, trust.clone()));
            Ok(answer)
        };
        let answer = tokio::time::timeout(TIMEOUT, exchange).await.map_err(|error| unanswered(&error))??;
        let object: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        let message = || object["message"].as_str().map_or(answer.status().to_string(), str::to_owned);
        match answer.status() {
            status if status.is_success() && object.is_object() => Ok(object),
            StatusCode::NOT_FOUND => Ok(Value::Null),
            StatusCode::FORBIDDEN => Err(ApiError::NotSetUp(message())),
            StatusCode::CONFLICT => Err(ApiError::Conflict),
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(ApiError::Unanswered(message()))
            }
            _ => Err(ApiError::Rejected(message())),
        }
    }
}

/// Short enough that a frozen backend costs a Lease one renewal, not its life.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The field manager of what the gateways write.
pub const MANAGER: &str = "evenkeel";
