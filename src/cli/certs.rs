//! `evenkeel certs`

use std::net::IpAddr;
use std::path::PathBuf;

use rustls::pki_types::ServerName;

use super::outcome::Outcome;
use crate::config::IdentityMode;
use crate::files::{self, PUBLIC, SECRET};
use crate::setup::certificates::{Authority, names_in};

#[derive(clap::Args)]
pub struct Args {
    /// A master's folder with ca.crt, ca.key, front-proxy-ca.crt, front-proxy-ca.key and apiserver.crt
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes/pki")]
    ca_dir: PathBuf,
    /// The folder to write, for use as --pki-dir. No CA key is copied into it
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// A name or address for the serving certificate, in addition to those of apiserver.crt; repeat it for each
    #[arg(long, value_name = "NAME", value_parser = |name: &str| ServerName::try_from(name).map(|_| name.to_owned()))]
    san: Vec<String>,
    /// The identity mode that the certificates are for
    #[arg(long, value_name = "MODE", default_value = "front-proxy")]
    identity: IdentityMode,
    /// The front-proxy certificate's common name. It has to be among the apiservers' --requestheader-allowed-names
    #[arg(long, value_name = "NAME", default_value = "front-proxy-client", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    front_proxy_name: String,
    /// How many days the certificates are valid for. They never outlast their CAs
    #[arg(long, default_value_t = 365, value_parser = clap::value_parser!(u16).range(1..))]
    days: u16,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
}

pub const EXAMPLES: &str = "\
Example, on a master:
  evenkeel certs --san lb.example --san 10.0.0.11 --output certs";

pub fn run(args: &Args) -> Outcome {
    if args
        .output
        .canonicalize()
        .is_ok_and(|output| args.ca_dir.canonicalize().is_ok_and(|ca_dir| ca_dir == output))
    {
        return Err(
            "--output is the CAs' own folder, and the apiserver's keys would be replaced; choose another"
                .into(),
        );
    }
    let mut names = [names_in(&args.ca_dir.join("apiserver.crt"))?, args.san.clone()].concat();
    names.sort();
    names.dedup();
    if names.is_empty() {
        return Err("the serving certificate would have no name; give --san".into());
    }
    let serving = Authority::load(&args.ca_dir, "ca")?.issue("evenkeel", names.clone(), args.days)?;
    let mut made = vec![
        ("ca.crt", files::read(&args.ca_dir.join("ca.crt"))?, PUBLIC),
        ("apiserver.key", serving.key, SECRET),
        ("apiserver.crt", serving.certificate, PUBLIC),
    ];
    let power = match args.identity {
        IdentityMode::FrontProxy => {
            let authority = Authority::load(&args.ca_dir, "front-proxy-ca")?;
            let issued = authority.issue(&args.front_proxy_name, Vec::new(), args.days)?;
            made.push(("front-proxy-client.key", issued.key, SECRET));
            made.push(("front-proxy-client.crt", issued.certificate, PUBLIC));
            "Its front-proxy key can act as any user."
        }
        IdentityMode::Impersonate => {
            let issued =
                Authority::load(&args.ca_dir, "ca")?.issue("evenkeel:impersonator", Vec::new(), args.days)?;
            made.push(("impersonator.key", issued.key, SECRET));
            made.push(("impersonator.crt", issued.certificate, PUBLIC));
            "Its impersonator key can act as any user once deploy/impersonate.yaml is applied."
        }
        IdentityMode::TokensOnly => "It holds no credential.",
    };
    made.iter().try_for_each(|(name, ..)| files::check_can_write(&args.output.join(name), args.force))?;
    let mut dropped = names_in(&args.output.join("apiserver.crt")).unwrap_or_default();
    dropped.retain(|old| !names.iter().any(|name| is_same_name(name, old)));
    files::make_folder(&args.output)?;
    made.iter().try_for_each(|(name, contents, mode)| {
        files::write(&args.output.join(name), contents, *mode, args.force)
    })?;
    eprintln!("Wrote {}, for {}. {power}", args.output.display(), crate::text::quoted_list(&names));
    if !dropped.is_empty() {
        eprintln!(
            "warning: the old serving certificate was also for {}; if clients use those, run this again with --san for each",
            crate::text::quoted_list(&dropped)
        );
    }
    Ok(())
}

fn is_same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
        || matches!((a.parse::<IpAddr>(), b.parse::<IpAddr>()), (Ok(a), Ok(b)) if a == b)
}
