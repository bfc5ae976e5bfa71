//! Parsers for the kinds of value that a setting can take. Each parser's error tells the user what to write instead.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use rustls::pki_types::ServerName;

pub type Parsed<T> = Result<T, String>;

pub fn address(text: &str) -> Parsed<SocketAddr> {
    let on = |ip: Ipv4Addr, port: &str| port.parse().ok().map(|port: u16| SocketAddr::from((ip, port)));
    match text.split_once(':') {
        Some(("" | "*", port)) if !port.contains(':') => on(Ipv4Addr::UNSPECIFIED, port),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        _ => text.parse().ok(),
    }
    .ok_or_else(|| "write an IP address and a port, such as 0.0.0.0:8443 or [::1]:8443".into())
}

/// Parses a CIDR range. A single address counts as a range that holds only that address.
pub fn range(text: &str) -> Parsed<ipnet::IpNet> {
    let range = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(ipnet::IpNet::from));
    range.map_err(|_| "write an address or a range, such as 10.0.0.0/24".into())
}

pub fn path(text: &str) -> Parsed<PathBuf> {
    (!text.is_empty()).then(|| text.into()).ok_or("write a path".into())
}

pub fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

pub fn chance(text: &str) -> Parsed<f64> {
    let chance = text.parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or_else(|| "write a number from 0 to 1, such as 0.001".into())
}

pub const RATES: RangeInclusive<f64> = 0.001..=1e6;

pub fn rate(text: &str) -> Parsed<f64> {
    let rate = text.parse().ok().filter(|rate| RATES.contains(rate));
    rate.ok_or_else(|| "write the requests a second, from 0.001 to 1000000".into())
}

pub fn count(range: RangeInclusive<u32>) -> impl Fn(&str) -> Parsed<u32> {
    move |text| {
        let count = text.parse().ok().filter(|count| range.contains(count));
        count.ok_or_else(|| format!("write a whole number from {} to {}", range.start(), range.end()))
    }
}

/// Returns a parser for a duration of at least `least` and at most a day.
pub fn duration(least: Duration) -> impl Fn(&str) -> Parsed<Duration> {
    move |text| {
        let duration =
            humantime::parse_duration(text).ok().filter(|d| (least..=Duration::from_hours(24)).contains(d));
        let least = humantime::format_duration(least);
        duration.ok_or_else(|| {
            format!("write a duration from {least} to 24h with its unit, such as 500ms or 10s")
        })
    }
}

pub fn size(text: &str) -> Parsed<usize> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim() {
        "" => Some(1),
        "Ki" | "KiB" => Some(1 << 10),
        "Mi" | "MiB" => Some(1 << 20),
        "Gi" | "GiB" => Some(1 << 30),
        _ => None,
    };
    let size = unit.and_then(|unit| number.parse::<usize>().ok()?.checked_mul(unit));
    size.ok_or_else(|| "write a whole number of bytes, Ki, Mi or Gi, such as 256Mi".into())
}

pub fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        chosen.map(|(_, value)| *value).ok_or_else(|| format!("write one of: {}", names()))
    }
}

pub fn header_name(text: &str) -> Parsed<HeaderName> {
    text.parse().map_err(|_| "write an HTTP header name, such as X-Remote-User".into())
}

pub fn server_name(text: &str) -> Parsed<ServerName<'static>> {
    ServerName::try_from(text.to_owned())
        .map_err(|_| "write a DNS name or an IP address, with no port".into())
}
