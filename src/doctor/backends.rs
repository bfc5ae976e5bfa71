//! Checks that the apiservers are reachable and ready, and that there are enough of them.

use futures_util::future::join_all;
use http::StatusCode;

use super::certificates::check_dates;
use super::finding::{Check, FIX_OTHERS_FIRST, Finding, fault_and_remedy};
use super::server::Server;
use crate::cluster::{Condition, DialError, failed_checks};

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
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)
                if server.pki.assertion_method.is_none() =>
            {
                let why = "it answers, but anonymous callers may not ask for /readyz";
                check.skip(
                    name,
                    why,
                    "allow that if you can, so that the gateway sees a start and a shutdown",
                );
                continue;
            }
            (StatusCode::LOOP_DETECTED, _) => {
                check.error(name, Condition::Gateway, "list only apiservers as backends")
            }
            (status, failed) if failed.is_empty() => check.error(
                name,
                format!("its /readyz answers with status {}", status.as_u16()),
                "check that it is an apiserver, and that it accepts the gateway's credential",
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
            "run three apiservers, and list them all as backends, unless this is a load balancer in front of several",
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
