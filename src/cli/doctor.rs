//! `evenkeel doctor`

use std::io::Write;
use std::net::IpAddr;
use std::path::{self, PathBuf};

use super::outcome::{Format, Outcome};
use super::run;
use crate::config::{Endpoint, IdentityMode};
use crate::doctor::{Finding, Installation, Level, run_checks};
use crate::setup::kubeconfig;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The URL at which clients reach the gateway [default: the listen address]
    #[arg(long, value_name = "URL", value_parser = Endpoint::parse)]
    endpoint: Option<Endpoint>,
    /// Where the components' kubeconfigs and manifests are [default: the folder above the client CA's]
    #[arg(long, value_name = "DIR")]
    kubeadm_dir: Option<PathBuf>,
    /// A kubeconfig that has to point at the gateway, checked instead of kubeadm's three; repeat it for each
    #[arg(long, value_name = "FILE")]
    kubeconfig: Vec<PathBuf>,
    /// The output format: lines of text, or JSON
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    run: run::Args,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel doctor --config /etc/evenkeel/evenkeel.yaml --endpoint https://lb.example:8443
  evenkeel doctor --pki-dir /etc/kubernetes/pki --listen 10.0.0.1:8443 --backend 10.0.0.1 --output json

It exits with status 1 if it finds an error, and with 0 if it has only warnings.";

fn method(mode: IdentityMode) -> &'static str {
    match mode {
        IdentityMode::FrontProxy => {
            "It reads as system:masters, through the front-proxy certificate, and changes nothing."
        }
        IdentityMode::Impersonate => "It reads as system:masters, by impersonation, and changes nothing.",
        IdentityMode::TokensOnly => "It reads anonymously, and changes nothing.",
    }
}

pub async fn run(args: &Args) -> Outcome {
    let installation = installation(args)?;
    let method = method(installation.config.pki.mode());
    let mut stdout = std::io::stdout();
    if args.output == Format::Text {
        writeln!(stdout, "{method}\n")?;
    }
    let findings = run_checks(&installation).await?;
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (errors, warnings) = (count(Level::Error), count(Level::Warning));
    let report = match args.output {
        Format::Json => serde_json::to_string_pretty(&serde_json::json!({
            "method": method,
            "endpoint": installation.endpoint.map(|endpoint| format!("https://{endpoint}")),
            "errors": errors,
            "warnings": warnings,
            "findings": findings,
        }))?,
        Format::Text => {
            let lines: Vec<_> = findings.iter().map(Finding::to_string).collect();
            format!("{}\n\nErrors: {errors}. Warnings: {warnings}.", lines.join("\n"))
        }
    };
    writeln!(stdout, "{report}")?;
    if errors == 0 { Ok(()) } else { Err("Fix the errors above before clients use the gateway.".into()) }
}

fn installation(args: &Args) -> Result<Installation, Box<dyn std::error::Error>> {
    let config = args.run.settings.load()?;
    let authority = config.pki.client_ca.as_ref().unwrap_or(&config.pki.backend_ca);
    let above_the_keys = path::absolute(&authority.path)?.ancestors().nth(2).map(PathBuf::from);
    let kubeadm_dir = args.kubeadm_dir.clone().or(above_the_keys).unwrap_or_default();
    let kubeconfigs = match args.kubeconfig.is_empty() {
        true => ["controller-manager.conf", "scheduler.conf", "kubelet.conf"]
            .map(|name| kubeadm_dir.join(name))
            .into(),
        false => args.kubeconfig.clone(),
    };
    // kubeadm writes its controlPlaneEndpoint into admin.conf, and that may be a DNS name for the listen address.
    let listens_anywhere = config.listen.ip().is_unspecified();
    let kubeadm_endpoint = kubeconfig::endpoint(&kubeadm_dir.join("admin.conf")).ok().filter(|endpoint| {
        endpoint.port == config.listen.port()
            && (listens_anywhere || endpoint.host.parse::<IpAddr>().is_err())
    });
    let by_default = kubeadm_endpoint.or((!listens_anywhere).then(|| config.listen.into()));
    Ok(Installation { endpoint: args.endpoint.clone().or(by_default), config, kubeadm_dir, kubeconfigs })
}
