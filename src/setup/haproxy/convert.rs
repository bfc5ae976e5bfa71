//! Finds the apiservers' proxy, and turns its settings into a draft.

use super::access;
use super::syntax::{self, Line, Section};
use crate::setup::draft::{self, Bind, Draft, has_apiserver_port};
use crate::text::quoted_list;

/// Builds a draft from an `haproxy.cfg`. `wanted` names the `frontend` or `listen` section to use, and is
/// needed only if the one for the apiservers cannot be detected.
pub fn read(text: &str, wanted: Option<&str>) -> Result<Draft, String> {
    let sections = syntax::sections(text)?;
    let proxy = choose(&sections, wanted)?;
    let [backend] = proxy.backends[..] else {
        return Err(format!(
            "{:?} routes to several backends, and the gateway cannot share a port; give the apiservers a frontend \
             of their own, or use --listen and --backend",
            proxy.frontend.name
        ));
    };
    let (front, back) = (&proxy.lines, backend.effective_lines(&sections));
    let mut draft = Draft::default();
    front.iter().for_each(|line| carry_over_frontend(line, &mut draft));
    back.iter().for_each(|line| carry_over_backend(line, proxy.port(), &mut draft));
    if back.iter().any(|line| line.words() == ["stick", "on", "src"]) {
        draft.set("balance", "mode", "source");
    }

    for line in front {
        if let ["use_backend" | "default_backend", name, ..] = line.words()[..]
            && sections.iter().all(|section| section.name != name)
        {
            draft.lose_restriction(
                line,
                "some clients go to a backend that is computed, or is not in this file",
            );
        }
    }
    let terminates_tls = front.iter().any(|line| line.words()[0] == "bind" && line.words().contains(&"ssl"));
    for line in sections.iter().filter(|section| section.kind == "global").flat_map(|section| &section.lines)
    {
        if terminates_tls && line.words().contains(&"strict-sni") {
            draft.lose_restriction(line, "\"strict-sni\" limits who can connect");
        }
    }
    let mut denied =
        access::denied_sources(front, &mut draft).union(&access::denied_sources(&back, &mut draft));
    if !std::ptr::eq(proxy.frontend, backend) {
        denied = denied.union(&access::unrouted_sources(front, &mut draft));
    }
    let expects_header =
        |line: &&&Line| line.words().iter().any(|word| matches!(*word, "accept-proxy" | "expect-proxy"));
    if let Some(line) = front.iter().find(expects_header).filter(|_| !denied.is_empty()) {
        draft.lose_restriction(
            line,
            "with PROXY headers, the rules on addresses may mean the balancer or the client",
        );
        denied = Default::default();
    }
    draft.listen_like(&proxy.binds(), &denied)?;

    let serves = |section: &&Section| matches!(&*section.kind, "frontend" | "listen" | "log-forward");
    for other in sections.iter().filter(serves).filter(|other| !std::ptr::eq(*other, proxy.frontend)) {
        let name = format!("{:?}", other.name);
        draft.notes.push(format!("{name} serves something else, which stops if HAProxy does"));
        draft.check_overlap(name, &Proxy::of(other, &sections).binds());
    }
    Ok(draft)
}

/// A frontend, with the backends that it can choose.
struct Proxy<'a> {
    frontend: &'a Section,
    lines: Vec<&'a Line>,
    backends: Vec<&'a Section>,
}

fn choose<'a>(sections: &'a [Section], wanted: Option<&str>) -> Result<Proxy<'a>, String> {
    let frontends = sections.iter().filter(|section| matches!(&*section.kind, "frontend" | "listen"));
    let mut proxies: Vec<_> = frontends.map(|frontend| Proxy::of(frontend, sections)).collect();
    proxies.retain(|proxy| !proxy.backends.is_empty());
    if proxies.is_empty() {
        return Err(
            "it has no frontend or listen section with a backend; check the file and its line endings".into(),
        );
    }
    let names = quoted_list(proxies.iter().map(|proxy| &proxy.frontend.name));
    match wanted {
        Some(name) => proxies.retain(|proxy| proxy.frontend.name == name),
        None if proxies.len() > 1 => proxies.retain(Proxy::leads_to_an_apiserver_port),
        None => {}
    }
    match <[_; 1]>::try_from(proxies) {
        Ok([proxy]) => Ok(proxy),
        Err(_) => Err(format!("cannot tell which of {names} serves the apiservers; name it with --frontend")),
    }
}

impl<'a> Proxy<'a> {
    fn of(frontend: &'a Section, sections: &'a [Section]) -> Self {
        let lines = frontend.effective_lines(sections);
        let has_servers =
            |section: &Section| section.lines.iter().any(|line| line.words()[0].starts_with("server"));
        let names = |keyword: &'static str| {
            lines
                .iter()
                .map(|line| line.words())
                .filter(move |words| words[0] == keyword)
                .filter_map(|words| words.get(1).copied())
        };
        let chosen: Vec<_> = names("use_backend").chain(names("default_backend").next_back()).collect();
        let is_backend = |section: &&Section| match &*section.kind {
            "listen" if std::ptr::eq(*section, frontend) => has_servers(section),
            "backend" | "listen" => chosen.contains(&&*section.name),
            _ => false,
        };
        let backends = sections.iter().filter(is_backend).collect();
        Self { frontend, lines, backends }
    }

    fn binds(&self) -> Vec<Bind> {
        let mut binds = Vec::new();
        for line in &self.lines {
            if let ["bind", addresses, ref options @ ..] = line.words()[..] {
                let is_v6_only = options.contains(&"v6only") && !options.contains(&"v4v6");
                binds.extend(
                    addresses.split(',').map(|address| Bind { address: listen_address(address), is_v6_only }),
                );
            }
        }
        binds
    }

    fn port(&self) -> Option<u16> {
        self.binds().first()?.address.rsplit_once(':')?.1.parse().ok()
    }

    fn leads_to_an_apiserver_port(&self) -> bool {
        self.backends.iter().flat_map(|backend| &backend.lines).any(|line| match line.words()[..] {
            ["server", _, address, ..] | ["server-template", _, _, address, ..] => {
                has_apiserver_port(&server_address(address, self.port()))
            }
            _ => false,
        })
    }
}

fn carry_over_frontend(line: &Line, draft: &mut Draft) {
    match line.words()[..] {
        ["bind", _, ref options @ ..] => {
            for option in options {
                match *option {
                    "accept-proxy" => draft.note(line, draft::EXPECTS_PROXY_HEADER),
                    "ssl" => draft.note(line, draft::TERMINATES_TLS),
                    "transparent" => {
                        draft.note(line, "the gateway binds only an address that the host has; use 0.0.0.0")
                    }
                    _ => {}
                }
            }
        }
        ["maxconn", count] => draft.set("limits", "connections", count),
        _ => note_if_lost(line, draft),
    }
}

fn carry_over_backend(line: &Line, client_port: Option<u16>, draft: &mut Draft) {
    match line.words()[..] {
        ["server", _, _, ref options @ ..] if options.contains(&"disabled") => {
            draft.note(line, "a disabled server was left out");
        }
        ["server", _, address, ref options @ ..] => {
            draft.backends.push(server_address(address, client_port));
            note_server_options(line, options, draft);
        }
        ["server-template", _, _, address, ref options @ ..] => {
            draft.set("discovery", "dns", server_address(address, client_port));
            note_server_options(line, options, draft);
        }
        ["default-server", ref options @ ..] => {
            // A weight that all servers share changes nothing.
            let options: Vec<_> = options.iter().copied().filter(|option| *option != "weight").collect();
            note_server_options(line, &options, draft);
        }
        ["balance", "source", ..] => draft.set("balance", "mode", "source"),
        ["balance"] | ["balance", "roundrobin" | "static-rr" | "leastconn" | "random", ..] => {
            draft.set("balance", "mode", "adaptive");
        }
        ["balance", ..] => {
            draft.set("balance", "mode", "adaptive");
            draft.note(line, draft::OTHER_ALGORITHM);
        }
        ["timeout", "connect", time] => {
            // A bare number is milliseconds.
            let unit = if time.bytes().all(|byte| byte.is_ascii_digit()) { "ms" } else { "" };
            draft.set("timeouts", "dial", format!("{time}{unit}"));
        }
        _ => note_if_lost(line, draft),
    }
}

fn note_server_options(line: &Line, options: &[&str], draft: &mut Draft) {
    for option in options {
        match *option {
            "backup" => draft.note(line, draft::BACKUP_SERVER),
            "weight" => draft.note(line, draft::SERVER_WEIGHT),
            "maxconn" => draft.note(line, draft::SERVER_CONNECTIONS),
            "source" => draft.note(line, "the gateway does not choose its source address"),
            _ if option.starts_with("send-proxy") => draft.note(line, draft::SENDS_PROXY_HEADER),
            _ => {}
        }
    }
}

fn note_if_lost(line: &Line, draft: &mut Draft) {
    match line.words()[..] {
        ["option", name, ..] if HARMLESS_OPTIONS.contains(&name) => {}
        ["option", name, ..] => draft.note(line, format!("option {name:?} is not carried over")),
        ["stick", "on", "src"] => {}
        [keyword, ..] if !NEED_NO_NOTE.contains(&keyword) => {
            draft.note(line, format!("{keyword:?} is not carried over"))
        }
        _ => {}
    }
}

fn listen_address(address: &str) -> String {
    match (address.starts_with("ipv6@"), without_family(address).rsplit_once(':')) {
        (true, Some(("" | "*", port))) => format!("[::]:{port}"),
        (false, Some(("" | "*", port))) => format!("0.0.0.0:{port}"),
        (_, Some((host, port))) => join(host, port),
        (_, None) => address.into(),
    }
}

/// A server without a port gets the port that the client has dialled, and `+N` or `-N` is an offset from that.
fn server_address(address: &str, client_port: Option<u16>) -> String {
    let address = without_family(address);
    let (host, port) = address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, ""));
    let offset = if port.is_empty() {
        Some(0)
    } else {
        port.parse::<i32>().ok().filter(|_| port.starts_with(['+', '-']))
    };
    match offset.zip(client_port) {
        Some((offset, client_port)) => join(host, &offset.saturating_add(client_port.into()).to_string()),
        None => join(host, port),
    }
}

fn without_family(address: &str) -> &str {
    address.trim_start_matches("ipv4@").trim_start_matches("ipv6@")
}

/// Puts brackets around an IPv6 host. HAProxy needs none, because it reads the port after the last colon, as
/// in `:::8443`.
fn join(host: &str, port: &str) -> String {
    if host.parse::<std::net::Ipv6Addr>().is_ok() {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// These are read for the frontend, for the backend or by `access`, or the gateway does their job in its own way.
const NEED_NO_NOTE: &[&str] = &[
    "acl",
    "balance",
    "bind",
    "default-server",
    "default_backend",
    "description",
    "enabled",
    "errorfile",
    "hash-type",
    "http-check",
    "log",
    "log-format",
    "maxconn",
    "mode",
    "retries",
    "server",
    "server-template",
    "stick-table",
    "tcp-check",
    "tcp-request",
    "timeout",
    "use_backend",
];
const HARMLESS_OPTIONS: &[&str] = &[
    "clitcpka",
    "dontlog-normal",
    "dontlognull",
    "forwardfor",
    "http-server-close",
    "httpchk",
    "httplog",
    "log-health-checks",
    "redispatch",
    "srvtcpka",
    "ssl-hello-chk",
    "tcp-check",
    "tcpka",
    "tcplog",
];
