//! `evenkeel drain` and `evenkeel undrain`

use std::io::Write;
use std::time::Duration;

use tokio::time::Instant;

use super::outcome::Outcome;
use super::remote::{Remote, ScopeArgs};
use crate::admin::report::{BackendStatus, State, Status};
use crate::config::{Endpoint, value};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: BackendArgs,
    /// Drain the backend even if no other backend can serve
    #[arg(long)]
    force: bool,
    /// Stop waiting after this long. The backend stays drained [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| value::duration(Duration::ZERO)(text))]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct BackendArgs {
    /// The backend, as `evenkeel status` names it
    #[arg(value_parser = Endpoint::parse)]
    backend: Endpoint,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    scope: ScopeArgs,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel drain 10.0.0.2:6443 --timeout 2m
  evenkeel undrain 10.0.0.2:6443";

pub async fn run(args: &Args) -> Outcome {
    let (gateway, name) = (args.which.remote.client().await?, args.which.backend.to_string());
    let scope = args.which.scope.scope();
    gateway.drain(&args.which.backend, args.force, scope).await?;
    let (started, mut shown) = (Instant::now(), None);
    let mut has_reached_others = false;
    loop {
        let status = gateway.status(scope).await?;
        let reach = status
            .reach
            .as_ref()
            .map(|reach| format!("\n{}", printable(&reach.to_string())))
            .unwrap_or_default();
        has_reached_others |= !status.others.is_empty();
        // A gateway that does not answer may still be using the backend.
        let is_any_silent = status.reach.as_ref().is_some_and(|reach| {
            reach.trouble.is_some() && has_reached_others
                || reach.gateways.iter().any(|gateway| !gateway.answered)
        });
        let progress = match what_is_left(&status, &name)? {
            Some(progress) => progress,
            None if is_any_silent => Progress {
                counts: format!("{name} is empty on the gateways that answer"),
                users: reach.clone(),
            },
            None => return Ok(writeln!(std::io::stdout(), "{name} is drained and empty{reach}")?),
        };
        if args.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
            return Err(format!("{}; it stays drained{}", progress.counts, progress.users).into());
        } else if shown.as_ref() != Some(&progress) {
            eprintln!("{}{}", progress.counts, progress.users);
            shown = Some(progress);
        }
        tokio::time::sleep(Duration::from_millis(if status.others.is_empty() { 250 } else { 1000 })).await;
    }
}

pub async fn undrain(which: &BackendArgs) -> Outcome {
    let (gateway, name) = (which.remote.client().await?, which.backend.to_string());
    gateway.undrain(&which.backend, which.scope.scope()).await?;
    let status = gateway.status(which.scope.scope()).await?;
    let reason = backend_of(&status, &name)
        .map_or("discovery does not list it at present", |backend| &backend.health.reason);
    writeln!(std::io::stdout(), "{name} is no longer drained; {}", printable(reason))?;
    Ok(status
        .reach
        .iter()
        .try_for_each(|reach| writeln!(std::io::stdout(), "{}", printable(&reach.to_string())))?)
}

#[derive(PartialEq)]
struct Progress {
    counts: String,
    /// A line for each user that has something open.
    users: String,
}

/// Returns `None` once the backend is empty on every gateway that has answered.
fn what_is_left(status: &Status, name: &str) -> Result<Option<Progress>, String> {
    let own = backend_of(status, name)
        .ok_or(format!("{name} has left the list of backends, so its open requests cannot be counted"))?;
    if own.health.state != State::Drained {
        return Err(format!("{name} has been undrained, or the gateway has restarted"));
    }
    let (mut watches, mut open, mut users) = (0u64, 0u64, String::new());
    for (gateway, backend) in status.all().filter_map(|gateway| Some((gateway, backend_of(gateway, name)?))) {
        let place = if status.others.is_empty() { String::new() } else { format!(" on {}", gateway.name) };
        if backend.health.state != State::Drained {
            return Err(printable(&format!(
                "{name} is drained here, but not{place}: there it is the last backend that can serve, or another \
                 host's loopback address. Add --force, or --local"
            )));
        }
        watches = watches.saturating_add(backend.watches);
        open = open.saturating_add(backend.open);
        for entry in &backend.open_by {
            users += &format!("\n  {}", printable(&format!("{} of {}{place}", entry.count, entry.user)));
        }
    }
    let others = open.saturating_sub(watches);
    let counts = format!("{name} still has {watches} watches, and {others} other requests, logs or tunnels");
    Ok((open > 0).then_some(Progress { counts, users }))
}

fn backend_of<'a>(status: &'a Status, name: &str) -> Option<&'a BackendStatus> {
    status.backends.iter().find(|backend| backend.name == name)
}
