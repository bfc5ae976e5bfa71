//! Checks that the apiservers agree with one another, so that it does not matter which of them a request reaches.

use std::collections::BTreeSet;

use base64::prelude::*;
use futures_util::future::join_all;
use http::Method;

use super::documents::{
    ApiGroupDiscovery, ApiVersionDiscovery, KeyReference, KeySet, OpenIdConfiguration, TokenRequest,
    VersionInfo,
};
use super::finding::{Check, FIX_OTHERS_FIRST, Finding};
use super::server::Server;
use crate::kube::objects::{List, PartialObject};

/// One server's answer to a question.
#[derive(Clone)]
pub struct Observation<'a, T> {
    pub name: &'a str,
    pub value: T,
}

/// Asks every server the same question. Returns each answer that differs from the most common one, paired
/// with an example of the most common one.
pub async fn compare<'a, T: Clone + PartialEq>(
    check: &mut Check,
    servers: &'a [Server],
    ask: impl AsyncFn(&Server) -> Result<T, String>,
) -> Vec<(Observation<'a, T>, Observation<'a, T>)> {
    outliers(&survey(check, servers, ask).await)
}

/// Collects every server's answer. A server that does not answer is recorded as not checked.
async fn survey<'a, T>(
    check: &mut Check,
    servers: &'a [Server],
    ask: impl AsyncFn(&Server) -> Result<T, String>,
) -> Vec<Observation<'a, T>> {
    let mut observations = Vec::new();
    for (server, answer) in servers.iter().zip(join_all(servers.iter().map(|server| ask(server))).await) {
        match answer {
            Ok(value) => observations.push(Observation { name: server.name(), value }),
            Err(why) => check.skip(server.name(), why, FIX_OTHERS_FIRST),
        }
    }
    if let [only] = &observations[..] {
        check.skip(
            only.name,
            "there is no other apiserver to compare it with",
            "list all apiservers as backends",
        );
    }
    observations
}

fn outliers<'a, T: Clone + PartialEq>(
    observations: &[Observation<'a, T>],
) -> Vec<(Observation<'a, T>, Observation<'a, T>)> {
    let votes = |observation: &&Observation<'_, T>| {
        observations.iter().filter(|other| other.value == observation.value).count()
    };
    let Some(usual) = observations.iter().rev().max_by_key(votes) else { return Vec::new() };
    observations
        .iter()
        .filter(|observation| observation.value != usual.value)
        .map(|odd| (odd.clone(), usual.clone()))
        .collect()
}

pub async fn cluster(servers: &[Server]) -> Vec<Finding> {
    let mut check = Check::new("cluster");
    let uid = async |server: &Server| {
        Ok(server.get::<PartialObject>("/api/v1/namespaces/kube-system").await?.metadata.uid)
    };
    for (odd, usual) in compare(&mut check, servers, uid).await {
        check.error(
            odd.name,
            format!(
                "it belongs to another cluster than {}: their kube-system namespaces are {} and {}",
                usual.name, odd.value, usual.value
            ),
            "remove it from the backends, or correct its --etcd-servers and --etcd-prefix",
        );
    }
    check.or_passed("the apiservers belong to one cluster")
}

pub async fn service_account_keys(servers: &[Server]) -> Vec<Finding> {
    const COPY: &str =
        "copy sa.key and sa.pub from a master that has the right keys, and restart this apiserver";
    let mut check = Check::new("service-account-keys");
    let (keys, mut issuers) = (survey(&mut check, servers, key_ids).await, Vec::new());
    for (odd, usual) in outliers(&keys) {
        let fault = format!(
            "its service-account keys differ from those of {}, so tokens get \"Unauthorized\" at random",
            usual.name
        );
        check.error(odd.name, fault, COPY);
    }
    for server in servers {
        let name = server.name();
        let Some(accepted) = keys.iter().find(|observation| observation.name == name) else { continue };
        match server.get("/.well-known/openid-configuration").await {
            Ok(OpenIdConfiguration { issuer }) => issuers.push(Observation { name, value: issuer }),
            Err(why) => check.skip(name, why, "check its --service-account-issuer, and read its log"),
        }
        match signing_key_id(server).await {
            Ok(signing) if accepted.value.contains(&signing) => {}
            Ok(_) => check.error(
                name,
                "it signs tokens with a service-account key that it does not accept itself",
                COPY,
            ),
            Err(why) => check.skip(
                format!("the signing key of {name}"),
                why,
                "run this again once a controller-manager has made the service account kube-system/default",
            ),
        }
    }
    for (odd, usual) in outliers(&issuers) {
        let fault =
            format!("its token issuer is {:?}, and that of {} is {:?}", odd.value, usual.name, usual.value);
        check.warn(
            odd.name,
            fault,
            "unless each accepts the other's issuer too, give all apiservers the same --service-account-issuer",
        );
    }
    check.or_passed("the apiservers sign and accept tokens with the same keys")
}

pub async fn versions(servers: &[Server]) -> Vec<Finding> {
    let mut check = Check::new("version");
    let version = async |server: &Server| {
        let info: VersionInfo = server.get("/version").await?;
        Ok(match info.emulation_minor {
            Some(emulated) if info.minor.as_ref() != Some(&emulated) => {
                format!("{} as 1.{emulated}", info.git_version)
            }
            _ => info.git_version,
        })
    };
    for (odd, usual) in compare(&mut check, servers, version).await {
        let fault = format!("it runs {}, and {} runs {}", odd.value, usual.name, usual.value);
        check.warn(
            odd.name,
            fault,
            "finish the upgrade; the gateway keeps each client to one release meanwhile",
        );
    }
    check.or_passed("the apiservers run one version")
}

pub async fn served_apis(servers: &[Server]) -> Vec<Finding> {
    let mut check = Check::new("apis");
    for (odd, usual) in compare(&mut check, servers, resources).await {
        let ways =
            [("lacks", usual.value.difference(&odd.value)), ("adds", odd.value.difference(&usual.value))];
        let described = ways.into_iter().filter_map(|(way, resources)| {
            let resources: Vec<_> = resources.map(String::as_str).collect();
            let (shown, rest) = resources.split_at(resources.len().min(5));
            let rest = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            (!shown.is_empty()).then(|| format!("{way} {}{rest}", shown.join(", ")))
        });
        let fault =
            format!("compared with {}, it {}", usual.name, described.collect::<Vec<_>>().join("; it "));
        check.warn(odd.name, fault, "give all apiservers the same --runtime-config and --feature-gates");
    }
    check.or_passed("the apiservers serve the same APIs")
}

/// Returns the ids of the service-account keys that the server accepts. A key's id is a hash of the key.
async fn key_ids(server: &Server) -> Result<BTreeSet<String>, String> {
    Ok(server.get::<KeySet>("/openid/v1/jwks").await?.keys.into_iter().map(|key| key.kid).collect())
}

/// Returns the id of the key that the server signs tokens with. Only a token reveals it, so this requests
/// one, as a dry run and for an audience that nothing accepts.
async fn signing_key_id(server: &Server) -> Result<String, String> {
    const PATH: &str = "/api/v1/namespaces/kube-system/serviceaccounts/default/token?dryRun=All";
    const REQUEST: &str = r#"{"spec":{"audiences":["evenkeel:doctor"],"expirationSeconds":600}}"#;
    let answer: TokenRequest = server.as_admin(Method::POST, PATH, "application/json", REQUEST).await?;
    let header =
        answer.status.token.split('.').next().and_then(|header| BASE64_URL_SAFE_NO_PAD.decode(header).ok());
    let key = header.and_then(|header| serde_json::from_slice::<KeyReference>(&header).ok());
    key.map(|key| key.kid).ok_or_else(|| "its tokens do not name their signing key".into())
}

async fn resources(server: &Server) -> Result<BTreeSet<String>, String> {
    // From 1.36 on, a server adds its peers' APIs unless it is told not to.
    const ACCEPT: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList;profile=nopeer,\
        application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
        application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";
    let mut found = BTreeSet::new();
    for path in ["/api", "/apis"] {
        let groups: List<ApiGroupDiscovery> = server.as_admin(Method::GET, path, ACCEPT, "").await?;
        for ApiGroupDiscovery { metadata, versions } in groups.items {
            let prefix = if metadata.name.is_empty() { String::new() } else { metadata.name + "/" };
            for ApiVersionDiscovery { version, resources } in versions {
                found.extend(resources.iter().map(|entry| format!("{prefix}{version}/{}", entry.resource)));
            }
        }
    }
    if found.is_empty() { Err("it has no aggregated discovery".into()) } else { Ok(found) }
}
