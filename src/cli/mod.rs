//! The command line. Each subcommand has a file.

mod check;
mod explain;
mod run;
mod settings;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A gateway for kube-apiservers that hides their restarts from clients and keeps their load even.
#[derive(Parser)]
#[command(name = "evenkeel", version, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve clients
    #[command(after_help = run::EXAMPLES)]
    Run(run::Args),
    /// Validate what `run` takes, and the key files, and start nothing
    Check(run::Args),
    /// Show the class, the rule, the limit and the backends that would apply to a request
    #[command(after_help = explain::EXAMPLES)]
    Explain(explain::Args),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Explain(args) => explain::run(&args),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

type Outcome = Result<(), Box<dyn std::error::Error>>;
