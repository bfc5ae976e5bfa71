//! The command line. Each subcommand has a file.

mod block;
mod certs;
mod check;
mod completions;
mod control;
mod doctor;
mod drain;
mod explain;
mod init;
mod kubeconfig;
mod man;
mod outcome;
mod remote;
mod run;
mod settings;
mod status;
mod table;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::outcome::Outcome;
use crate::process;

/// A gateway for kube-apiservers that hides their restarts from clients and keeps their load even.
#[derive(Parser)]
#[command(name = "evenkeel", version, max_term_width = 110, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve clients
    #[command(after_help = run::EXAMPLES)]
    Run(run::Args),
    /// Validate the config, the flags and the key files, without starting the gateway
    #[command(after_help = check::EXAMPLES)]
    Check(check::Args),
    /// Look for faults in the set-up of the gateway and the control plane
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Args),
    /// Show the running gateways' backends, top callers, blocks and rules
    #[command(after_help = status::EXAMPLES)]
    Status(status::Args),
    /// Show who costs the apiservers the most, live, and who calls deprecated APIs
    #[command(after_help = top::EXAMPLES)]
    Top(top::Args),
    /// Stop or slow a caller on all gateways, for a while
    #[command(after_help = block::EXAMPLES)]
    Block(block::BlockArgs),
    /// Lift a block
    #[command(after_help = block::EXAMPLES)]
    Unblock(block::UnblockArgs),
    /// Take a backend out of use, move its watches, and wait until it is empty
    #[command(after_help = drain::EXAMPLES)]
    Drain(drain::Args),
    /// Put a drained backend back into use
    #[command(after_help = drain::EXAMPLES)]
    Undrain(drain::BackendArgs),
    /// Make a running gateway read its config and its key files, and report what it could not take up
    #[command(after_help = control::RELOAD_EXAMPLES)]
    Reload(control::Args),
    /// Replace a running gateway with the binary that is installed now, without refusing a connection
    #[command(after_help = control::UPGRADE_EXAMPLES)]
    Upgrade(control::Args),
    /// Show the class, the rule, the limit and the backends that would apply to a request
    #[command(after_help = explain::EXAMPLES)]
    Explain(explain::Args),
    /// Write a config from an haproxy.cfg, an nginx.conf or a kubeadm master's files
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
    /// Write the manual pages
    #[command(after_help = man::EXAMPLES)]
    Man(man::Args),
}

pub fn main() -> ExitCode {
    // This comes before the flags are parsed. After a bad one, systemd would go on holding a port that nobody serves.
    let stored_listener = process::take_stored_listener();
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::run(&args, stored_listener),
        Command::Check(args) => check::run(&args),
        Command::Doctor(args) => block_on(doctor::run(&args)),
        Command::Status(args) => block_on(status::run(&args)),
        Command::Top(args) => block_on(top::run(&args)),
        Command::Block(args) => block_on(block::block(&args)),
        Command::Unblock(args) => block_on(block::unblock(&args)),
        Command::Drain(args) => block_on(drain::run(&args)),
        Command::Undrain(args) => block_on(drain::undrain(&args)),
        Command::Reload(args) => block_on(control::run(&args, process::control::Command::Reload)),
        Command::Upgrade(args) => block_on(control::run(&args, process::control::Command::Upgrade)),
        Command::Explain(args) => explain::run(&args),
        Command::Init(args) => init::run(&args),
        Command::Certs(args) => certs::run(&args),
        Command::Kubeconfig(args) => kubeconfig::run(&args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
        Command::Man(args) => man::run(&args, Cli::command()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = process::local_runtime()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

const EXAMPLES: &str = "\
Examples:
  evenkeel init --haproxy /etc/haproxy/haproxy.cfg --output evenkeel.yaml
  evenkeel doctor --config evenkeel.yaml
  evenkeel run --config evenkeel.yaml
  evenkeel status";
