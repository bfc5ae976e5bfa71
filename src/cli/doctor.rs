//! `evenkeel doctor`

use std::fmt;
use std::io::Write;
use std::net::IpAddr;
use std::path::{self, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::outcome::{Format, Outcome};
use super::remote::ClusterArg;
use super::run;
use crate::config::{ClusterConfig, Endpoint, IdentityMode};
use crate::doctor::{Finding, Installation, Level, config_findings, run_checks};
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
    cluster: ClusterArg,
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
    let config = args.run.settings.load()?;
    let (mut stdout, mut reports) = (std::io::stdout(), Vec::new());
    let is_text = args.output == Format::Text;
    for cluster in config.select(args.cluster.name.as_ref())? {
        let (method, name) = (method(cluster.pki.mode()), cluster.name().map(str::to_owned));
        if is_text {
            writeln!(stdout, "{}{method}\n", heading(name.as_deref()))?;
        }
        let installation = installation(args, cluster)?;
        let findings = run_checks(&installation).await?;
        let endpoint = installation.endpoint.map(|endpoint| format!("https://{endpoint}"));
        let report = Report { method: Some(method), endpoint, ..Report::new(name, findings) };
        if is_text {
            writeln!(stdout, "{report}")?;
        }
        reports.push(report);
    }
    for broken in config.broken.iter().filter(|_| args.cluster.name.is_none()) {
        let report = Report::new(broken.name.clone(), config_findings(&broken.problems));
        if is_text {
            writeln!(stdout, "{}Its file cannot be used.\n\n{report}", heading(broken.name.as_deref()))?;
        }
        reports.push(report);
    }
    let errors: usize = reports.iter().map(|report| report.errors).sum();
    if !is_text {
        let warnings: usize = reports.iter().map(|report| report.warnings).sum();
        let all = match config.unnamed().is_some() || args.cluster.name.is_some() {
            true => json!(reports.first()),
            false => json!({"errors": errors, "warnings": warnings, "clusters": reports}),
        };
        writeln!(stdout, "{all:#}")?;
    }
    if errors == 0 { Ok(()) } else { Err("Fix the errors above before clients use the gateway.".into()) }
}

/// The findings about one cluster.
#[derive(serde::Serialize)]
struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    method: Option<&'static str>,
    endpoint: Option<String>,
    errors: usize,
    warnings: usize,
    findings: Vec<Finding>,
}

impl Report {
    fn new(cluster: Option<String>, findings: Vec<Finding>) -> Self {
        let count = |level| findings.iter().filter(|finding| finding.level == level).count();
        Self {
            cluster,
            method: None,
            endpoint: None,
            errors: count(Level::Error),
            warnings: count(Level::Warning),
            findings,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| writeln!(f, "{finding}"))?;
        write!(f, "\nErrors: {}. Warnings: {}.", self.errors, self.warnings)
    }
}

fn heading(cluster: Option<&str>) -> String {
    cluster.map(|name| format!("\nCluster {name}\n")).unwrap_or_default()
}

fn installation(args: &Args, config: Arc<ClusterConfig>) -> Result<Installation, Box<dyn std::error::Error>> {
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
    let listens_anywhere = config.listen().ip().is_unspecified();
    let kubeadm_endpoint = kubeconfig::endpoint(&kubeadm_dir.join("admin.conf")).ok().filter(|endpoint| {
        endpoint.port == config.listen().port()
            && (listens_anywhere || endpoint.host.parse::<IpAddr>().is_err())
    });
    let server_name = config.selection.server_names().find(|name| !name.starts_with('*'));
    let by_name = server_name.map(|name| Endpoint { host: name.into(), port: config.listen().port() });
    let by_default = by_name.or(kubeadm_endpoint).or((!listens_anywhere).then(|| config.listen().into()));
    Ok(Installation { endpoint: args.endpoint.clone().or(by_default), config, kubeadm_dir, kubeconfigs })
}
