//! HAProxy, set up as clusters usually have it.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::client::Dial;
use crate::parts;
use crate::pki::Pki;
use crate::sandbox::{Port, Process, Sandbox};

pub struct HaProxy {
    pub process: Process,
    port: Port,
}

impl HaProxy {
    /// Starts HAProxy in TCP mode, with `/readyz` health checks.
    pub async fn start(sandbox: &Arc<Sandbox>, pki: &Pki, backends: &[SocketAddr]) -> Self {
        Self::start_with(sandbox, pki, backends, "").await
    }

    /// Works like `start`, and adds the line `setting` to the `backend` section of the configuration.
    pub async fn start_with(
        sandbox: &Arc<Sandbox>,
        pki: &Pki,
        backends: &[SocketAddr],
        setting: &str,
    ) -> Self {
        let port = Port::reserve();
        let config = sandbox
            .write("haproxy.cfg", format!("{}    {setting}\n", Self::config(port.address(), backends)));
        let process = sandbox
            .spawn("haproxy", sandbox.command(parts::program("haproxy", "haproxy")).arg("-f").arg(config));
        let dial = Dial::to(port.address(), pki);
        crate::until("HAProxy listens", async || dial.connect().await.is_ok()).await;
        Self { process, port }
    }

    pub fn config(listen: SocketAddr, backends: &[SocketAddr]) -> String {
        let server =
            |(index, address)| format!("    server master-{index} {address} check check-ssl verify none\n");
        format!(
            "global
    maxconn 4000
defaults
    mode tcp
    timeout connect 5s
    timeout client 4h
    timeout server 4h
frontend apiserver
    bind {listen}
    default_backend apiservers
backend apiservers
    balance roundrobin
    option httpchk GET /readyz
    default-server inter 1s fall 2 rise 3
{}",
            backends.iter().enumerate().map(server).collect::<String>()
        )
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }
}
