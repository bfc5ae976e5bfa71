//! `evenkeel reload` and `evenkeel upgrade`

use std::io::Write;

use super::outcome::Outcome;
use super::remote::GatewayArgs;
use crate::process::control::{self, Command};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's process id [default: what its admin listener reports]
    #[arg(long, conflicts_with_all = ["admin_listen", "config"])]
    pid: Option<u32>,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub const RELOAD_EXAMPLES: &str = "\
Example:
  evenkeel reload

It exits with status 1 if the gateway has not taken everything up. `systemctl reload evenkeel` calls it.";

pub const UPGRADE_EXAMPLES: &str = "\
Example, after the binary has been replaced:
  evenkeel upgrade

If the new binary cannot serve, the old process goes on and this exits with status 1.";

pub async fn run(args: &Args, command: Command) -> Outcome {
    let pid = match args.pid {
        Some(pid) => pid,
        None => {
            let status = args.gateway.status().await?;
            status.pid.ok_or("the running gateway is too old for this command; restart it")?
        }
    };
    let lines = |text: String| text.lines().map(printable).collect::<Vec<_>>().join("\n");
    let message = control::send(pid, command).await.map(lines).map_err(lines)?;
    Ok(writeln!(std::io::stdout(), "{message}")?)
}
