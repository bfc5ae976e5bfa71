//! The flags that say where a running gateway is.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::admin::client::AdminClient;
use crate::config::{DEFAULT_ADMIN_LISTEN, value, yaml};
use crate::setup::files;

#[derive(clap::Args)]
pub struct Remote {
    /// The gateway's admin listener [default: 127.0.0.1:9643]
    #[arg(long, value_name = "ADDR", value_parser = value::address)]
    admin_listen: Option<SocketAddr>,
    /// Take the admin listener's address from the gateway's config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Remote {
    /// Returns a client for the admin listener. Only `admin.listen` is read from the config file, because the
    /// file may be incomplete without the gateway's flags.
    pub fn client(&self) -> Result<AdminClient, String> {
        let (None, Some(path)) = (self.admin_listen, &self.config) else {
            return Ok(AdminClient(self.admin_listen.unwrap_or(DEFAULT_ADMIN_LISTEN)));
        };
        let root = yaml::parse_document(path, &files::read(path)?)?;
        let address = root.text_at(&["admin", "listen"]).or(root.text_at(&["admin.listen"]));
        let address = address.map_or(Ok(DEFAULT_ADMIN_LISTEN), value::address);
        address.map(AdminClient).map_err(|remedy| format!("{}: admin.listen: {remedy}", path.display()))
    }
}
