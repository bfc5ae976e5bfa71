//! What the set-up commands know: other programs' files, and how to issue certificates. None of it is
//! used while the gateway serves.

pub mod certificates;
pub mod draft;
pub mod files;
pub mod haproxy;
pub mod kubeadm;
pub mod kubeconfig;
pub mod launcher;

/// Whether `ip` is one of this host's addresses. It sends nothing.
pub fn is_this_host(ip: std::net::IpAddr) -> bool {
    std::net::UdpSocket::bind((ip, 0)).is_ok()
}
