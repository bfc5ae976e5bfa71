//! Turns gathered settings into a `Config`. The defaults are here.
//!
//! A bad value is noted and replaced by its default, so that reading goes on and finds the next.

use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use rustls::pki_types::ServerName;
use tracing::Level;

use super::backend::{BackendConfig, Endpoint};
use super::keys::{self, KEYS};
use super::problem::{Origin, Problems};
use super::sources::{Invalid, Settings};
use super::types::{
    Balance, Config, GoawayClients, Health, Identity, Limits, Log, LogFormat, MAX_BACKENDS, Mode, PkiFile,
    PkiFiles, Timeouts, Watches,
};
use super::value::{self, Parsed};
use super::yaml::{Node, Value};

pub struct Reader {
    pub settings: Settings,
    pub problems: Problems,
    /// What to blame for a setting that is missing.
    pub whole: Origin,
}

impl Reader {
    pub fn config(mut self) -> Result<Config, Invalid> {
        self.api_version();
        if self.node("listen").is_none() {
            self.missing(
                "listen",
                "set listen or --listen to the address that clients use, such as 0.0.0.0:8443",
            );
        }
        let listen = self.get("listen", value::address);
        let admin_listen = self.get("admin.listen", value::address);
        if let (Some(listen), Some(admin), Some(node)) = (listen, admin_listen, self.node("admin.listen"))
            && listen.port() == admin.port()
            && listen.port() != 0
            && (listen.ip() == admin.ip() || listen.ip().is_unspecified() || admin.ip().is_unspecified())
        {
            self.problems.add(&node.origin, "admin.listen", "listen uses the same port", "give each its own");
        }
        let admin_trusted = self.list("admin.trustedSources", value::range);
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
        let workers = self.get("workers", value::count(1..=256)).map_or_else(cores, |count| count as usize);
        let (pki, replicas) = (self.pki(), self.replicas(listen));
        let (backends, discovery) = (self.backends(), self.discovery(&replicas));
        let rules = self.rules(discovery.is_none().then_some(&backends));
        let proxy_protocol_from = self.list("proxyProtocol.trustedSources", value::range);
        let (balance, health, identity) = (self.balance(), self.health(), self.identity());
        let (watches, timeouts, limits, log) = (self.watches(), self.timeouts(), self.limits(), self.log());
        match (listen, pki) {
            (Some(listen), Some(pki)) if self.problems.is_empty() => Ok(Config {
                listen,
                admin_listen,
                admin_trusted,
                workers,
                pki,
                backends,
                discovery,
                replicas,
                proxy_protocol_from,
                rules,
                balance,
                health,
                identity,
                watches,
                timeouts,
                limits,
                log,
            }),
            (_, pki) => Err(Invalid { problems: self.problems, pki: pki.map(Box::new) }),
        }
    }

    fn api_version(&mut self) {
        const VERSION: &str = "evenkeel/v1";
        if self.whole != Origin::CommandLine && self.node("apiVersion").is_none() {
            self.missing("apiVersion", &format!("start the file with `apiVersion: {VERSION}`"));
        }
        self.get("apiVersion", |text| {
            (text == VERSION).then_some(()).ok_or(format!("this release reads {VERSION}"))
        });
    }

    fn pki(&mut self) -> Option<PkiFiles> {
        let dir = self.path("pki.dir");
        let mut unset = Vec::new();
        let mut file = |key, name| {
            let in_dir = || dir.as_ref().map(|(dir, origin)| (dir.join(name), origin.clone()));
            let found = self.path(key).or_else(in_dir).map(|(path, origin)| PkiFile { path, key, origin });
            unset.extend(found.is_none().then_some(key));
            found
        };
        let serving = (file("pki.servingCert", "apiserver.crt"), file("pki.servingKey", "apiserver.key"));
        let authorities = (file("pki.clientCA", "ca.crt"), file("pki.backendCA", "ca.crt"));
        let front_proxy = (
            file("pki.frontProxyCert", "front-proxy-client.crt"),
            file("pki.frontProxyKey", "front-proxy-client.key"),
        );
        if !unset.is_empty() && self.node("pki.dir").is_none() {
            let remedy = format!(
                "set pki.dir or --pki-dir to kubeadm's /etc/kubernetes/pki, or set {}",
                unset.join(", ")
            );
            self.missing("pki.dir", &remedy);
        }
        Some(PkiFiles {
            tls: self.serving_tls(),
            wait: self.get("pki.wait", value::boolean).unwrap_or(false),
            serving_cert: serving.0?,
            serving_key: serving.1?,
            client_ca: authorities.0?,
            backend_ca: authorities.1?,
            front_proxy_cert: front_proxy.0?,
            front_proxy_key: front_proxy.1?,
        })
    }

    /// A kubelet's certificate can come from the same CA and carry a node's address, but never the default.
    pub(super) fn server_name(&mut self) -> Option<ServerName<'static>> {
        self.get("serverName", value::server_name)
            .or_else(|| value::server_name("kubernetes.default.svc").ok())
    }

    fn backends(&mut self) -> Vec<BackendConfig> {
        let (default_name, items) = (self.server_name(), self.items("backends"));
        if items.is_empty() && self.node("discovery.dns").is_none() {
            self.missing("backends", "list the apiservers under backends, or give --backend for each");
        }
        if let Some(surplus) = items.get(MAX_BACKENDS) {
            let remedy = format!("list at most {MAX_BACKENDS}");
            self.problems.add(&surplus.origin, "backends", "there are too many", remedy);
        }
        let mut backends: Vec<BackendConfig> = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let key = format!("backends[{index}]");
            let (endpoint, server_name) = self.backend(&key, item);
            let (Some(endpoint), Some(server_name)) = (endpoint, server_name.or(default_name.clone())) else {
                continue;
            };
            if backends.iter().any(|earlier| earlier.endpoint == endpoint) {
                self.problems.add(
                    &item.origin,
                    &key,
                    format!("{endpoint} is listed twice"),
                    "remove one of the two",
                );
            }
            backends.push(BackendConfig { endpoint, server_name });
        }
        backends
    }

    fn backend(&mut self, key: &str, item: &Node) -> (Option<Endpoint>, Option<ServerName<'static>>) {
        if let Value::List(inner) = &item.value
            && let [address] = inner.as_slice()
        {
            // `[fd00::1]`, which YAML takes for a list.
            return (self.scalar(key, address, Endpoint::parse), None);
        }
        let Value::Map(entries) = &item.value else { return (self.scalar(key, item, Endpoint::parse), None) };
        let (mut endpoint, mut server_name) = (None, None);
        for (index, (name, node)) in entries.iter().enumerate() {
            let key = format!("{key}.{name}");
            match name.as_str() {
                _ if entries[..index].iter().any(|(earlier, _)| earlier == name) => {
                    self.problems.add(&node.origin, &key, "set twice", "start each backend with its own `-`");
                }
                "url" => endpoint = self.scalar(&key, node, Endpoint::parse),
                "serverName" => server_name = self.scalar(&key, node, value::server_name),
                _ => {
                    let nearest = keys::nearest(name, ["serverName", "url"].into_iter()).unwrap_or("url");
                    self.problems.add(&node.origin, &key, "unknown key", format!("did you mean {nearest}?"));
                }
            }
        }
        if entries.iter().all(|(name, _)| name != "url") {
            self.problems.add(
                &item.origin,
                key,
                "it has no url",
                "add one, such as `url: https://10.0.0.1:6443`",
            );
        }
        (endpoint, server_name)
    }

    fn balance(&mut self) -> Balance {
        let modes = [("request", Mode::Request), ("connection", Mode::Connection), ("source", Mode::Source)];
        let clients = [("go", GoawayClients::Go), ("all", GoawayClients::All)];
        let chance = self.get("balance.goawayChance", value::chance);
        // A chance that the operator has set is the chance of every request, unless the clients are set too.
        let usual_clients = if chance.is_some() { GoawayClients::All } else { GoawayClients::Go };
        Balance {
            mode: self.get("balance.mode", value::one_of(&modes)).unwrap_or(Mode::Request),
            slow_start: self.millis("balance.slowStart", 0, 5_000),
            goaway_chance: chance.unwrap_or(0.001),
            goaway_clients: self
                .get("balance.goawayClients", value::one_of(&clients))
                .unwrap_or(usual_clients),
        }
    }

    fn health(&mut self) -> Health {
        // An apiserver gives etcd 2 s before it fails a probe; a frozen one is out after both of these.
        Health {
            interval: self.millis("health.interval", 100, 1_000),
            timeout: self.millis("health.timeout", 100, 2_500),
        }
    }

    fn identity(&mut self) -> Identity {
        let mut name =
            |key, default| self.get(key, value::header_name).unwrap_or(HeaderName::from_static(default));
        Identity {
            user_header: name("identity.userHeader", "x-remote-user"),
            group_header: name("identity.groupHeader", "x-remote-group"),
            uid_header: name("identity.uidHeader", "x-remote-uid"),
            extra_prefix: name("identity.extraPrefix", "x-remote-extra-"),
            strip_headers: self.list("identity.stripHeaders", value::header_name),
            strip_prefixes: self.list("identity.stripPrefixes", value::header_name),
        }
    }

    fn watches(&mut self) -> Watches {
        Watches {
            rebalance: self.get("watches.rebalance", value::boolean).unwrap_or(false),
            refresh: self.get("watches.refresh", value::boolean).unwrap_or(true),
            refresh_rate: self.get("watches.refreshRate", value::count(1..=100_000)).unwrap_or(200),
            resume_window: self.millis("watches.resumeWindow", 2_000, 30_000),
        }
    }

    fn timeouts(&mut self) -> Timeouts {
        Timeouts {
            handshake: self.millis("timeouts.handshake", 100, 30_000),
            idle: self.millis("timeouts.idle", 100, 90_000),
            dial: self.millis("timeouts.dial", 100, 5_000),
            drain_delay: self.millis("timeouts.drainDelay", 0, 0),
            drain: self.millis("timeouts.drain", 0, 10_000),
        }
    }

    fn limits(&mut self) -> Limits {
        let mut count =
            |key, default| self.get(key, value::count(1..=100_000_000)).unwrap_or(default) as usize;
        Limits {
            connections: count("limits.connections", 50_000),
            requests: count("limits.requests", 500_000),
            stalled_streams: count("limits.stalledStreams", 512),
            streams_per_connection: self
                .get("limits.streamsPerConnection", value::count(1..=8_000))
                .unwrap_or(1_000),
            header_buffer: self.get("limits.headerBuffer", value::size).unwrap_or(128 << 20),
            replay_buffer: self.get("limits.replayBuffer", value::size).unwrap_or(128 << 20),
            event_buffer: self.get("limits.eventBuffer", value::size).unwrap_or(128 << 20),
        }
    }

    fn log(&mut self) -> Log {
        let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
        let levels =
            [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
        Log {
            format: self.get("log.format", value::one_of(&formats)).unwrap_or(LogFormat::Text),
            level: self.get("log.level", value::one_of(&levels)).unwrap_or(Level::INFO),
            access: self.get("log.access", value::boolean).unwrap_or(false),
        }
    }

    pub(super) fn millis(&mut self, key: &'static str, least: u64, default: u64) -> Duration {
        self.get(key, value::duration(Duration::from_millis(least))).unwrap_or(Duration::from_millis(default))
    }

    fn path(&mut self, key: &'static str) -> Option<(PathBuf, Origin)> {
        let path = self
            .get(key, |text| (!text.is_empty()).then(|| PathBuf::from(text)).ok_or("write a path".into()))?;
        let origin = self.node(key)?.origin;
        Some((origin.folder().join(path), origin))
    }

    pub(super) fn get<T>(&mut self, key: &'static str, parse: impl Fn(&str) -> Parsed<T>) -> Option<T> {
        let node = self.node(key)?;
        self.scalar(key, &node, parse)
    }

    pub(super) fn list<T>(&mut self, key: &'static str, parse: impl Fn(&str) -> Parsed<T>) -> Vec<T> {
        let items = self.items(key);
        items
            .iter()
            .enumerate()
            .filter_map(|(i, item)| self.scalar(&format!("{key}[{i}]"), item, &parse))
            .collect()
    }

    /// A lone value counts as a list of one.
    pub(super) fn items(&self, key: &'static str) -> Vec<Node> {
        match self.node(key) {
            Some(Node { value: Value::List(items), .. }) => items,
            other => Vec::from_iter(other),
        }
    }

    pub(super) fn scalar<T>(
        &mut self,
        key: &str,
        node: &Node,
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Option<T> {
        let (fault, remedy) = match &node.value {
            Value::Text(text) => match parse(text.trim()) {
                Ok(value) => return Some(value),
                // A URL's user part may hold a password.
                Err(remedy) if text.contains('@') => ("this value is not valid".to_owned(), remedy),
                Err(remedy) => (format!("{text:?} is not valid"), remedy),
            },
            Value::Null => ("it is empty".to_owned(), "give it a value or remove it".to_owned()),
            _ => (
                "it is a list or a map".to_owned(),
                "write one value, in quotes if it starts with a bracket".to_owned(),
            ),
        };
        self.problems.add(&node.origin, key, fault, remedy);
        None
    }

    /// A key with nothing after it counts as not set.
    pub(super) fn node(&self, key: &'static str) -> Option<Node> {
        debug_assert!(KEYS.contains(&key), "{key} is missing from KEYS");
        self.settings.get(key).filter(|node| !matches!(node.value, Value::Null)).cloned()
    }

    pub(super) fn missing(&mut self, key: &str, remedy: &str) {
        self.problems.add(&self.whole, key, "not set", remedy);
    }
}
