//! Finds the apiservers' server, and turns its settings into a draft.

use std::path::Path;

use super::syntax::{self, Directive};
use crate::config::{MAX_RANGES, value};
use crate::setup::address_set::{AddressSet, RuleChain};
use crate::setup::draft::{self, Bind, Draft, has_apiserver_port};
use crate::text::quoted_list;

/// Builds a draft from an `nginx.conf`. `wanted` is the server's `proxy_pass` or its port, and is needed only if the
/// one for the apiservers cannot be detected.
pub fn read(path: &Path, wanted: Option<&str>) -> Result<Draft, String> {
    let main = syntax::read(path)?;
    let mut draft = Draft::default();
    let stream = match main.iter().find(|directive| directive.is("stream")) {
        Some(stream) => &stream.block,
        None => {
            let text = "this is only a part of a stream block, whose allow and deny rules are unknown; give the main file";
            draft.lose_restriction(path.display(), text);
            &main
        }
    };
    let servers: Vec<_> = stream.iter().filter_map(|directive| Server::of(directive, stream)).collect();
    let server = choose(&servers, wanted)?;
    if server.target.contains('$') {
        return Err(format!(
            "{}: the server chooses among upstreams, and the gateway cannot share a port; give the apiservers a \
             server of their own, or use --listen and --backend",
            server.directive.place
        ));
    }
    match server.upstream {
        Some(upstream) => {
            upstream.block.iter().for_each(|directive| carry_over_upstream(directive, &mut draft))
        }
        None => draft.backends.push(server.target.into()),
    }
    let outer = stream.iter().filter(|directive| !directive.is("server") && !directive.is("upstream"));
    outer.chain(&server.directive.block).for_each(|directive| carry_over_server(directive, &mut draft));
    let mut denied = denied_sources(server.inherited(stream, &["allow", "deny"]), &mut draft);
    if let Some(listen) = server.listens().find(|listen| listen.words().contains(&"proxy_protocol")) {
        let balancers = server.inherited(stream, &["set_real_ip_from"]);
        let balancers: Vec<_> =
            balancers.iter().filter_map(|directive| directive.words().get(1).copied()).collect();
        if balancers.is_empty() {
            draft.note(&listen.place, draft::EXPECTS_PROXY_HEADER);
            if !std::mem::take(&mut denied).is_empty() {
                draft.lose_restriction(
                    &listen.place,
                    "allow and deny mean the balancers here; list those in proxyProtocol.trustedSources",
                );
            }
        } else {
            draft.set("proxyProtocol", "trustedSources", balancers);
            draft.lose_restriction(
                &listen.place,
                "only clients that send a PROXY header are served, and the gateway serves others too",
            );
        }
    }
    draft.listen_like(&server.binds(), &denied)?;

    let others = stream.iter().filter(|other| other.is("server") && !std::ptr::eq(*other, server.directive));
    for other in others.chain(main.iter().filter(|other| other.is("http") || other.is("mail"))) {
        draft.note(&other.place, "this serves something else, which stops if nginx does");
        draft.check_overlap(&other.place, &Server { directive: other, target: "", upstream: None }.binds());
    }
    Ok(draft)
}

struct Server<'a> {
    directive: &'a Directive,
    /// The argument of `proxy_pass`.
    target: &'a str,
    upstream: Option<&'a Directive>,
}

fn choose<'a>(servers: &'a [Server<'a>], wanted: Option<&str>) -> Result<&'a Server<'a>, String> {
    if servers.is_empty() {
        return Err("it has no stream server with a proxy_pass; an http server cannot be carried over".into());
    }
    let fits = |server: &&Server<'_>| match wanted {
        Some(name) => {
            server.target == name
                || server.binds().iter().any(|bind| bind.address.ends_with(&format!(":{name}")))
        }
        None => servers.len() == 1 || server.leads_to_an_apiserver_port(),
    };
    match servers.iter().filter(fits).collect::<Vec<_>>()[..] {
        [server] => Ok(server),
        _ => Err(format!(
            "cannot tell which of {} serves the apiservers; give its name or its listen port with --frontend",
            quoted_list(servers.iter().map(|server| server.target))
        )),
    }
}

impl<'a> Server<'a> {
    fn of(directive: &'a Directive, stream: &'a [Directive]) -> Option<Self> {
        let pass = directive.block.iter().find(|inner| directive.is("server") && inner.is("proxy_pass"))?;
        let target = pass.words().get(1).copied().filter(|target| !target.contains("://"))?;
        Some(Self {
            directive,
            target,
            upstream: stream.iter().find(|other| other.words() == ["upstream", target]),
        })
    }

    fn listens(&self) -> impl Iterator<Item = &'a Directive> {
        self.directive
            .block
            .iter()
            .filter(|directive| directive.is("listen") && !directive.words().contains(&"udp"))
    }

    fn binds(&self) -> Vec<Bind> {
        let bind = |listen: &Directive| {
            let words = listen.words();
            let text = words.get(1).copied().unwrap_or_default();
            let port = text.trim_start_matches("*:");
            let address = if port.parse::<u16>().is_ok() { format!("0.0.0.0:{port}") } else { text.into() };
            Bind { is_v6_only: address.starts_with('[') && !words.contains(&"ipv6only=off"), address }
        };
        self.listens().map(bind).collect()
    }

    fn leads_to_an_apiserver_port(&self) -> bool {
        let servers = self.upstream.iter().flat_map(|upstream| &upstream.block).flat_map(Directive::words);
        servers.chain([self.target]).any(has_apiserver_port)
    }

    /// Returns the server's directives of these names. It inherits the stream's only if it has none of them.
    fn inherited(&self, stream: &'a [Directive], names: &[&str]) -> Vec<&'a Directive> {
        let within = |block: &'a [Directive]| -> Vec<_> {
            block.iter().filter(|directive| names.iter().any(|name| directive.is(name))).collect()
        };
        Some(within(&self.directive.block)).filter(|own| !own.is_empty()).unwrap_or_else(|| within(stream))
    }
}

fn denied_sources(rules: Vec<&Directive>, draft: &mut Draft) -> AddressSet {
    if let Some(surplus) = rules.get(MAX_RANGES) {
        draft.lose_restriction(
            &surplus.place,
            format!("there are more than {MAX_RANGES} allow and deny rules"),
        );
        return AddressSet::default();
    }
    let mut chain = RuleChain::default();
    // Rules of one kind in a row are applied together, because each step takes time in proportion to the set.
    for run in rules.chunk_by(|a, b| a.is("allow") == b.is("allow")) {
        let mut ranges = Vec::new();
        for rule in run {
            match rule.words()[1..] {
                ["all"] => ranges.extend(AddressSet::everyone().ranges()),
                ["unix:"] => {}
                [text] if let Ok(range) = value::range(text) => ranges.push(range),
                _ => draft.lose_restriction(&rule.place, "this is not an IP address or a CIDR range"),
            }
        }
        let sources = AddressSet::of(ranges);
        if run[0].is("allow") { chain.allow(&sources) } else { chain.deny(&sources) }
    }
    chain.denied().clone()
}

fn carry_over_upstream(directive: &Directive, draft: &mut Draft) {
    let place = &directive.place;
    match directive.words()[..] {
        ["server", _, ref options @ ..] if options.contains(&"down") => {
            draft.note(place, "a server that is down was left out")
        }
        ["server", address, ref options @ ..] => {
            draft.backends.push(address.into());
            for option in options {
                match option.split('=').next() {
                    Some("backup") => draft.note(place, draft::BACKUP_SERVER),
                    Some("weight") => draft.note(place, draft::SERVER_WEIGHT),
                    Some("max_conns") => draft.note(place, draft::SERVER_CONNECTIONS),
                    _ => {}
                }
            }
        }
        ["hash", "$remote_addr" | "$binary_remote_addr", ..] => draft.set("balance", "mode", "source"),
        ["hash", ..] => draft.note(place, draft::OTHER_ALGORITHM),
        ["least_conn" | "least_time" | "random" | "zone", ..] | [] => {}
        [name, ..] => draft.note(place, format!("{name:?} is not carried over")),
    }
}

fn carry_over_server(directive: &Directive, draft: &mut Draft) {
    let place = &directive.place;
    match directive.words()[..] {
        ["listen", _, ref options @ ..] if options.contains(&"ssl") => {
            draft.note(place, draft::TERMINATES_TLS)
        }
        ["proxy_connect_timeout", time] => {
            // A bare number is seconds.
            let unit = if time.bytes().all(|byte| byte.is_ascii_digit()) { "s" } else { "" };
            draft.set("timeouts", "dial", format!("{time}{unit}"));
        }
        ["proxy_protocol", "on"] => draft.note(place, draft::SENDS_PROXY_HEADER),
        ["include", _] => draft
            .lose_restriction(place, "this include finds no file here, and may hold rules where nginx runs"),
        [_, "off"] | [] => {}
        [name, ..] if RESTRICTING.contains(&name) || name.starts_with("js_") || name.contains("_by_lua") => {
            draft.lose_restriction(place, format!("{name:?} may turn clients away"));
        }
        [name, ..] if NEED_NO_NOTE.contains(&name) || name.starts_with("proxy_next_upstream") => {}
        [name, ..] => draft.note(place, format!("{name:?} is not carried over")),
    }
}

const RESTRICTING: &[&str] =
    &["limit_conn", "return", "server_name", "ssl_reject_handshake", "ssl_verify_client"];
/// These are read elsewhere, or the gateway does their job in its own way.
const NEED_NO_NOTE: &[&str] = &[
    "access_log",
    "allow",
    "deny",
    "error_log",
    "listen",
    "log_format",
    "proxy_buffer_size",
    "proxy_pass",
    "proxy_socket_keepalive",
    "proxy_timeout",
    "set_real_ip_from",
    "tcp_nodelay",
];
