//! Turns gathered settings into their types. The defaults are here.
//!
//! A bad value is recorded and replaced by its default, so that reading continues and finds further problems.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use tracing::Level;

use super::access::read_access;
use super::pki::{read_identity_mode, read_pki};
use super::problem::Origin;
use super::read_backends::read_backends;
use super::read_discovery::{read_discovery, read_replicas, reject_what_needs_a_credential};
use super::read_rules::read_rules;
use super::reader::Reader;
use super::rule::Pattern;
use super::selection::Selection;
use super::types::{
    Balance, Callers, ClusterConfig, GoawayClients, Health, Identity, Limits, LogFormat, Mode, ProcessConfig,
    SharedLists, Timeouts, Watches,
};
use super::value;

pub(super) fn read_process(reader: &mut Reader) -> ProcessConfig {
    if reader.node("listen").is_none() {
        reader.missing(
            "listen",
            "set listen or --listen to the address that clients use, such as 0.0.0.0:8443",
        );
    }
    let listen = reader.get("listen", value::address);
    let admin_listen = reader.get("admin.listen", value::address);
    if let (Some(listen), Some(admin), Some(node)) = (listen, admin_listen, reader.node("admin.listen"))
        && listen.port() == admin.port()
        && listen.port() != 0
        && (listen.ip() == admin.ip() || listen.ip().is_unspecified() || admin.ip().is_unspecified())
    {
        reader.problems.add(
            &node.origin,
            "admin.listen",
            "listen uses the same port",
            "give each its own port",
        );
    }
    let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let levels =
        [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
    ProcessConfig {
        listen: listen.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
        admin_listen,
        admin_trusted: reader.list("admin.trustedSources", value::range),
        workers: reader.get("workers", value::count(1..=256)).map_or_else(cores, |count| count as usize),
        state_dir: reader.path("stateDir").map(|(path, _)| path),
        has_named_clusters: reader.settings.contains_key("clusters") || reader.node("clustersDir").is_some(),
        clusters_dir: reader.path("clustersDir").map(|(path, _)| path),
        proxy_protocol_from: reader.list("proxyProtocol.trustedSources", value::range),
        handshake_timeout: reader.millis("timeouts.handshake", 100, 30_000),
        drain_delay: reader.get("timeouts.drainDelay", value::duration(Duration::ZERO)),
        drain: reader.get("timeouts.drain", value::duration(Duration::ZERO)),
        limits: read_limits(reader),
        log_format: reader.get("log.format", value::one_of(&formats)).unwrap_or(LogFormat::Text),
        log_level: reader.get("log.level", value::one_of(&levels)).unwrap_or(Level::INFO),
    }
}

/// Returns a cluster with no name, or `None` if a key file is not named. It is valid only if `reader` has no problems.
pub(super) fn read_cluster(
    reader: &mut Reader,
    process: &Arc<ProcessConfig>,
    selection: Selection,
) -> Option<ClusterConfig> {
    let (backends, backend_pairs) = read_backends(reader);
    let mode = read_identity_mode(reader);
    let pki = read_pki(reader, mode, backend_pairs);
    let replicas = read_replicas(reader, selection.listen().unwrap_or(process.listen));
    reject_what_needs_a_credential(reader, mode, &replicas);
    let discovery = read_discovery(reader, &replicas);
    // Defaults may name backends that only their clusters list.
    let is_list_complete = discovery.is_none() && (reader.whole.is_some() || !backends.is_empty());
    Some(ClusterConfig {
        name: None,
        selection,
        file: None,
        process: process.clone(),
        access: read_access(reader),
        rules: read_rules(reader, is_list_complete.then_some(&backends)),
        backends,
        discovery,
        replicas,
        guard: reader.get("guard.enabled", value::boolean).unwrap_or(false),
        shared_lists: read_shared_lists(reader),
        callers: read_callers(reader),
        balance: read_balance(reader),
        health: read_health(reader),
        identity: read_identity(reader),
        watches: read_watches(reader),
        timeouts: Timeouts {
            idle: reader.millis("timeouts.idle", 100, 90_000),
            dial: reader.millis("timeouts.dial", 100, 5_000),
        },
        limits: read_limits(reader),
        access_log: reader.get("log.access", value::boolean).unwrap_or(false),
        // These two come last, so that every other setting has been checked if one of them is missing.
        origin: reader.whole.clone()?,
        pki: pki?,
    })
}

pub(super) fn read_api_version(reader: &mut Reader) {
    const VERSION: &str = "evenkeel/v1";
    if reader.whole != Some(Origin::CommandLine) && reader.node("apiVersion").is_none() {
        reader.missing("apiVersion", &format!("start the file with `apiVersion: {VERSION}`"));
    }
    reader.get("apiVersion", |text| {
        (text == VERSION).then_some(()).ok_or(format!("this release reads {VERSION}"))
    });
}

fn read_shared_lists(reader: &mut Reader) -> SharedLists {
    let resource = |text: &str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.*".contains(c);
        match !text.is_empty() && text.len() <= 512 && text.chars().all(is_allowed) {
            true => Ok(text.to_owned()),
            false => {
                Err("write a plural in lower case, such as pods, deployments.apps or *.cilium.io".to_owned())
            }
        }
    };
    SharedLists {
        enabled: reader.get("sharedLists.enabled", value::boolean).unwrap_or(false),
        resources: reader.list("sharedLists.resources", Pattern::parser(resource)),
    }
}

fn read_callers(reader: &mut Reader) -> Callers {
    let group = |text: &str| match text {
        "" | "system:authenticated" | "system:unauthenticated" => {
            Err("name a group of administrators".to_owned())
        }
        group => Ok(group.to_owned()),
    };
    Callers {
        admin_groups: reader.list("callers.adminGroups", group),
        look_up_tokens: reader.get("callers.lookUpTokens", value::boolean).unwrap_or(true),
        metrics: reader.get("callers.metrics", value::count(0..=100)).unwrap_or(0) as usize,
    }
}

fn read_balance(reader: &mut Reader) -> Balance {
    let modes = [
        ("adaptive", Mode::Adaptive),
        ("request", Mode::Request),
        ("connection", Mode::Connection),
        ("source", Mode::Source),
    ];
    let clients = [("go", GoawayClients::Go), ("all", GoawayClients::All)];
    let chance = reader.get("balance.goawayChance", value::chance);
    // If the operator sets a chance, it applies to every client's requests, unless `goawayClients` is set too.
    let usual_clients = if chance.is_some() { GoawayClients::All } else { GoawayClients::Go };
    Balance {
        mode: reader.get("balance.mode", value::one_of(&modes)).unwrap_or(Mode::Adaptive),
        slow_start: reader.millis("balance.slowStart", 0, 5_000),
        goaway_chance: chance.unwrap_or(0.001),
        goaway_clients: reader.get("balance.goawayClients", value::one_of(&clients)).unwrap_or(usual_clients),
    }
}

fn read_health(reader: &mut Reader) -> Health {
    // An apiserver gives etcd 2 s before it fails a probe, so the default timeout is a little longer. A
    // frozen apiserver is taken out of use after one interval plus one timeout.
    Health {
        interval: reader.millis("health.interval", 100, 1_000),
        timeout: reader.millis("health.timeout", 100, 2_500),
        compare: reader.get("health.compare", value::boolean).unwrap_or(true),
        idle_after: reader.millis("health.idleAfter", 1_000, 60_000),
        idle_interval: reader.millis("health.idleInterval", 100, 10_000),
    }
}

fn read_identity(reader: &mut Reader) -> Identity {
    let mut name =
        |key, default| reader.get(key, value::header_name).unwrap_or(HeaderName::from_static(default));
    Identity {
        user_header: name("identity.userHeader", "x-remote-user"),
        group_header: name("identity.groupHeader", "x-remote-group"),
        uid_header: name("identity.uidHeader", "x-remote-uid"),
        extra_prefix: name("identity.extraPrefix", "x-remote-extra-"),
        strip_headers: reader.list("identity.stripHeaders", value::header_name),
        strip_prefixes: reader.list("identity.stripPrefixes", value::header_name),
    }
}

fn read_watches(reader: &mut Reader) -> Watches {
    let rebalance = reader.get("watches.rebalance", value::boolean);
    Watches {
        // An operator who sets `rebalance` has already decided whether and how watches on healthy backends
        // may move, so `failback` then defaults to off.
        failback: reader.get("watches.failback", value::boolean).unwrap_or(rebalance.is_none()),
        rebalance: rebalance.unwrap_or(false),
        refresh: reader.get("watches.refresh", value::boolean).unwrap_or(true),
        refresh_rate: reader.get("watches.refreshRate", value::count(1..=100_000)).unwrap_or(200),
        resume_window: reader.millis("watches.resumeWindow", 2_000, 30_000),
    }
}

fn read_limits(reader: &mut Reader) -> Limits {
    let mut count = |key, default| reader.get(key, value::count(1..=100_000_000)).unwrap_or(default) as usize;
    Limits {
        connections: count("limits.connections", 50_000),
        requests: count("limits.requests", 500_000),
        stalled_streams: count("limits.stalledStreams", 512),
        streams_per_connection: reader
            .get("limits.streamsPerConnection", value::count(1..=8_000))
            .unwrap_or(1_000),
        header_buffer: reader.get("limits.headerBuffer", value::size).unwrap_or(128 << 20),
        replay_buffer: reader.get("limits.replayBuffer", value::size).unwrap_or(128 << 20),
        event_buffer: reader.get("limits.eventBuffer", value::size).unwrap_or(128 << 20),
        shared_list_buffer: reader.get("limits.sharedListBuffer", value::size).unwrap_or(256 << 20),
    }
}
