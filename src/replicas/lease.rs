//! A replica's Lease. What it reports is in one annotation, as JSON with a format version:
//!
//! `{"version":1,"load":120.5,"address":"10.0.0.1:8443"}`
//!
//! `load` and `address` are null for a replica that does not balance or publish. A later release may
//! add members to version 1, but may not change these.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::cluster::{ApiClient, ApiError, MANAGER};
use crate::kube::items;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    /// Requests a second.
    pub load: Option<f64>,
    pub address: Option<SocketAddr>,
}

#[derive(Clone, Debug)]
pub struct Lease {
    pub name: String,
    pub version: String,
    pub report: Report,
}

pub const RENEWAL: Duration = Duration::from_secs(2);
/// Four renewals. With a round to notice the last and one to act, a dead replica is gone in 12 s.
pub const LIFE: Duration = Duration::from_secs(8);

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/evenkeel/leases";
const ANNOTATION: &str = "evenkeel/report";

pub async fn renew(api: &mut ApiClient, name: &str, report: &Report) -> Result<(), ApiError> {
    let report = json!({"version": 1, "load": report.load, "address": report.address.map(|address| address.to_string())});
    let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "annotations": {ANNOTATION: report.to_string()}},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": LIFE.as_secs(), "renewTime": now},
    });
    api.apply(&format!("{LEASES}/{name}"), MANAGER, &lease).await
}

/// Those that are malformed, or in a format from the future, are left out.
pub async fn list(api: &mut ApiClient) -> Result<Vec<Lease>, ApiError> {
    Ok(items(&api.get(LEASES).await?["items"]).filter_map(parse).collect())
}

/// With a `version`, only if it has not been renewed since.
pub async fn delete(api: &mut ApiClient, name: &str, version: Option<&str>) -> Result<(), ApiError> {
    match api
        .delete(&format!("{LEASES}/{name}"), &json!({"preconditions": {"resourceVersion": version}}))
        .await
    {
        Err(ApiError::Conflict) => Ok(()),
        outcome => outcome,
    }
}

fn parse(lease: &Value) -> Option<Lease> {
    let metadata = &lease["metadata"];
    let report: Value = serde_json::from_str(metadata["annotations"][ANNOTATION].as_str()?).ok()?;
    let load = match &report["load"] {
        Value::Null => None,
        load => Some(load.as_f64().filter(|load| (0.0..1e9).contains(load))?),
    };
    let address = match &report["address"] {
        Value::Null => None,
        address => Some(address.as_str()?.parse().ok()?),
    };
    let text = |key: &str| metadata[key].as_str().map(str::to_owned);
    (report["version"] == 1).then_some(Lease {
        name: text("name")?,
        version: text("resourceVersion")?,
        report: Report { load, address },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(text: &str) -> Option<Report> {
        parse(&json!({"metadata": {"name": "a", "resourceVersion": "1", "annotations": {"evenkeel/report": text}}})).map(|lease| lease.report)
    }

    #[test]
    fn format_1_stays_readable_and_nonsense_is_ignored() {
        let whole = Report { load: Some(120.5), address: "10.0.0.1:8443".parse().ok() };
        assert_eq!(
            report(r#"{"version":1,"load":120.5,"address":"10.0.0.1:8443","later":true}"#),
            Some(whole)
        );
        assert_eq!(
            report(r#"{"version":1,"load":null,"address":null}"#),
            Some(Report { load: None, address: None })
        );
        for text in [
            "",
            "[]",
            r#"{"version":2,"load":1}"#,
            r#"{"version":1,"load":-1}"#,
            r#"{"version":1,"load":1e300}"#,
            r#"{"version":1,"address":"a"}"#,
        ] {
            assert_eq!(report(text), None, "{text}");
        }
    }
}
