//! Checks that the apiservers are reachable and ready, that there are enough of them, and that pods can reach them.

use futures_util::future::join_all;
use http::StatusCode;

use super::bypass::is_goaway_eligible;
use super::certificates::check_dates;
use super::finding::{Check, FIX_OTHERS_FIRST, Finding, fault_and_remedy};
use super::server::{Server, first_answer};
use crate::cluster::{Condition, DialError, failed_checks, ready_addresses, slices_path};
use crate::config::{Config, Endpoint};

pub async fn readiness(mut check: Check, servers: &mut [Server]) -> Vec<Finding> {
    let answers = join_all(servers.iter().map(async |server| {
        let certificate = server.open(&server.pki.without_certificate.http1).await?.certificate;
        Ok::<_, DialError>((certificate, server.readyz().await?))
    }));
    for (answer, server) in answers.await.into_iter().zip(servers.iter_mut()) {
        let name = server.name();
        let (certificate, answer) = match answer {
            Ok(answered) => answered,
            Err(error) => {
                let text = error.to_string();
                let (fault, remedy) = fault_and_remedy(&text, remedy(&error));
                check.error(name, fault, remedy);
                server.unreadable = Some("it cannot be reached");
                continue;
            }
        };
        check_dates(&mut check, &format!("{name}'s certificate"), certificate.as_slice());
        let body = String::from_utf8_lossy(answer.body());
        match (answer.status(), failed_checks(&body).join(", ")) {
            (status, _) if status.is_success() => continue,
            (StatusCode::LOOP_DETECTED, _) => {
                check.error(name, Condition::Gateway, "list only apiservers as backends")
            }
            (status, failed) if failed.is_empty() => check.error(
                name,
                format!("its /readyz answers with status {}", status.as_u16()),
                "check that it is an apiserver, and that it accepts the front-proxy certificate",
            ),
            (_, failed) if failed.contains("etcd") => check.error(
                name,
                Condition::NotReady(failed),
                "check etcd's health, and this apiserver's --etcd-servers and its network path to etcd",
            ),
            (_, failed) => check.error(
                name,
                Condition::NotReady(failed),
                "wait if it is starting or stopping, or else read its log",
            ),
        }
        server.unreadable = Some("it is not ready");
    }
    check.or_passed(format!("{} of {0} are ready", servers.len()))
}

fn remedy(error: &DialError) -> &'static str {
    match error {
        DialError::Refused => "start its apiserver, or correct the address",
        DialError::Tls(_) => "check its --tls-cert-file, and the clocks of both hosts",
        _ => "check its host, the address, and any firewall in between",
    }
}

pub fn redundancy(servers: &[Server]) -> Vec<Finding> {
    let mut check = Check::new("redundancy");
    let ready: Vec<_> =
        servers.iter().filter(|server| server.unreadable.is_none()).map(Server::name).collect();
    match ready[..] {
        [] => check.skip("the backends", "none is ready", FIX_OTHERS_FIRST),
        [only] => check.warn(
            only,
            "with a single apiserver there is nothing to fail over to: while it restarts, requests fail, and \
             watches may have to list again. Running pods are not affected",
            "run three apiservers, and list them all as backends",
        ),
        [first, second] => check.warn(
            format!("{first} and {second}"),
            "with two apiservers, clients survive the restart or death of one, but not a failure during the \
             other's restart. If etcd has only these two hosts, losing either host stops the cluster",
            "run three apiservers, and list them all as backends",
        ),
        _ => {}
    }
    check.or_passed(format!("{} apiservers: one can fail while another restarts", ready.len()))
}

/// Checks the endpoints of the `kubernetes` Service. `server_at` makes a client for an address that need not
/// be a backend's.
pub async fn service_endpoints(
    config: &Config,
    servers: &[Server],
    server_at: impl Fn(Endpoint) -> Server,
) -> Vec<Finding> {
    const SERVICE: &str = "the kubernetes Service";
    let mut check = Check::new("service-endpoints");
    let listed = match first_answer(servers, &slices_path("default", "kubernetes")).await {
        Ok(slices) => ready_addresses(&slices),
        Err(why) => return check.skip_all(SERVICE, why),
    };
    if listed.is_empty() {
        let remedy =
            "check the apiservers' --endpoint-reconciler-type, or run the gateway with --publish-endpoints";
        check.warn(SERVICE, "it has no endpoints, so pods cannot reach the API", remedy);
    }
    let others: Vec<_> = listed.iter().map(|address| server_at((*address).into())).collect();
    let connections =
        join_all(others.iter().map(|other| other.open(&other.pki.without_certificate.http1))).await;
    for (other, connection) in others.iter().zip(connections) {
        let backends = servers.iter().map(|server| &server.backend.config.endpoint);
        if let Err(error) = connection {
            check.warn(
                other.name(),
                format!("{SERVICE} lists it, but {error}. Pods that are sent there fail"),
                "if it has just died it leaves the list within 15 s; if not, check the apiservers' \
                 --advertise-address and --endpoint-reconciler-type",
            );
        } else if config.replicas.publish.is_none()
            && !is_goaway_eligible(&other.backend.config.endpoint, backends).await
        {
            let why = format!("{SERVICE} lists it, and it is not a backend");
            check.skip(other.name(), why, "if it is an apiserver, add it to the backends");
        }
    }
    check.or_passed(format!("{} of {0} endpoints of {SERVICE} answer", others.len()))
}
