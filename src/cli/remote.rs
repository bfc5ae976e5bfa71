//! The flags that say where a running gateway is.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use crate::admin::client::{AdminClient, Scope};
use crate::admin::report::Status;
use crate::config::{ClusterName, DEFAULT_ADMIN_LISTEN, DEFAULT_FILE, value, yaml};
use crate::files;

/// A running gateway, and one of its clusters.
#[derive(clap::Args)]
pub struct Remote {
    #[command(flatten)]
    gateway: GatewayArgs,
    #[command(flatten)]
    cluster: ClusterArg,
}

#[derive(clap::Args)]
pub struct ClusterArg {
    /// One of the gateway's named clusters
    #[arg(long = "cluster", id = "cluster", value_name = "NAME", value_parser = ClusterName::parse)]
    pub name: Option<ClusterName>,
}

#[derive(clap::Args)]
pub struct GatewayArgs {
    /// The gateway's admin listener [default: the config file's, or else 127.0.0.1:9643]
    #[arg(long, value_name = "ADDR", value_parser = value::address)]
    admin_listen: Option<SocketAddr>,
    /// Take the admin listener's address from this config file [default: /etc/evenkeel/evenkeel.yaml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ScopeArgs {
    /// Leave the cluster's other gateways out
    #[arg(long)]
    local: bool,
}

impl ScopeArgs {
    pub fn scope(&self) -> Scope {
        if self.local { Scope::Local } else { Scope::All }
    }
}

impl Remote {
    pub async fn client(&self) -> Result<AdminClient, String> {
        Ok(self.gateway.client().await?.for_cluster(self.cluster.name.clone()))
    }
}

impl GatewayArgs {
    pub async fn status(&self) -> Result<Status, String> {
        self.client().await?.status(Scope::Local).await
    }

    async fn client(&self) -> Result<AdminClient, String> {
        match (self.admin_listen, &self.config) {
            (Some(address), _) => Ok(AdminClient::new(address)),
            (None, Some(path)) => admin_listen_in(path).map(AdminClient::new),
            // The usual file may be missing, broken, or not the one that the gateway is running with.
            (None, None) => {
                let usual = AdminClient::new(DEFAULT_ADMIN_LISTEN);
                let configured = admin_listen_in(DEFAULT_FILE.as_ref())
                    .ok()
                    .filter(|address| *address != DEFAULT_ADMIN_LISTEN);
                let Some(configured) = configured.map(AdminClient::new) else { return Ok(usual) };
                let only_usual_answers = configured.status(Scope::Local).await.is_err()
                    && usual.status(Scope::Local).await.is_ok();
                Ok(if only_usual_answers { usual } else { configured })
            }
        }
    }
}

/// Only `admin.listen` is read from the config file, because the file may be incomplete without the gateway's flags.
fn admin_listen_in(path: &Path) -> Result<SocketAddr, String> {
    let root = yaml::parse_document(path, &files::read(path)?)?;
    let address = root.text_at(&["admin", "listen"]).or(root.text_at(&["admin.listen"]));
    let address = address.map_or(Ok(DEFAULT_ADMIN_LISTEN), value::address);
    address.map_err(|remedy| format!("{}: admin.listen: {remedy}", path.display()))
}
