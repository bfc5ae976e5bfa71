//! Finds whom an HAProxy proxy keeps out.

use std::collections::BTreeMap;

use super::condition;
use super::syntax::Line;
use crate::setup::address_set::{AddressSet, RuleChain};
use crate::setup::draft::Draft;

/// Returns the addresses that the rules of one frontend or backend reject. Any other restriction is added to the
/// draft's lost ones.
pub fn denied_sources(lines: &[&Line], draft: &mut Draft) -> AddressSet {
    // HAProxy has a chain for each phase, and a client has to pass all of them.
    let mut phases: BTreeMap<&str, Phase<'_>> = BTreeMap::new();
    for line in lines {
        match line.words()[..] {
            ["tcp-request", name @ ("connection" | "session" | "content"), action, ref rest @ ..] => {
                phases.entry(name).or_default().add(line, action, rest, lines, draft);
            }
            ["http-request" | "http-response" | "quic-initial", action, ..]
            | ["tcp-response", "content", action, ..]
                if may_turn_away(action) =>
            {
                draft.lose_restriction(
                    line,
                    format!("{action:?} may turn requests away; see the gateway's rules"),
                );
            }
            [keyword, ..] if RESTRICTING_KEYWORDS.contains(&keyword) || keyword.contains('$') => {
                draft.lose_restriction(line, format!("{keyword:?} may turn clients away"));
            }
            ["bind", _, ref options @ ..] => {
                let is_restricting = |pair: &&[&str]| {
                    matches!(
                        pair,
                        ["verify", "required" | "optional"] | ["interface" | "namespace" | "crt-list", _]
                    )
                };
                if has_variable_option(options) {
                    draft.lose_restriction(line, "bind takes options from a variable");
                }
                let strict_sni = options.iter().find(|option| **option == "strict-sni");
                for option in options.windows(2).filter(is_restricting).map(|pair| &pair[0]).chain(strict_sni)
                {
                    draft.lose_restriction(line, format!("bind's {option:?} limits who can connect"));
                }
            }
            _ => {}
        }
    }
    phases.values().fold(AddressSet::default(), |denied, phase| denied.union(phase.chain.denied()))
}

/// Returns the addresses for which a frontend chooses no backend.
pub fn unrouted_sources(lines: &[&Line], draft: &mut Draft) -> AddressSet {
    let routes = || lines.iter().map(|line| (line, line.words()));
    if routes().any(|(_, words)| matches!(words[..], ["default_backend", _] | ["use_backend", _])) {
        return AddressSet::default();
    }
    let mut unrouted = AddressSet::everyone();
    for (line, words) in routes() {
        let ["use_backend", _, ref words @ ..] = words[..] else { continue };
        unrouted =
            unrouted.without(&condition::sources(words, &in_section_of(line, lines)).unwrap_or_else(|why| {
                draft.lose_restriction(line, format!("only some clients reach the backend, and {why}"));
                AddressSet::everyone()
            }));
    }
    unrouted
}

#[derive(Default)]
struct Phase<'a> {
    chain: RuleChain,
    /// An `accept` that cannot be carried over, and why. It matters only if a `reject` follows.
    unclear_accept: Option<(&'a Line, String)>,
    /// Whether an earlier `accept` is taken to match every client. One that tests for a ClientHello may match none, if
    /// HAProxy terminates TLS or does not wait for it, and the rules after it are in force then.
    has_accepted_everyone: bool,
}

impl<'a> Phase<'a> {
    fn add(&mut self, line: &'a Line, action: &str, rest: &[&str], lines: &[&Line], draft: &mut Draft) {
        let start = rest.iter().position(|word| matches!(*word, "if" | "unless")).unwrap_or(rest.len());
        let sources = match condition::sources(&rest[start..], &in_section_of(line, lines)) {
            Ok(sources) if sources.complement().is_empty() => {
                self.has_accepted_everyone |= action == "accept";
                Ok(sources)
            }
            Ok(_) if self.has_accepted_everyone => {
                Err("an earlier rule may or may not accept every client first".into())
            }
            other => other,
        };
        match (action, sources) {
            ("accept", Ok(sources)) => self.chain.allow(&sources),
            ("accept", Err(why)) => self.unclear_accept = Some((line, why)),
            ("reject" | "silent-drop", Ok(sources)) => match &self.unclear_accept {
                None => self.chain.deny(&sources),
                Some((accept, why)) => {
                    draft.lose_restriction(
                        line,
                        format!("it rejects clients that {accept} does not accept, and {why}"),
                    );
                }
            },
            ("reject" | "silent-drop", Err(why)) => {
                draft.lose_restriction(line, format!("it rejects clients, and {why}"))
            }
            _ if may_turn_away(action) || action == "set-src" => {
                draft.lose_restriction(line, format!("{action:?} may decide who is served"));
            }
            _ => draft.note(line, format!("the action {action:?} is not carried over")),
        }
    }
}

/// A rule sees only the ACLs of its own section.
fn in_section_of<'a>(rule: &Line, lines: &[&'a Line]) -> Vec<&'a Line> {
    lines.iter().copied().filter(|line| line.section == rule.section).collect()
}

/// A variable is harmless only as the value of an option that names a file or a number.
fn has_variable_option(options: &[&str]) -> bool {
    let previous = std::iter::once(&"").chain(options);
    previous.zip(options).any(|(previous, option)| {
        option.contains('$')
            && (option.contains("[*]") || !matches!(*previous, "crt" | "maxconn" | "backlog"))
    })
}

fn may_turn_away(action: &str) -> bool {
    let actions = [
        "auth",
        "close",
        "deny",
        "dgram-drop",
        "redirect",
        "reject",
        "return",
        "silent-drop",
        "tarpit",
        "use-service",
    ];
    actions.contains(&action) || action.starts_with("lua.") || action.contains('$')
}

const RESTRICTING_KEYWORDS: &[&str] = &[
    "block",
    "disabled",
    "filter",
    "rate-limit",
    "redirect",
    "reqdeny",
    "reqideny",
    "reqitarpit",
    "reqtarpit",
    "use-server",
];
