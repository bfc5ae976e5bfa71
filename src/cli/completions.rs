//! `evenkeel completions`

use std::io::Write;

use super::outcome::Outcome;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub const EXAMPLES: &str = "\
Example:
  evenkeel completions bash > /etc/bash_completion.d/evenkeel";

pub fn run(args: &Args, mut command: clap::Command) -> Outcome {
    // The script is buffered, because the generator would panic if it wrote to stdout and the pipe was closed.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "evenkeel", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
