//! Works out which client addresses an HAProxy condition matches.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use super::syntax::Line;
use crate::config::{MAX_RANGES, value};
use crate::files;
use crate::setup::address_set::AddressSet;

/// `words` start at the `if` or `unless`, and are empty for a rule without a condition. `lines` define the named ACLs.
/// The error says why the condition cannot be expressed as addresses.
pub fn sources(words: &[&str], lines: &[&Line]) -> Result<AddressSet, String> {
    let (keyword, expression) = match words {
        [] => return Ok(AddressSet::everyone()),
        [keyword @ ("if" | "unless"), expression @ ..] => (*keyword, expression),
        _ => return Err("its condition cannot be read".into()),
    };
    let mut matched = AddressSet::default();
    for terms in expression.split(|word| matches!(*word, "or" | "||")) {
        matched = matched.union(&all_of(terms, lines)?);
    }
    Ok(if keyword == "unless" { matched.complement() } else { matched })
}

fn all_of(terms: &[&str], lines: &[&Line]) -> Result<AddressSet, String> {
    let mut matched = AddressSet::everyone();
    let mut is_negated = false;
    let mut words = terms.iter().copied();
    while let Some(word) = words.next() {
        let mut name = word;
        while let Some(rest) = name.strip_prefix('!') {
            name = rest;
            is_negated = !is_negated;
        }
        let term = match name {
            "" => continue,
            "{" => criterion(&words.by_ref().take_while(|word| *word != "}").collect::<Vec<_>>())?,
            name => named(name, lines)?,
        };
        matched = if std::mem::take(&mut is_negated) {
            matched.without(&term)
        } else {
            matched.intersection(&term)
        };
    }
    Ok(matched)
}

/// Several `acl` lines with one name match whatever any of them does.
fn named(name: &str, lines: &[&Line]) -> Result<AddressSet, String> {
    let mut matched: Option<AddressSet> = None;
    for line in lines {
        if let ["acl", defined, definition @ ..] = &line.words()[..]
            && *defined == name
        {
            matched = Some(matched.unwrap_or_default().union(&criterion(definition)?));
        }
    }
    match (matched, name) {
        (Some(matched), _) => Ok(matched),
        (None, "TRUE") => Ok(AddressSet::everyone()),
        (None, "FALSE") => Ok(AddressSet::default()),
        (None, "LOCALHOST") => criterion(&["src", "127.0.0.0/8", "::1"]),
        (None, _) => Err(format!("it depends on {name:?}, which is not a list of addresses")),
    }
}

fn criterion(words: &[&str]) -> Result<AddressSet, String> {
    let mut patterns = match words {
        ["src", patterns @ ..] => patterns,
        // Every client of the gateway starts with a TLS ClientHello.
        ["req_ssl_hello_type" | "req.ssl_hello_type", "1"] => return Ok(AddressSet::everyone()),
        _ => {
            return Err(format!(
                "it depends on {:?}, and not only on the client's address",
                words.first().unwrap_or(&"")
            ));
        }
    };
    let mut texts = Vec::new();
    loop {
        patterns = match patterns {
            [] => break,
            ["-m", "ip", rest @ ..] | ["-i" | "-n" | "--", rest @ ..] => rest,
            ["-f", path, rest @ ..] => {
                let file = files::read_proxy_file(path.as_ref())?;
                let lines =
                    file.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
                let listed: Vec<_> = lines.map(str::to_owned).collect();
                if listed.is_empty() {
                    return Err(format!("its file {path:?} is empty, so another program may fill it later"));
                }
                texts.extend(listed);
                rest
            }
            [text, rest @ ..] => {
                texts.push((*text).to_owned());
                rest
            }
        };
    }
    if texts.len() > MAX_RANGES {
        return Err(format!("it lists more than {MAX_RANGES} ranges"));
    }
    let ranges = texts.iter().map(|text| {
        value::range(text)
            .map_err(|_| "it lists something that is not an IP address or a CIDR range".to_owned())
    });
    Ok(AddressSet::of(ranges.collect::<Result<Vec<_>, _>>()?.into_iter().flat_map(with_ipv4)))
}

/// HAProxy compares an IPv4 client with an IPv6 pattern as `::ffff:a.b.c.d`, and the gateway does not.
fn with_ipv4(range: IpNet) -> Vec<IpNet> {
    let mapped = IpNet::new_assert(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped().into(), 96);
    if mapped.contains(&range) {
        vec![IpNet::new_assert(range.addr().to_canonical(), range.prefix_len() - 96)]
    } else if range.contains(&mapped) {
        vec![range, Ipv4Net::default().into()]
    } else {
        vec![range]
    }
}
