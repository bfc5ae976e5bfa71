//! A cluster's name, and the ways in which a connection selects it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::DnsName;

use super::reader::Reader;
use super::value::{self, Parsed};

/// A name that is safe as a label's value, in a URL and as the name of a folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClusterName(Arc<str>);

/// Which connections are a named cluster's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection(Vec<Selector>);

/// No two clusters may have the same selector.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    /// A TLS server name in lower case. It may begin with `*.`, which stands for one label.
    ServerName(String),
    /// A listen address of the cluster's own.
    Listen(SocketAddr),
    /// The client has sent no server name to the shared listener.
    Default,
}

impl ClusterName {
    pub fn parse(text: &str) -> Parsed<Self> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
        match text.len() <= 63
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.bytes().all(is_allowed)
        {
            true => Ok(Self(text.into())),
            false => Err(
                "write up to 63 lower-case letters, digits, dashes and dots, with a letter or a digit first"
                    .into(),
            ),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Selection {
    pub fn selectors(&self) -> &[Selector] {
        &self.0
    }

    pub fn listen(&self) -> Option<SocketAddr> {
        self.0
            .iter()
            .find_map(|selector| if let Selector::Listen(address) = selector { Some(*address) } else { None })
    }

    pub fn server_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(
            |selector| if let Selector::ServerName(name) = selector { Some(&**name) } else { None },
        )
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ServerName(name) => write!(f, "the server name {name}"),
            Self::Listen(address) => write!(f, "the address {address}"),
            Self::Default => f.write_str("the place of the default"),
        }
    }
}

/// Whether a listener on `wide` accepts the connections for `narrow`, which then needs no socket and could not have one.
pub fn covers(wide: SocketAddr, narrow: SocketAddr) -> bool {
    wide.port() == narrow.port() && wide.ip().is_unspecified() && (wide.is_ipv6() || narrow.is_ipv4())
}

/// `shared` is the top-level `listen`.
pub(super) fn read_selection(reader: &mut Reader, shared: SocketAddr) -> Selection {
    if let Some(surplus) = reader.items("serverNames").get(MAX_SERVER_NAMES) {
        let remedy = format!("list at most {MAX_SERVER_NAMES}");
        reader.problems.add(&surplus.origin, "serverNames", "there are too many", remedy);
    }
    let own_address = |text: &str| match value::address(text)? {
        address if address == shared => {
            Err("that is the shared address; write `default: true` in its place".into())
        }
        address if address.port() == shared.port() && address.ip().is_unspecified() => {
            Err("that would take the shared port from all other clusters; write one of this host's addresses"
                .into())
        }
        address if address.port() == 0 => Err("write a port from 1 to 65535".to_owned()),
        address => Ok(Selector::Listen(SocketAddr::new(address.ip().to_canonical(), address.port()))),
    };
    let mut selectors = reader.list("serverNames", server_name);
    selectors.extend(reader.get("listen", own_address));
    selectors
        .extend(reader.get("default", value::boolean).and_then(|is_set| is_set.then_some(Selector::Default)));
    if selectors.is_empty() && reader.problems.is_empty() {
        reader.missing(
            "serverNames",
            "no client could reach this cluster; set serverNames, listen or `default: true`",
        );
    }
    Selection(selectors)
}

fn server_name(text: &str) -> Parsed<Selector> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    match DnsName::try_from(name.strip_prefix("*.").unwrap_or(&name)) {
        Ok(_) => Ok(Selector::ServerName(name)),
        Err(_) => Err("write a DNS name with no port, such as blue.example or \"*.blue.example\". A client that dials an \
                       IP address sends no name, and needs listen or default"
            .into()),
    }
}

const MAX_SERVER_NAMES: usize = 256;
