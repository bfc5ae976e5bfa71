//! `evenkeel init`

use std::io::Write;
use std::path::{self, PathBuf};

use super::Outcome;
use crate::config::{Endpoint, Sources};
use crate::setup::{files, haproxy, kubeadm};

#[derive(clap::Args)]
pub struct Args {
    /// Take the address, the backends and the balancing from this haproxy.cfg
    #[arg(long, value_name = "FILE")]
    haproxy: Option<PathBuf>,
    /// Its frontend or listen section for the apiservers, if that is not plain
    #[arg(long, value_name = "NAME", requires = "haproxy")]
    frontend: Option<String>,
    /// Without --haproxy, take this master's apiserver from here
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes")]
    kubeadm_dir: PathBuf,
    /// Where the key files are [default: pki in the kubeadm folder]
    #[arg(long, value_name = "DIR")]
    pki_dir: Option<PathBuf>,
    /// Listen here instead
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// A further apiserver; repeat it for each
    #[arg(long, value_name = "URL")]
    backend: Vec<String>,
    /// Write the config here, and not to stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel init --haproxy /etc/haproxy/haproxy.cfg --output evenkeel.yaml
  evenkeel init --backend 10.0.0.2 --backend 10.0.0.3 --output evenkeel.yaml";

pub fn run(args: &Args) -> Outcome {
    let kubeadm_dir = path::absolute(&args.kubeadm_dir)?;
    let mut draft = match &args.haproxy {
        Some(path) => haproxy::read(&files::read(path)?, args.frontend.as_deref())
            .map_err(|why| format!("{}: {why}", path.display()))?,
        None => kubeadm::read(&kubeadm_dir, !args.backend.is_empty())?,
    };
    draft.set(
        "pki",
        "dir",
        path::absolute(args.pki_dir.clone().unwrap_or(kubeadm_dir.join("pki")))?.display().to_string(),
    );
    draft.listen = args.listen.clone().unwrap_or(draft.listen);
    for backend in &args.backend {
        if draft.backends.iter().all(|known| Endpoint::parse(known) != Endpoint::parse(backend)) {
            draft.backends.push(backend.clone());
        }
    }
    draft.notes.iter().for_each(|note| eprintln!("note: {note}"));

    let config = draft.to_yaml();
    let sources = Sources { file: Some("the new config".into()), flags: Vec::new() };
    sources
        .parse(config.as_bytes())
        .map_err(|invalid| format!("{}\nnothing was written", invalid.problems))?;
    match &args.output {
        Some(path) => Ok(files::write(path, &config, files::PUBLIC, args.force)?),
        None => Ok(std::io::stdout().write_all(config.as_bytes())?),
    }
}
