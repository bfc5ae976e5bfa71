//! `evenkeel run`

use std::io::Write;
use std::net::TcpListener;

use super::outcome::Outcome;
use super::settings::Settings;
use crate::process::{self, Launch};

#[derive(clap::Args)]
pub struct Args {
    /// Take the port over from the evenkeel that is listening on it, which then drains and exits
    #[arg(long)]
    takeover: bool,
    #[command(flatten)]
    pub settings: Settings,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel run --pki-dir /etc/kubernetes/pki --listen 0.0.0.0:8443 \\
      --backend 10.0.0.1:6443 --backend 10.0.0.2:6443 --backend 10.0.0.3:6443
  evenkeel run --config /etc/evenkeel/evenkeel.yaml";

pub fn run(args: &Args, stored_listener: Option<TcpListener>) -> Outcome {
    let replaces = process::started_to_replace();
    let launch = Launch { takeover: args.takeover, replaces, stored_listener };
    let outcome = serve(&args.settings, launch);
    if let (Err(error), Some(_)) = (&outcome, replaces) {
        // The old process passes this on to `evenkeel upgrade`, if it is still reading.
        let _ = writeln!(std::io::stdout(), "{error}");
    }
    outcome
}

fn serve(settings: &Settings, launch: Launch) -> Outcome {
    Ok(process::run(settings.sources(), settings.load()?, launch)?)
}
