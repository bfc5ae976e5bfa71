//! The names of all settings.

/// Every key of the config file, with a dot for each level of nesting.
pub const KEYS: &[&str] = &[
    "apiVersion",
    "listen",
    "admin.listen",
    "admin.trustedSources",
    "access.allowedSources",
    "access.deniedSources",
    "workers",
    "stateDir",
    "clusters",
    "clustersDir",
    "pki.dir",
    "pki.wait",
    "pki.servingCert",
    "pki.servingKey",
    "pki.clientCA",
    "pki.backendCA",
    "pki.frontProxyCert",
    "pki.frontProxyKey",
    "pki.backendCert",
    "pki.backendKey",
    "pki.backendTokenFile",
    "tls.minVersion",
    "tls.cipherSuites",
    "tls.sniCertKeys",
    "backends",
    "serverName",
    "discovery.dns",
    "discovery.endpointSlices",
    "discovery.interval",
    "replicas.balance",
    "replicas.publishEndpoints",
    "replicas.advertiseAddress",
    "replicas.share",
    "proxyProtocol.trustedSources",
    "rules",
    "guard.enabled",
    "sharedLists.enabled",
    "sharedLists.resources",
    "callers.adminGroups",
    "callers.lookUpTokens",
    "callers.metrics",
    "balance.mode",
    "balance.slowStart",
    "balance.goawayChance",
    "balance.goawayClients",
    "health.interval",
    "health.timeout",
    "health.compare",
    "health.idleAfter",
    "health.idleInterval",
    "identity.mode",
    "identity.userHeader",
    "identity.groupHeader",
    "identity.uidHeader",
    "identity.extraPrefix",
    "identity.stripHeaders",
    "identity.stripPrefixes",
    "watches.failback",
    "watches.rebalance",
    "watches.refresh",
    "watches.refreshRate",
    "watches.resumeWindow",
    "timeouts.handshake",
    "timeouts.idle",
    "timeouts.dial",
    "timeouts.drainDelay",
    "timeouts.drain",
    "limits.connections",
    "limits.requests",
    "limits.stalledStreams",
    "limits.streamsPerConnection",
    "limits.headerBuffer",
    "limits.replayBuffer",
    "limits.eventBuffer",
    "limits.sharedListBuffer",
    "log.format",
    "log.level",
    "log.access",
];

/// The keys that only a named cluster has.
pub const CLUSTER_KEYS: &[&str] = &["name", "serverNames", "default"];

/// The keys that a named cluster cannot set.
pub const PROCESS_KEYS: &[&str] = &[
    "apiVersion",
    "admin.listen",
    "admin.trustedSources",
    "workers",
    "stateDir",
    "clusters",
    "clustersDir",
    "proxyProtocol.trustedSources",
    "timeouts.handshake",
    "timeouts.drainDelay",
    "timeouts.drain",
    "log.format",
    "log.level",
];

/// The keys that a named cluster never takes from the top level.
pub const KEY_FILE_KEYS: &[&str] = &[
    "pki.dir",
    "pki.servingCert",
    "pki.servingKey",
    "pki.clientCA",
    "pki.backendCA",
    "pki.frontProxyCert",
    "pki.frontProxyKey",
    "pki.backendCert",
    "pki.backendKey",
    "pki.backendTokenFile",
    "tls.sniCertKeys",
];

/// The keys of an entry of `rules`, and of its `match` and its `limit`.
pub const RULE_KEYS: &[&str] = &["name", "match", "backends", "fallback", "limit", "deny", "log", "dryRun"];
pub const MATCH_KEYS: &[&str] = &[
    "verbs",
    "apiGroups",
    "resources",
    "names",
    "namespaces",
    "paths",
    "users",
    "groups",
    "userAgents",
    "sources",
    "unpaginated",
    "watchList",
];
pub const LIMIT_KEYS: &[&str] = &["rate", "burst", "inFlight", "per", "queue", "queueTimeout"];

/// Returns the keys in `section`, without the section's prefix.
pub fn keys_in(section: &str, known: &[&'static str]) -> impl Iterator<Item = &'static str> {
    known.iter().filter_map(move |key| key.strip_prefix(section)?.strip_prefix('.'))
}

/// Returns the key or section that `unknown` was most likely meant to be, in its own section or another.
pub fn nearest_key(unknown: &str, known: &[&'static str]) -> &'static str {
    let sections = known.iter().filter_map(|key| Some(key.split_once('.')?.0));
    nearest(unknown, known.iter().copied().chain(sections)).unwrap_or(KEYS[0])
}

pub fn nearest<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    // Case and separators are ignored, because they are the usual mistakes: `goaway-chance`, `pkiDir`.
    let plain = |key: &str| key.replace(['.', '-', '_'], "").to_lowercase();
    let leaf = |key: &str| plain(key.rsplit('.').next().unwrap_or(key));
    let likeness = |key: &str| {
        let whole = strsim::normalized_damerau_levenshtein(&plain(unknown), &plain(key));
        let misplaced = strsim::normalized_damerau_levenshtein(&leaf(unknown), &leaf(key));
        whole.max(misplaced * 0.9)
    };
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
