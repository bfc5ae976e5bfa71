//! Finds the cluster that a connection is for.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::config::Selector;

pub enum ClusterTable<T> {
    /// The config has one cluster with no name, and every connection is for that.
    Only(T),
    Named(HashMap<Selector, T>),
}

impl<T> ClusterTable<T> {
    /// Returns the cluster that has the dialled address to itself.
    pub fn by_address(&self, local: SocketAddr) -> Option<&T> {
        let clusters = match self {
            Self::Only(cluster) => return Some(cluster),
            Self::Named(clusters) => clusters,
        };
        let ip = local.ip().to_canonical();
        let listeners = [
            Some(ip),
            ip.is_ipv4().then_some(Ipv4Addr::UNSPECIFIED.into()),
            Some(Ipv6Addr::UNSPECIFIED.into()),
        ];
        listeners
            .into_iter()
            .flatten()
            .find_map(|ip| clusters.get(&Selector::Listen((ip, local.port()).into())))
    }

    /// `name` is the client's TLS server name, in lower case. The default is only for a client that sends none.
    pub fn by_name(&self, name: Option<&str>) -> Option<&T> {
        let (clusters, name) = match (self, name) {
            (Self::Only(cluster), _) => return Some(cluster),
            (Self::Named(clusters), None) => return clusters.get(&Selector::Default),
            (Self::Named(clusters), Some(name)) => (clusters, name.trim_end_matches('.')),
        };
        let wildcard = || clusters.get(&Selector::ServerName(format!("*.{}", name.split_once('.')?.1)));
        clusters.get(&Selector::ServerName(name.into())).or_else(wildcard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_name_wins_and_a_wildcard_stands_for_one_label() {
        let name = |name: &str| Selector::ServerName(name.into());
        let table = [(name("*.blue.example"), 'b'), (name("x.blue.example"), 'x'), (Selector::Default, 'd')];
        let table = ClusterTable::Named(table.into());
        for (sent, expected) in [
            (Some("a.blue.example"), Some('b')),
            (Some("x.blue.example"), Some('x')),
            (Some("x.blue.example."), Some('x')),
            (Some("blue.example"), None),
            (Some("a.b.blue.example"), None),
            (Some("localhost"), None),
            (None, Some('d')),
        ] {
            assert_eq!(table.by_name(sent).copied(), expected, "{sent:?}");
        }
    }

    #[test]
    fn an_address_selects_the_cluster_whose_listener_has_accepted_it() {
        let listen = |address: &str| Selector::Listen(address.parse().unwrap());
        let table = [(listen("10.0.0.1:1"), 'a'), (listen("0.0.0.0:2"), 'b'), (listen("[::]:3"), 'c')];
        let table = ClusterTable::Named(table.into());
        for (local, expected) in [
            ("10.0.0.1:1", Some('a')),
            ("[::ffff:10.0.0.1]:1", Some('a')),
            ("10.0.0.2:1", None),
            ("10.0.0.2:2", Some('b')),
            ("[fd00::1]:2", None),
            ("[::ffff:10.0.0.2]:3", Some('c')),
            ("[fd00::1]:3", Some('c')),
        ] {
            assert_eq!(table.by_address(local.parse().unwrap()).copied(), expected, "{local}");
        }
    }
}
