//! Checks that the gateway has the rights of `deploy/impersonate.yaml`.

use futures_util::future::join_all;
use http::StatusCode;

use super::finding::{Check, FIX_OTHERS_FIRST, Finding, fault_and_remedy};
use super::server::Server;
use crate::auth::CheckError;
use crate::cluster::FrontProxyTrust;
use crate::config::ClusterConfig;

pub async fn examine(config: &ClusterConfig, servers: &mut [Server]) -> Vec<Finding> {
    const APPLY: &str = "apply deploy/impersonate.yaml";
    let mut check = Check::new("impersonation");
    let results = join_all(servers.iter().map(async |server| {
        server.unreadable.map_or(Ok(()), |why| Err(CheckError::Inconclusive(why.into())))?;
        let trust = FrontProxyTrust::establish(&server.backend, config, &server.pki, None).await?;
        let review =
            server.review_access().await.map_err(|error| CheckError::Unanswered(error.to_string()))?;
        Ok((trust.check.may_act_as_admin, review))
    }));
    for (result, server) in results.await.into_iter().zip(servers.iter_mut()) {
        match result {
            Ok((may_act_as_admin, review)) => {
                if review != StatusCode::CREATED {
                    let fault = format!(
                        "it answers the gateway's SubjectAccessReview with status {}, so `kubectl --as` will fail",
                        review.as_u16()
                    );
                    check.error(server.name(), fault, APPLY);
                }
                if !may_act_as_admin {
                    check.warn(
                        server.name(),
                        "the gateway may not impersonate system:masters, so it cannot serve that group's members or \
                         compare the backends",
                        "nothing is to be done if you have narrowed its role on purpose",
                    );
                    server.unreadable = Some("the gateway may not impersonate system:masters");
                }
            }
            Err(CheckError::Inconclusive(why) | CheckError::Unanswered(why)) => {
                check.skip(server.name(), why, FIX_OTHERS_FIRST)
            }
            Err(CheckError::Rejected(why)) => {
                let (fault, remedy) = fault_and_remedy(&why, APPLY);
                check.error(server.name(), fault, remedy);
                server.unreadable = Some("it does not let the gateway impersonate");
            }
        }
    }
    check.or_passed("every apiserver lets the gateway impersonate users and review their rights")
}
