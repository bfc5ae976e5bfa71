//! `evenkeel man`

use std::path::PathBuf;

use super::outcome::Outcome;
use crate::files;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write evenkeel.1 into, and a page for each command
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
}

pub const EXAMPLES: &str = "\
Example:
  evenkeel man --output /usr/local/share/man/man1";

pub fn run(args: &Args, command: clap::Command) -> Outcome {
    files::make_folder(&args.output)?;
    clap_mangen::generate_to(command, &args.output)
        .map_err(|error| format!("cannot write to {}: {error}", args.output.display()).into())
}
