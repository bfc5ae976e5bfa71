//! `evenkeel check`

use std::io::Write;

use super::outcome::Outcome;
use super::remote::ClusterArg;
use super::run;
use crate::clock::unix_now;
use crate::config::{ClusterConfig, Problems};
use crate::tls::KeyFiles;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArg,
    #[command(flatten)]
    run: run::Args,
}

pub const EXAMPLES: &str = "\
Example:
  evenkeel check --config /etc/evenkeel/evenkeel.yaml";

pub fn run(args: &Args) -> Outcome {
    let config = args.run.settings.load()?;
    let (clusters, mut problems) = (config.select(args.cluster.name.as_ref())?, Problems::default());
    for broken in config.broken.iter().filter(|_| args.cluster.name.is_none()) {
        problems.extend(broken.problems.clone());
    }
    for cluster in &clusters {
        problems.extend(
            KeyFiles::read(&cluster.pki).load().map_or_else(|invalid| invalid, |pki| pki.expired(unix_now())),
        );
    }
    if !problems.is_empty() {
        return Err(problems.into());
    }
    let summary = match config.unnamed() {
        Some(only) => format!(" {}", describe(only)),
        None if clusters.is_empty() => " there is no cluster yet".into(),
        None => clusters
            .iter()
            .map(|cluster| format!("\n  {}: {}", cluster.name().unwrap_or_default(), describe(cluster)))
            .collect(),
    };
    Ok(writeln!(std::io::stdout(), "The config and the key files are valid:{summary}")?)
}

fn describe(config: &ClusterConfig) -> String {
    let discovered = config.discovery.as_ref().map(|_| "what discovery finds".to_owned());
    let backends: Vec<_> =
        config.backends.iter().map(|backend| backend.endpoint.to_string()).chain(discovered).collect();
    format!("{} in front of {}", config.listen(), backends.join(", "))
}
