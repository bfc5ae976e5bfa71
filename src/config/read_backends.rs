//! Reads the list of backends.

use rustls::pki_types::ServerName;

use super::backend::{BackendConfig, Endpoint};
use super::pki::BackendPair;
use super::reader::Reader;
use super::tls::{KeyPair, PkiFile};
use super::types::MAX_BACKENDS;
use super::yaml::{Node, Value};
use super::{keys, value};

/// What one item of `backends` has set.
#[derive(Default)]
struct Entry {
    endpoint: Option<Endpoint>,
    server_name: Option<ServerName<'static>>,
    front_proxy_cert: Option<PkiFile>,
    front_proxy_key: Option<PkiFile>,
}

/// Reads `backends`. The server name defaults to `kubernetes.default.svc` and not to the backend's address,
/// because a kubelet's certificate can come from the same CA and carry a node's address, but never that name.
pub(super) fn read_backends(reader: &mut Reader) -> (Vec<BackendConfig>, Vec<BackendPair>) {
    let (default_name, items) = (reader.server_name(), reader.items("backends"));
    if items.is_empty() && reader.node("discovery.dns").is_none() {
        reader.missing("backends", "list the apiservers under backends, or give --backend for each");
    }
    if let Some(surplus) = items.get(MAX_BACKENDS) {
        let remedy = format!("list at most {MAX_BACKENDS}");
        reader.problems.add(&surplus.origin, "backends", "there are too many", remedy);
    }
    let mut backends: Vec<BackendConfig> = Vec::new();
    let mut pairs = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let key = format!("backends[{index}]");
        let entry = read_entry(reader, &key, item);
        let (Some(endpoint), Some(server_name)) =
            (entry.endpoint, entry.server_name.or(default_name.clone()))
        else {
            continue;
        };
        if backends.iter().any(|earlier| earlier.endpoint == endpoint) {
            reader.problems.add(
                &item.origin,
                &key,
                format!("{endpoint} is listed twice"),
                "remove one of the two",
            );
        }
        if let (Some(cert), Some(key)) = (entry.front_proxy_cert, entry.front_proxy_key) {
            pairs.push(BackendPair { backend: endpoint.clone(), files: KeyPair { cert, key } });
        }
        backends.push(BackendConfig { endpoint, server_name });
    }
    (backends, pairs)
}

fn read_entry(reader: &mut Reader, key: &str, item: &Node) -> Entry {
    let plain = |endpoint| Entry { endpoint, ..Entry::default() };
    let fields = match &item.value {
        Value::Map(fields) => fields,
        // YAML parses an unquoted `[fd00::1]` as a list of one item.
        Value::List(inner) if inner.len() == 1 => {
            return plain(reader.scalar(key, &inner[0], Endpoint::parse));
        }
        _ => return plain(reader.scalar(key, item, Endpoint::parse)),
    };
    let mut entry = Entry::default();
    for (index, (name, node)) in fields.iter().enumerate() {
        let key = format!("{key}.{name}");
        let file = |reader: &mut Reader, role| {
            let path = node.origin.folder().join(reader.scalar(&key, node, value::path)?);
            Some(PkiFile { path, key: role, origin: node.origin.clone() })
        };
        match name.as_str() {
            _ if fields[..index].iter().any(|(earlier, _)| earlier == name) => {
                reader.problems.add(&node.origin, &key, "set twice", "start each backend with its own `-`");
            }
            "url" => entry.endpoint = reader.scalar(&key, node, Endpoint::parse),
            "serverName" => entry.server_name = reader.scalar(&key, node, value::server_name),
            "frontProxyCert" => entry.front_proxy_cert = file(reader, "backends.frontProxyCert"),
            "frontProxyKey" => entry.front_proxy_key = file(reader, "backends.frontProxyKey"),
            _ => {
                let known = ["serverName", "url", "frontProxyCert", "frontProxyKey"];
                let nearest = keys::nearest(name, known.into_iter()).unwrap_or("url");
                reader.problems.add(&node.origin, &key, "unknown key", format!("did you mean {nearest}?"));
            }
        }
    }
    let has = |wanted: &str| fields.iter().any(|(name, _)| name == wanted);
    if !has("url") {
        reader.problems.add(
            &item.origin,
            key,
            "it has no url",
            "add one, such as `url: https://10.0.0.1:6443`",
        );
    }
    if has("frontProxyCert") != has("frontProxyKey") {
        reader.problems.add(
            &item.origin,
            key,
            "it has half of a pair",
            "set both frontProxyCert and frontProxyKey",
        );
    }
    entry
}
