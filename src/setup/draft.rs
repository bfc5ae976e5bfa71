//! A gateway config that is being assembled from another program's configuration.

use std::fmt::Display;
use std::net::SocketAddr;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::address_set::AddressSet;
use crate::config::value;
use crate::text::printable;

#[derive(Debug, Default, PartialEq)]
pub struct Draft {
    /// It is empty for a named cluster that has no address of its own.
    pub listen: String,
    pub backends: Vec<String>,
    /// The other settings, each as a section, a key and a value. The top level is the section with an empty name.
    pub settings: Vec<(&'static str, &'static str, Value)>,
    /// Notes for the user about what was not carried over and what is left to do.
    pub notes: Vec<String>,
    /// What keeps clients out of the other program, and would not keep them out of the gateway.
    pub lost_restrictions: Vec<String>,
}

/// An address that the other program listens on.
pub struct Bind {
    pub address: String,
    pub is_v6_only: bool,
}

impl Draft {
    pub fn set(&mut self, section: &'static str, key: &'static str, value: impl Into<Value>) {
        self.settings.retain(|(old_section, old_key, _)| (*old_section, *old_key) != (section, key));
        self.settings.push((section, key, value.into()));
    }

    pub fn note(&mut self, place: impl Display, text: impl Display) {
        add_once(&mut self.notes, format!("{place}: {text}"));
    }

    pub fn lose_restriction(&mut self, place: impl Display, text: impl Display) {
        add_once(&mut self.lost_restrictions, format!("{place}: {text}"));
    }

    /// Chooses the gateway's one listen address, and keeps `denied` out of it.
    pub fn listen_like(&mut self, binds: &[Bind], denied: &AddressSet) -> Result<(), String> {
        let first = binds.first().ok_or("the apiservers' proxy listens on no address")?;
        let wildcard =
            |bind: &Bind| value::address(&bind.address).ok().filter(|address| address.ip().is_unspecified());
        let is_twin =
            |bind: &&Bind| wildcard(bind).zip(wildcard(first)).is_some_and(|(a, b)| a.port() == b.port());
        let twins: Vec<_> = binds.iter().filter(is_twin).collect();
        let ipv6 = twins.iter().filter_map(|bind| wildcard(bind)).find(SocketAddr::is_ipv6);
        self.listen = ipv6.map_or(first.address.clone(), |address| address.to_string());
        for other in &binds[1..] {
            if !self.covers(other) {
                let text = format!(
                    "the gateway has one listen address, so clients of {:?} will not be served",
                    other.address
                );
                add_once(&mut self.notes, text);
            }
        }
        // The gateway's `[::]` takes IPv4 too.
        let is_v6_only = ipv6.is_some() && twins.iter().all(|bind| bind.is_v6_only);
        let ipv4 = AddressSet::of(is_v6_only.then(|| Ipv4Net::default().into()));
        self.keep_out(&denied.union(&ipv4))
    }

    /// Reports another listener on one address of the gateway's port, because that has kept its clients away until now.
    pub fn check_overlap(&mut self, place: impl Display, binds: &[Bind]) {
        for bind in binds {
            if self.covers(bind) {
                self.lose_restriction(
                    &place,
                    format!("it has {:?} to itself, and the gateway would listen there too", bind.address),
                );
            }
        }
    }

    /// Whether the listen address is a wildcard that includes this one.
    fn covers(&self, bind: &Bind) -> bool {
        let (Ok(own), Ok(other)) = (value::address(&self.listen), value::address(&bind.address)) else {
            return false;
        };
        own.ip().is_unspecified() && own.port() == other.port() && (own.is_ipv6() || other.is_ipv4())
    }

    fn keep_out(&mut self, denied: &AddressSet) -> Result<(), String> {
        let allowed = denied.complement();
        let (key, set) = match (allowed.ranges().len(), denied.ranges().len()) {
            (_, 0) => return Ok(()),
            (0, _) => return Err("its rules admit no client".into()),
            (allowing, denying) if allowing <= denying => ("allowedSources", &allowed),
            _ => ("deniedSources", denied),
        };
        self.set("access", key, set.ranges().iter().map(ToString::to_string).collect::<Vec<_>>());
        self.notes.push(format!(
            "the limits on clients' addresses have become access.{key}; a list in a file is copied only now"
        ));
        Ok(())
    }

    /// Renders the config. Every value is quoted, since all of them come from another program's file.
    pub fn to_yaml(&self) -> String {
        let mut lines = vec!["apiVersion: evenkeel/v1".to_owned()];
        lines.extend((!self.listen.is_empty()).then(|| format!("listen: {}", json!(self.listen))));
        lines.push("backends:".into());
        lines.extend(self.backends.iter().map(|backend| format!("  - {}", json!(backend))));
        let mut settings: Vec<_> = self.settings.iter().collect();
        settings.sort_by_key(|(section, key, _)| (section, key));
        for section in settings.chunk_by(|a, b| a.0 == b.0) {
            let name = section[0].0;
            let indent = if name.is_empty() { "" } else { "  " };
            lines.extend((!name.is_empty()).then(|| format!("{name}:")));
            lines.extend(section.iter().map(|(_, key, value)| format!("{indent}{key}: {value}")));
        }
        lines.join("\n") + "\n"
    }
}

fn add_once(lines: &mut Vec<String>, line: String) {
    let line = printable(&line);
    if !lines.contains(&line) {
        lines.push(line);
    }
}

/// Whether a backend's address has a port that apiservers usually listen on. MicroK8s uses 16443.
pub fn has_apiserver_port(address: &str) -> bool {
    address.ends_with(":6443") || address.ends_with(":16443")
}

pub const BACKUP_SERVER: &str = "a backup server will be used like any other";
pub const SERVER_WEIGHT: &str = "weights are not carried over; all backends get the same load";
pub const SERVER_CONNECTIONS: &str =
    "a limit on a server's connections is not carried over; the gateway opens only a few";
pub const SENDS_PROXY_HEADER: &str =
    "the gateway sends no PROXY header; it passes the client's address in X-Forwarded-For";
pub const EXPECTS_PROXY_HEADER: &str =
    "clients that send a PROXY header will fail until proxyProtocol.trustedSources lists their addresses";
pub const TERMINATES_TLS: &str =
    "its certificate and TLS settings are not carried over; see pki.servingCert and tls";
pub const OTHER_ALGORITHM: &str =
    "this way of balancing has no equivalent; connections are spread by their load";

/// Returns a draft's settings as one line, for tests to compare.
#[cfg(test)]
pub fn settings(draft: &Draft) -> String {
    let lines: Vec<_> = draft.settings.iter().map(|(_, key, value)| format!("{key}={value}")).collect();
    lines.join(" ").replace('"', "")
}
