//! Reads the settings for the features that query the cluster or DNS: replicas and discovery.

use std::net::{IpAddr, SocketAddr};

use super::backend::Endpoint;
use super::pki::IdentityMode;
use super::reader::Reader;
use super::types::{Discovery, DiscoverySource, Replicas};
use super::value;

pub(super) fn read_replicas(reader: &mut Reader, listen: SocketAddr) -> Replicas {
    const KEY: &str = "replicas.advertiseAddress";
    let port = listen.port();
    let advertised = |text: &str| {
        let address = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| SocketAddr::new(ip, port))).ok();
        // The apiserver accepts only such addresses in an Endpoints object.
        let is_routable = |ip: IpAddr| match ip {
                IpAddr::V4(ip) => !ip.is_link_local(),
                IpAddr::V6(ip) => !ip.is_unicast_link_local(),
            } && !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast());
        let remedy =
            "write the IP address at which pods reach this gateway, with a port if that is not listen's";
        address.filter(|address| is_routable(address.ip())).ok_or(remedy.to_owned())
    };
    let (address, publishes) =
        (reader.get(KEY, advertised), reader.get("replicas.publishEndpoints", value::boolean) == Some(true));
    if publishes && reader.node(KEY).is_none() {
        reader.missing(KEY, "set it or --advertise-address in order to publish endpoints");
    }
    Replicas {
        balance: reader.get("replicas.balance", value::boolean).unwrap_or(false),
        publish: address.filter(|_| publishes),
        share: reader.get("replicas.share", value::boolean).unwrap_or(true),
    }
}

/// In `tokens-only` mode the gateway has no user of its own, and so cannot use the API.
pub(super) fn reject_what_needs_a_credential(reader: &mut Reader, mode: IdentityMode, replicas: &Replicas) {
    let features = [
        ("replicas.balance", replicas.balance),
        ("replicas.publishEndpoints", replicas.publish.is_some()),
        ("discovery.endpointSlices", true),
    ];
    for (key, is_on) in features {
        if let Some(node) = reader.node(key).filter(|_| is_on && mode == IdentityMode::TokensOnly) {
            let fault = "it needs a credential, and the identity mode tokens-only has none";
            reader.problems.add(&node.origin, key, fault, "remove it, or choose another mode");
        }
    }
}

pub(super) fn read_discovery(reader: &mut Reader, replicas: &Replicas) -> Option<Discovery> {
    const KEY: &str = "discovery.endpointSlices";
    let service = |text: &str| {
        let is_label = |part: &str| {
            !part.is_empty() && part.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        match text.split_once('/').filter(|(namespace, service)| is_label(namespace) && is_label(service)) {
            Some(("default", "kubernetes")) if replicas.publish.is_some() => {
                Err("that Service lists the gateways once they publish themselves; name another".to_owned())
            }
            Some((namespace, service)) => {
                Ok(DiscoverySource::Slices { namespace: namespace.into(), service: service.into() })
            }
            None => Err("write a Service as NAMESPACE/NAME, such as default/kubernetes".to_owned()),
        }
    };
    let (dns, slices) =
        (reader.get("discovery.dns", Endpoint::parse).map(DiscoverySource::Dns), reader.get(KEY, service));
    if let (Some(_), Some(node)) = (&dns, reader.node(KEY)) {
        reader.problems.add(&node.origin, KEY, "discovery.dns is set too", "choose one");
    }
    let interval = reader.millis("discovery.interval", 100, 5_000);
    Some(Discovery { source: dns.or(slices)?, interval, server_name: reader.server_name()? })
}
