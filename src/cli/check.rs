//! `evenkeel check`

use std::io::Write;

use super::outcome::Outcome;
use super::run::Args;
use crate::clock::unix_now;
use crate::tls::KeyFiles;

pub const EXAMPLES: &str = "\
Example:
  evenkeel check --config /etc/evenkeel/evenkeel.yaml";

pub fn run(args: &Args) -> Outcome {
    let config = args.settings.load()?;
    let expired = KeyFiles::read(&config.pki).load()?.expired(unix_now());
    if !expired.is_empty() {
        return Err(expired.into());
    }
    let discovered = config.discovery.as_ref().map(|_| "what discovery finds".to_owned());
    let backends: Vec<_> =
        config.backends.iter().map(|backend| backend.endpoint.to_string()).chain(discovered).collect();
    let summary = format!("{} in front of {}", config.listen, backends.join(", "));
    Ok(writeln!(std::io::stdout(), "The config and the key files are valid: {summary}")?)
}
