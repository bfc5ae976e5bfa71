//! This host's name and addresses.

use std::net::{IpAddr, Ipv6Addr, UdpSocket};

/// Whether `ip` is an address of this host. The test connects a UDP socket, which sends nothing. Binding
/// alone would not tell, because load balancers' hosts often allow binding to any address.
pub fn is_this_host(ip: IpAddr) -> bool {
    let source = if ip.is_ipv4() { ip } else { Ipv6Addr::UNSPECIFIED.into() };
    let routed =
        UdpSocket::bind((source, 0)).and_then(|socket| socket.connect((ip, 9)).and(socket.local_addr()));
    ip.is_unspecified() || routed.is_ok_and(|local| local.ip() == ip)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
