//! `evenkeel kubeconfig`

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::Outcome;
use crate::config::Endpoint;
use crate::setup::{files, kubeconfig};

#[derive(clap::Args)]
pub struct Args {
    /// The kubeconfig
    file: PathBuf,
    /// The gateway, as clients reach it
    #[arg(long, value_name = "URL", value_parser = Endpoint::parse)]
    server: Endpoint,
    /// The cluster entry to change [default: the current context's]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Change the file itself, and do not print it
    #[arg(long, conflicts_with = "output")]
    in_place: bool,
    /// Write the result here
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "output")]
    force: bool,
}

pub const EXAMPLES: &str = "\
Example:
  evenkeel kubeconfig /etc/kubernetes/scheduler.conf --server https://10.0.0.1:8443 --in-place";

pub fn run(args: &Args) -> Outcome {
    let url = format!("https://{}", args.server);
    let edited =
        kubeconfig::with_server(&args.file, &files::read(&args.file)?, args.cluster.as_deref(), &url)?;
    match &args.output {
        Some(path) => Ok(files::write(path, &edited, files::SECRET, args.force)?),
        None if args.in_place => {
            Ok(files::write(&args.file, &edited, args.file.metadata()?.permissions().mode(), true)?)
        }
        None => Ok(std::io::stdout().write_all(edited.as_bytes())?),
    }
}
