//! `evenkeel kubeconfig`

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::outcome::Outcome;
use crate::config::Endpoint;
use crate::files;
use crate::setup::kubeconfig;

#[derive(clap::Args)]
pub struct Args {
    /// The kubeconfig to change. With --in-place there may be several
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The URL at which clients reach the gateway
    #[arg(long, value_name = "URL", value_parser = Endpoint::parse)]
    server: Endpoint,
    /// The cluster entry to change [default: the current context's]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Change the file itself instead of printing the result
    #[arg(long, conflicts_with = "output")]
    in_place: bool,
    /// Write the result to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the --output file if it exists
    #[arg(long, requires = "output")]
    force: bool,
}

pub const EXAMPLES: &str = "\
Example:
  evenkeel kubeconfig /etc/kubernetes/{controller-manager,scheduler}.conf --server https://10.0.0.1:8443 --in-place";

pub fn run(args: &Args) -> Outcome {
    let url = format!("https://{}", args.server);
    let edit =
        |file: &PathBuf| kubeconfig::with_server(file, &files::read(file)?, args.cluster.as_deref(), &url);
    // All files are edited in memory before any is written, so that a bad one leaves nothing half done.
    let edited: Vec<_> = args.files.iter().map(edit).collect::<Result<_, _>>()?;
    match (&edited[..], &args.output) {
        _ if args.in_place => args.files.iter().zip(&edited).try_for_each(|(file, edited)| {
            Ok(files::write(file, edited, file.metadata()?.permissions().mode(), true)?)
        }),
        ([edited], Some(path)) => Ok(files::write(path, edited, files::SECRET, args.force)?),
        ([edited], None) => Ok(std::io::stdout().write_all(edited.as_bytes())?),
        _ => Err("several kubeconfigs can only be changed with --in-place".into()),
    }
}
