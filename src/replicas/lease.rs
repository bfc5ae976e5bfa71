//! A replica's Lease. The replica's report is in one annotation, as JSON with a format version:
//!
//! `{"version":1,"load":120.5,"address":"10.0.0.1:8443"}`
//!
//! `load` and `address` are null for a replica that does not balance or publish. A later release may
//! add members to version 1, but may not change these.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cluster::{ApiClient, ApiError, FIELD_MANAGER};
use crate::kube::objects::{Lease, LeaseSpec, List, ObjectMeta};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    /// The replica's load, in requests per second.
    pub load: Option<f64>,
    pub address: Option<SocketAddr>,
}

#[derive(Clone, Debug)]
pub struct PeerLease {
    pub name: String,
    pub version: String,
    pub report: Report,
}

pub const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// A Lease lasts for four renewal intervals. Peers need one more interval to notice the last renewal and one
/// to act, so a dead replica is removed within 12 s.
pub const LEASE_DURATION: Duration = Duration::from_secs(8);

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/evenkeel/leases";
const ANNOTATION: &str = "evenkeel/report";

/// The annotation's contents.
#[derive(Deserialize, Serialize)]
struct StoredReport {
    version: u32,
    load: Option<f64>,
    address: Option<SocketAddr>,
}

pub async fn renew(api: &mut ApiClient, name: &str, report: &Report) -> Result<(), ApiError> {
    let report = json!(StoredReport { version: 1, load: report.load, address: report.address }).to_string();
    let lease = Lease {
        metadata: ObjectMeta {
            name: name.into(),
            annotations: [(ANNOTATION.into(), report)].into(),
            ..ObjectMeta::default()
        },
        spec: LeaseSpec {
            holder_identity: name.into(),
            lease_duration_seconds: LEASE_DURATION.as_secs(),
            renew_time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
        },
    };
    api.apply(&format!("{LEASES}/{name}"), FIELD_MANAGER, &lease).await
}

/// Lists the replicas' Leases, except those whose reports are malformed or in a later format.
pub async fn list(api: &mut ApiClient) -> Result<Vec<PeerLease>, ApiError> {
    let list = api.get::<List<Lease>>(LEASES).await?;
    Ok(list.into_iter().flat_map(|list| list.items).filter_map(parse).collect())
}

/// Deletes a Lease. If `version` is given, it is deleted only if it has not been renewed since that version.
pub async fn delete(api: &mut ApiClient, name: &str, version: Option<&str>) -> Result<(), ApiError> {
    match api.delete(&format!("{LEASES}/{name}"), version).await {
        Err(ApiError::Conflict) => Ok(()),
        outcome => outcome,
    }
}

fn parse(Lease { metadata, .. }: Lease) -> Option<PeerLease> {
    let StoredReport { version, load, address } =
        serde_json::from_str(metadata.annotations.get(ANNOTATION)?).ok()?;
    let is_valid = version == 1 && load.is_none_or(|load| (0.0..1e9).contains(&load));
    is_valid.then_some(PeerLease {
        name: metadata.name,
        version: metadata.resource_version,
        report: Report { load, address },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(text: &str) -> Option<Report> {
        let lease = json!({"metadata": {"name": "a", "resourceVersion": "1", "annotations": {"evenkeel/report": text}}});
        parse(serde_json::from_value(lease).unwrap()).map(|lease| lease.report)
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
