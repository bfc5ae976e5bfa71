//! `evenkeel init`

use std::io::Write;
use std::path::{self, Path, PathBuf};

use super::outcome::Outcome;
use crate::config::{ClusterName, Config, DEFAULT_FILE, Endpoint, IdentityMode, Problems, Sources, value};
use crate::files;
use crate::setup::draft::Draft;
use crate::setup::{haproxy, kubeadm, launcher, nginx};
use crate::tls::KeyFiles;

#[derive(clap::Args)]
pub struct Args {
    /// Take the address, the backends and the balancing from this haproxy.cfg
    #[arg(long, value_name = "FILE", group = "proxy")]
    haproxy: Option<PathBuf>,
    /// Take the same from the stream block of this nginx.conf
    #[arg(long, value_name = "FILE", group = "proxy")]
    nginx: Option<PathBuf>,
    /// What serves the apiservers, if it cannot be detected: HAProxy's frontend or listen section, or nginx's
    /// upstream or port
    #[arg(long, value_name = "NAME", requires = "proxy")]
    frontend: Option<String>,
    /// Write the config even if it lets in clients that the old proxy keeps out
    #[arg(long, requires = "proxy")]
    drop_restrictions: bool,
    /// Take the apiserver's TLS settings from this folder, and without a proxy's config its address too
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes")]
    kubeadm_dir: PathBuf,
    /// Where the key files are [default: pki in the kubeadm folder]
    #[arg(long, value_name = "DIR")]
    pki_dir: Option<PathBuf>,
    /// How the apiservers learn who a client with a certificate is
    #[arg(long, value_name = "MODE", default_value = "front-proxy")]
    identity: IdentityMode,
    /// The certificate with which the gateway impersonates users [default: impersonator.crt among the key files]
    #[arg(long, value_name = "FILE", requires = "backend_key")]
    backend_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "backend_cert")]
    backend_key: Option<PathBuf>,
    /// A file with a bearer token, to impersonate with in place of a certificate
    #[arg(long, value_name = "FILE", conflicts_with = "backend_cert")]
    backend_token_file: Option<PathBuf>,
    /// The name that a backend's certificate must carry [default: kubernetes.default.svc]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Write the file of a named cluster, for a gateway's clustersDir. Only --listen gives it an address of its own
    #[arg(long, value_name = "NAME", value_parser = ClusterName::parse, conflicts_with_all = ["print", "kubeadm_dir"], requires = "pki_dir")]
    cluster: Option<ClusterName>,
    /// A TLS server name by which clients reach that cluster; repeat it for each
    #[arg(long, value_name = "NAME", requires = "cluster")]
    sni: Vec<String>,
    /// Listen on this address instead of the detected one
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// An additional apiserver; repeat it for each
    #[arg(long, value_name = "URL")]
    backend: Vec<String>,
    /// Write the config to this file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
    /// Print a static Pod or a systemd unit that runs the gateway. Without --output it uses the config in
    /// /etc/evenkeel
    #[arg(long, value_name = "WHAT")]
    print: Option<Launcher>,
    /// Write the output of --print to this file instead of stdout
    #[arg(long, value_name = "FILE", requires = "print")]
    to: Option<PathBuf>,
    /// The static Pod's image
    #[arg(long, default_value = launcher::IMAGE, requires = "print")]
    image: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Launcher {
    StaticPod,
    Systemd,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel init --haproxy /etc/haproxy/haproxy.cfg --output evenkeel.yaml
  evenkeel init --nginx /etc/nginx/nginx.conf --output evenkeel.yaml
  evenkeel init --backend 10.0.0.2 --backend 10.0.0.3 --output evenkeel.yaml
  evenkeel init --identity tokens-only --pki-dir keys --backend https://cluster.example --output evenkeel.yaml
  evenkeel init --cluster blue --sni blue.example --pki-dir blue --backend 10.0.1.1 --output clusters/blue.yaml
  evenkeel init --print systemd --to /etc/systemd/system/evenkeel.service";

pub fn run(args: &Args) -> Outcome {
    let file = path::absolute(args.output.as_deref().unwrap_or(DEFAULT_FILE.as_ref()))?;
    let uses_existing_config = args.print.is_some() && args.output.is_none();
    let text = if uses_existing_config && file.exists() { files::read(&file)? } else { draft(args)? };
    let config = parse(&file, &text, args).map_err(|problems| format!("{problems}\nnothing was written"))?;
    let printed = match args.print {
        Some(Launcher::StaticPod) => launcher::static_pod(&args.image, &file, &config)?,
        Some(Launcher::Systemd) => {
            // With bad key files, systemd would report success and then restart the gateway for ever.
            if let Some(only) = config.unnamed().filter(|only| !only.pki.wait) {
                KeyFiles::read(&only.pki)
                    .load()
                    .map_err(|problems| format!("{problems}\nnothing was written"))?;
            }
            launcher::systemd_unit(&std::env::current_exe()?, &file, &config)?
        }
        None if args.output.is_none() => text.clone(),
        None => String::new(),
    };
    args.to.iter().try_for_each(|path| files::check_can_write(path, args.force))?;
    if let Some(path) = &args.output {
        files::make_folder(&file.with_file_name(""))?;
        files::write(path, &text, files::PUBLIC, args.force)?;
    } else if uses_existing_config && !file.exists() {
        eprintln!("note: {0} does not exist; add --output {0} to write it too", file.display());
    }
    match &args.to {
        Some(path) => Ok(files::write(path, &printed, files::PUBLIC, args.force)?),
        None => Ok(std::io::stdout().write_all(printed.as_bytes())?),
    }
}

/// A cluster's file is checked as if a gateway with no other settings had found it.
fn parse(file: &Path, text: &str, args: &Args) -> Result<Config, Problems> {
    let sources = Sources { file: Some(file.into()), flags: Vec::new() };
    if args.cluster.is_none() {
        return sources.parse(text.as_bytes()).map_err(|invalid| invalid.problems);
    }
    let empty = sources
        .parse(b"{apiVersion: evenkeel/v1, listen: ':0', clusters: []}")
        .map_err(|invalid| invalid.problems)?;
    let mut config = empty.with_files(&[(file.into(), Ok(text.into()))].into(), &[]);
    config.broken.pop().map_or(Ok(config), |broken| Err(broken.problems))
}

fn draft(args: &Args) -> Result<String, Box<dyn std::error::Error>> {
    let kubeadm_dir = path::absolute(&args.kubeadm_dir)?;
    let mut draft = match read_proxy(args)? {
        // If this host is a master, it is another cluster's.
        proxy if args.cluster.is_some() => proxy.unwrap_or_default(),
        Some(mut draft) => {
            match kubeadm::Manifest::read(&kubeadm_dir) {
                Ok(manifest) => manifest.carry_over_tls(&mut draft),
                // The proxy often has a host of its own, where there is no manifest.
                Err(_) if !kubeadm_dir.join(kubeadm::MANIFEST).exists() => {}
                Err(why) => {
                    draft.notes.push(format!("the apiserver's --tls-* flags were not carried over: {why}"))
                }
            }
            draft
        }
        // This host is not a master, as when the cluster is a managed one.
        None if args.identity != IdentityMode::FrontProxy
            && !kubeadm_dir.join(kubeadm::MANIFEST).exists() =>
        {
            Draft { listen: "0.0.0.0:8443".into(), ..Draft::default() }
        }
        None => kubeadm::read(&kubeadm_dir, !args.backend.is_empty())?,
    };
    draft.set(
        "pki",
        "dir",
        path::absolute(args.pki_dir.clone().unwrap_or(kubeadm_dir.join("pki")))?.display().to_string(),
    );
    set_identity(&mut draft, args)?;
    if let Some(name) = &args.cluster {
        draft.listen.clear();
        draft.set("", "name", name.as_str());
        draft.set("", "serverNames", args.sni.clone());
    }
    draft.listen = args.listen.clone().unwrap_or(draft.listen);
    for backend in &args.backend {
        if draft.backends.iter().all(|known| Endpoint::parse(known) != Endpoint::parse(backend)) {
            draft.backends.push(backend.clone());
        }
    }
    draft.notes.iter().for_each(|note| eprintln!("note: {note}"));
    Ok(draft.to_yaml())
}

fn set_identity(draft: &mut Draft, args: &Args) -> std::io::Result<()> {
    let files = [
        ("backendCert", &args.backend_cert),
        ("backendKey", &args.backend_key),
        ("backendTokenFile", &args.backend_token_file),
    ];
    for (key, path) in files {
        if let Some(path) = path {
            draft.set("pki", key, path::absolute(path)?.display().to_string());
        }
    }
    if let Some(name) = &args.server_name {
        draft.set("", "serverName", name.clone());
    }
    let note = match args.identity {
        IdentityMode::FrontProxy => return Ok(()),
        IdentityMode::Impersonate => {
            "the gateway needs the role in deploy/impersonate.yaml; `evenkeel doctor` checks it"
        }
        IdentityMode::TokensOnly => {
            "clients with certificates will get 401, and kubelets, the controller-manager and the scheduler usually have those"
        }
    };
    draft.settings.retain(|(section, key, _)| *section != "identity" && !key.starts_with("frontProxy"));
    draft.set("identity", "mode", args.identity.to_string());
    draft.notes.push(note.into());
    Ok(())
}

fn read_proxy(args: &Args) -> Result<Option<Draft>, String> {
    let wanted = args.frontend.as_deref();
    let (path, draft) = match (&args.haproxy, &args.nginx) {
        (Some(path), _) => (path, haproxy::read(&files::read_proxy_file(path)?, wanted)),
        (None, Some(path)) => (path, nginx::read(path, wanted)),
        (None, None) => return Ok(None),
    };
    let mut draft = draft.map_err(|why| format!("{}: {why}", path.display()))?;
    if !draft.lost_restrictions.is_empty() && !args.drop_restrictions {
        return Err(format!(
            "{} restricts access in ways that cannot be carried over:\n  {}\nThe gateway would let those clients in, so \
             nothing was written. Keep them out with access.allowedSources, rules or a firewall, and add \
             --drop-restrictions.",
            path.display(),
            draft.lost_restrictions.join("\n  ")
        ));
    }
    draft.lost_restrictions.iter().for_each(|lost| eprintln!("warning: this restriction is dropped: {lost}"));
    let is_local = value::address(&draft.listen).is_ok_and(|listen| listen.ip().is_loopback());
    if is_local && args.identity != IdentityMode::TokensOnly {
        let note =
            "it serves only its own host. The gateway's key can act as any user, so do not put it on workers";
        draft.notes.push(note.into());
    }
    Ok(Some(draft))
}
