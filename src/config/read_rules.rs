//! Reads the `rules` list.

use std::collections::HashMap;
use std::time::Duration;

use super::backend::{BackendConfig, Endpoint};
use super::keys::{LIMIT_KEYS, MATCH_KEYS, RULE_KEYS, nearest};
use super::reader::Reader;
use super::rule::{Fallback, Limit, Matcher, Pattern, Rule};
use super::value::{self, Parsed};
use super::yaml::{Node, Value};

/// The entries of one map, and the key that leads to it.
struct Fields {
    key: String,
    nodes: HashMap<&'static str, Node>,
}

/// Reads the rules. `known` lists the backends that a rule may name, and is `None` if discovery may add others.
pub(super) fn read_rules(reader: &mut Reader, known: Option<&[BackendConfig]>) -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    for (index, node) in reader.items("rules").iter().enumerate() {
        let fields = read_fields(reader, format!("rules[{index}]"), node, RULE_KEYS);
        let rule = read_rule(reader, &fields, known);
        let acts =
            ["backends", "limit", "deny", "log"].iter().any(|action| fields.nodes.contains_key(action));
        let mut fault = |fault: &str, remedy| reader.problems.add(&node.origin, &fields.key, fault, remedy);
        if !fields.nodes.contains_key("name") {
            fault("it has no name", "add one; a client that the rule rejects is told this name");
        } else if !rule.name.is_empty() && rules.iter().any(|earlier| earlier.name == rule.name) {
            fault("an earlier rule has this name", "give each rule its own name");
        }
        if rule.deny && (rule.limit.is_some() || !rule.backends.is_empty()) {
            fault("it denies, and so can neither limit nor route", "remove one or the other");
        } else if acts && !fields.nodes.contains_key("match") {
            fault("it has no match", "add one, or `match: {}` to cover every request");
        }
        rules.push(rule);
    }
    rules
}

fn read_rule(reader: &mut Reader, fields: &Fields, known: Option<&[BackendConfig]>) -> Rule {
    let name = |text: &str| {
        let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        (is_plain && (1..64).contains(&text.len()))
            .then(|| text.to_owned())
            .ok_or("write up to 63 of a-z, 0-9 and -".into())
    };
    let backend = |text: &str| {
        let endpoint = Endpoint::parse(text)?;
        let is_known = known.is_none_or(|known| known.iter().any(|backend| backend.endpoint == endpoint));
        is_known.then_some(endpoint).ok_or("name one of those under backends".to_owned())
    };
    let fallbacks = [("any", Fallback::Any), ("refuse", Fallback::Refuse)];
    Rule {
        name: read_field(reader, fields, "name", name).unwrap_or_default(),
        matcher: read_section(reader, fields, "match", MATCH_KEYS)
            .map(|fields| read_matcher(reader, &fields))
            .unwrap_or_default(),
        backends: read_field_list(reader, fields, "backends", backend),
        fallback: read_field(reader, fields, "fallback", value::one_of(&fallbacks)).unwrap_or(Fallback::Any),
        limit: read_section(reader, fields, "limit", LIMIT_KEYS)
            .map(|limit| read_limit(reader, &limit, &fields.nodes["limit"])),
        deny: read_field(reader, fields, "deny", value::boolean).unwrap_or(false),
        log: read_field(reader, fields, "log", value::boolean).unwrap_or(false),
        dry_run: read_field(reader, fields, "dryRun", value::boolean).unwrap_or(false),
    }
}

fn read_matcher(reader: &mut Reader, fields: &Fields) -> Matcher {
    let mut texts = |name| read_field_list(reader, fields, name, Pattern::parser(|text| Ok(text.to_owned())));
    Matcher {
        api_groups: texts("apiGroups"),
        resources: texts("resources"),
        names: texts("names"),
        namespaces: texts("namespaces"),
        paths: texts("paths"),
        users: texts("users"),
        groups: texts("groups"),
        user_agents: texts("userAgents"),
        verbs: read_field_list(reader, fields, "verbs", Pattern::parser(Matcher::verb)),
        sources: read_field_list(reader, fields, "sources", Pattern::parser(value::range)),
        unpaginated: read_field(reader, fields, "unpaginated", value::boolean),
        watch_list: read_field(reader, fields, "watchList", value::boolean),
    }
}

fn read_limit(reader: &mut Reader, fields: &Fields, node: &Node) -> Limit {
    if !fields.nodes.contains_key("rate") && !fields.nodes.contains_key("inFlight") {
        reader.problems.add(&node.origin, &fields.key, "it limits nothing", "set rate, inFlight or both");
    }
    let rate: Option<f64> = read_field(reader, fields, "rate", value::rate);
    let timeout = read_field(reader, fields, "queueTimeout", value::duration(Duration::from_millis(1)));
    Limit {
        rate,
        burst: read_field(reader, fields, "burst", value::count(1..=1_000_000))
            .unwrap_or(rate.map_or(1, |rate| rate.ceil() as u32)),
        in_flight: read_field(reader, fields, "inFlight", value::count(1..=1_000_000)),
        per_user: read_field(reader, fields, "per", value::one_of(&[("all", false), ("user", true)]))
            .unwrap_or(false),
        queue: read_field(reader, fields, "queue", value::count(0..=10_000)).unwrap_or(0),
        queue_timeout: timeout.unwrap_or(Duration::from_secs(1)),
    }
}

fn read_section(reader: &mut Reader, fields: &Fields, name: &str, known: &[&'static str]) -> Option<Fields> {
    Some(read_fields(reader, format!("{}.{name}", fields.key), fields.nodes.get(name)?, known))
}

fn read_fields(reader: &mut Reader, key: String, node: &Node, known: &[&'static str]) -> Fields {
    let mut nodes = HashMap::new();
    let Value::Map(entries) = &node.value else {
        reader.problems.add(
            &node.origin,
            &key,
            "this is not a map",
            format!("its keys are {}", known.join(", ")),
        );
        return Fields { key, nodes };
    };
    for (name, node) in entries {
        let mut fault = |fault, remedy: String| {
            reader.problems.add(&node.origin, &format!("{key}.{name}"), fault, remedy)
        };
        match known.iter().find(|known| *known == name) {
            None => fault(
                "unknown key",
                format!("did you mean {}?", nearest(name, known.iter().copied()).unwrap_or("")),
            ),
            Some(name) if nodes.insert(*name, node.clone()).is_some() => {
                fault("set twice", "remove one of the two".into())
            }
            Some(_) => {}
        }
    }
    Fields { key, nodes }
}

fn read_field<T>(
    reader: &mut Reader,
    fields: &Fields,
    name: &str,
    parse: impl Fn(&str) -> Parsed<T>,
) -> Option<T> {
    reader.scalar(&format!("{}.{name}", fields.key), fields.nodes.get(name)?, parse)
}

/// Reads a list, or a single value as a list of one. An empty list is refused, because it could mean "all" or "none".
fn read_field_list<T>(
    reader: &mut Reader,
    fields: &Fields,
    name: &str,
    parse: impl Fn(&str) -> Parsed<T>,
) -> Vec<T> {
    let key = format!("{}.{name}", fields.key);
    match fields.nodes.get(name) {
        Some(Node { value: Value::List(items), origin }) if items.is_empty() => {
            reader.problems.add(origin, &key, "the list is empty", "fill it or remove it");
            Vec::new()
        }
        Some(Node { value: Value::List(items), .. }) => {
            items.iter().filter_map(|item| reader.scalar(&key, item, &parse)).collect()
        }
        lone => Vec::from_iter(lone.and_then(|node| reader.scalar(&key, node, parse))),
    }
}
