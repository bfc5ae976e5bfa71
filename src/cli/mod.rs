//! The command line. Each subcommand has a file.

mod certs;
mod check;
mod completions;
mod explain;
mod init;
mod kubeconfig;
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
    /// Write a config from an haproxy.cfg or a kubeadm master's files
    #[command(after_help = init::EXAMPLES)]
    Init(init::Args),
    /// Issue a gateway its own certificates from the cluster's CAs
    #[command(after_help = certs::EXAMPLES)]
    Certs(certs::Args),
    /// Point a kubeconfig at the gateway, and change nothing else in it
    #[command(after_help = kubeconfig::EXAMPLES)]
    Kubeconfig(kubeconfig::Args),
    /// Print a shell's completion script
    #[command(after_help = completions::EXAMPLES)]
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Init(args) => init::run(&args),
        Command::Certs(args) => certs::run(&args),
        Command::Kubeconfig(args) => kubeconfig::run(&args),
        Command::Completions(args) => completions::run(&args),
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
