//! The flags that say where a running gateway is.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use crate::admin::client::{AdminClient, Scope};
use crate::admin::report::Status;
use crate::config::{DEFAULT_ADMIN_LISTEN, DEFAULT_FILE, value, yaml};
use crate::files;

#[derive(clap::Args)]
pub struct Remote {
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
    pub async fn status(&self) -> Result<Status, String> {
        self.client().await?.status(Scope::Local).await
    }

    pub async fn client(&self) -> Result<AdminClient, String> {
        match (self.admin_listen, &self.config) {
            (Some(address), _) => Ok(AdminClient(address)),
            (None, Some(path)) => admin_listen_in(path).map(AdminClient),
            // The usual file may be missing, broken, or not the one that the gateway is running with.
            (None, None) => {
                let usual = AdminClient(DEFAULT_ADMIN_LISTEN);
                let configured =
                    admin_listen_in(DEFAULT_FILE.as_ref()).ok().filter(|address| *address != usual.0);
                let Some(configured) = configured.map(AdminClient) else { return Ok(usual) };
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
