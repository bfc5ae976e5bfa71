//! Protects the routes that change state or show user names against requests from the network and from web pages.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::uri::Authority;
use http::{HeaderName, HeaderValue, Method, Request, header};
use ipnet::IpNet;

/// The header that every POST must carry, against cross-site request forgery. An HTML form cannot send it,
/// and another site's script would first need a CORS preflight, which is refused.
pub const CSRF_HEADER: HeaderName = HeaderName::from_static("evenkeel-admin");

/// Checks whether a request may use a private route. The error is the message to send to the client.
pub fn check<B>(request: &Request<B>, peer: IpAddr, trusted: &[IpNet]) -> Result<(), &'static str> {
    let (headers, peer) = (request.headers(), peer.to_canonical());
    let is_relayed = ["forwarded", "via", "x-forwarded-for"].iter().any(|name| headers.contains_key(*name));
    // Other loopback addresses do not count: a service mesh's sidecar forwards network traffic from 127.0.0.6.
    let is_local = (peer == Ipv4Addr::LOCALHOST || peer == Ipv6Addr::LOCALHOST) && !is_relayed;
    if !is_local && !trusted.iter().any(|range| range.contains(&peer)) {
        return Err(
            "this route answers only to the gateway's own host; use an SSH tunnel, or admin.trustedSources",
        );
    }
    // In DNS rebinding, a site points its own name at this host, and its scripts then count as same-origin.
    if !headers.get(header::HOST).is_some_and(cannot_be_rebound) {
        return Err("this route answers only to an IP address or localhost, not to another name");
    }
    let site = headers.get("sec-fetch-site");
    if headers.contains_key(header::ORIGIN)
        || site.is_some_and(|site| site != "same-origin" && site != "none")
    {
        return Err("this route does not answer to other web pages");
    }
    if request.method() == Method::POST && !headers.contains_key(CSRF_HEADER) {
        return Err("a change needs the header Evenkeel-Admin");
    }
    Ok(())
}

fn cannot_be_rebound(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_host_and_trusted_ranges_get_in_and_no_page_does() {
        for (method, peer, headers, allowed) in [
            ("GET", "127.0.0.1", "host=127.0.0.1:9643", true),
            ("GET", "::ffff:127.0.0.1", "host=localhost sec-fetch-site=same-origin", true),
            ("POST", "::1", "host=[::1]:1 evenkeel-admin=1", true),
            ("POST", "192.0.2.9", "host=192.0.2.1 evenkeel-admin=1 via=1", true),
            ("GET", "127.0.0.6", "host=127.0.0.1", false),
            ("GET", "198.51.100.1", "host=127.0.0.1", false),
            ("GET", "127.0.0.1", "host=127.0.0.1 x-forwarded-for=198.51.100.1", false),
            ("GET", "127.0.0.1", "host=rebound.example:9643", false),
            ("GET", "127.0.0.1", "host=localhost.example", false),
            ("GET", "127.0.0.1", "accept=*", false),
            ("GET", "127.0.0.1", "host=localhost sec-fetch-site=same-site", false),
            ("POST", "127.0.0.1", "host=localhost", false),
            ("POST", "127.0.0.1", "host=localhost evenkeel-admin=1 origin=null", false),
        ] {
            let lines = headers.split(' ').map(|line| line.split_once('=').unwrap());
            let request =
                lines.fold(Request::builder().method(method), |r, (name, value)| r.header(name, value));
            let result =
                check(&request.body(()).unwrap(), peer.parse().unwrap(), &["192.0.2.0/24".parse().unwrap()]);
            assert_eq!(result.is_ok(), allowed, "{method} from {peer} with {headers}");
        }
    }
}
