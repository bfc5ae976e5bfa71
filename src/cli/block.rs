//! `evenkeel block` and `evenkeel unblock`

use std::io::Write;
use std::time::Duration;

use ipnet::IpNet;

use super::outcome::Outcome;
use super::remote::Remote;
use super::table::duration;
use crate::admin::client::Scope;
use crate::admin::report::{BlockRequest, Status};
use crate::config::value::{self, Parsed};
use crate::config::{Matcher, Pattern};
use crate::overrides::Unblock;
use crate::policy::BlockSpec;
use crate::text::printable;

#[derive(clap::Args)]
pub struct BlockArgs {
    /// How long the block lasts, up to 24h
    #[arg(long = "for", value_name = "DURATION", default_value = "10m")]
    #[arg(value_parser = |text: &str| value::duration(Duration::from_secs(1))(text))]
    time: Duration,
    /// Allow each user this many requests a second on each gateway, in place of none
    #[arg(long, value_name = "N", value_parser = value::rate)]
    rate: Option<f64>,
    /// What the caller is told
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
    /// Block nodes and the control plane's components too. Administrators are never blocked
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    matcher: MatcherArgs,
}

#[derive(clap::Args)]
pub struct UnblockArgs {
    /// A block, as `evenkeel status` names it. Without this, every block that has the given conditions is lifted
    #[arg(conflicts_with_all = ["all", "MatcherArgs"])]
    id: Option<String>,
    /// Lift every block
    #[arg(long, conflicts_with = "MatcherArgs")]
    all: bool,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    matcher: MatcherArgs,
}

#[derive(clap::Args)]
#[command(
    next_help_heading = "Conditions, as in a rule's match. Repeat one for a choice; * is any text, and ! excludes"
)]
struct MatcherArgs {
    /// A user, as `evenkeel top` names it
    #[arg(long, value_name = "NAME", value_parser = Pattern::parser(user))]
    user: Vec<Pattern<String>>,
    /// A group of the user
    #[arg(long, value_name = "NAME", value_parser = Pattern::parser(text))]
    group: Vec<Pattern<String>>,
    /// A User-Agent header
    #[arg(long, value_name = "TEXT", value_parser = Pattern::parser(text))]
    user_agent: Vec<Pattern<String>>,
    /// A client's address, or a range
    #[arg(long, value_name = "CIDR", value_parser = Pattern::parser(value::range))]
    source: Vec<Pattern<IpNet>>,
    /// A verb, such as list
    #[arg(long, value_parser = Pattern::parser(Matcher::verb))]
    verb: Vec<Pattern<String>>,
    /// An API group; "" is the core group
    #[arg(long, value_name = "GROUP", value_parser = Pattern::parser(text))]
    api_group: Vec<Pattern<String>>,
    /// A resource without its group, such as deployments or pods/log
    #[arg(long, value_parser = Pattern::parser(resource))]
    resource: Vec<Pattern<String>>,
    /// An object's name
    #[arg(long, value_parser = Pattern::parser(text))]
    name: Vec<Pattern<String>>,
    /// The namespace in the request's path
    #[arg(long, value_parser = Pattern::parser(text))]
    namespace: Vec<Pattern<String>>,
    /// A path that is not a resource, such as /openapi/*
    #[arg(long, value_parser = Pattern::parser(text))]
    path: Vec<Pattern<String>>,
    /// Lists that fetch a whole collection at once, and watch-lists
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = value::boolean)]
    unpaginated: Option<bool>,
    /// Watches with sendInitialEvents=true
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = value::boolean)]
    watch_list: Option<bool>,
}

pub const EXAMPLES: &str = "\
Examples:
  evenkeel block --user system:serviceaccount:monitoring:agent --for 10m --reason 'lists all pods in a loop'
  evenkeel block --group system:serviceaccounts:ci --verb list --rate 0.5 --for 1h
  evenkeel unblock --user system:serviceaccount:monitoring:agent";

pub async fn block(args: &BlockArgs) -> Outcome {
    let (rate, force) = (args.rate, args.force);
    let spec = BlockSpec { matcher: args.matcher.matcher(), rate, force, reason: args.reason.clone() };
    spec.validate()?;
    let gateway = args.remote.client().await?;
    gateway.block(&BlockRequest { spec: spec.clone(), seconds: args.time.as_secs() }).await?;
    let effect = rate.map_or("stops".into(), |rate| format!("allows {rate} requests a second to"));
    let (id, time) = (spec.id(), duration(args.time.as_secs()));
    say(&format!("The block {id} {effect} {} for {time}.", spec.matcher))?;
    say(match force {
        true => "It does not apply to administrators.",
        false => "It does not apply to administrators, nodes or the control plane.",
    })?;
    report_reach(&gateway.status(Scope::All).await?)
}

pub async fn unblock(args: &UnblockArgs) -> Outcome {
    let which = match (&args.id, args.matcher.matcher()) {
        (Some(id), _) => Unblock::Id(id.clone()),
        (None, _) if args.all => Unblock::All,
        (None, matcher) if matcher == Matcher::default() => {
            return Err("name a block by its id or its conditions, or add --all".into());
        }
        (None, matcher) => Unblock::Match(matcher.into()),
    };
    let gateway = args.remote.client().await?;
    let lifted = gateway.unblock(&which).await?;
    match lifted.len() {
        0 if args.all => say("No block is in force.")?,
        0 => return Err("no such block is in force; `evenkeel status` lists them".into()),
        _ => lifted
            .iter()
            .try_for_each(|spec| say(&format!("The block {} of {} is lifted.", spec.id(), spec.matcher)))?,
    }
    report_reach(&gateway.status(Scope::All).await?)
}

fn report_reach(status: &Status) -> Outcome {
    let Some(reach) = &status.reach else { return Ok(()) };
    say(&reach.to_string())?;
    if reach.trouble.is_some() || reach.gateways.iter().any(|gateway| !gateway.answered) {
        say(
            "Any other gateway takes this up once it can share through the API. Until then, run this there too.",
        )?;
    }
    Ok(())
}

fn say(line: &str) -> Outcome {
    Ok(writeln!(std::io::stdout(), "{}", printable(line))?)
}

impl MatcherArgs {
    fn matcher(&self) -> Matcher {
        Matcher {
            users: self.user.clone(),
            groups: self.group.clone(),
            user_agents: self.user_agent.clone(),
            sources: self.source.clone(),
            verbs: self.verb.clone(),
            api_groups: self.api_group.clone(),
            resources: self.resource.clone(),
            names: self.name.clone(),
            namespaces: self.namespace.clone(),
            paths: self.path.clone(),
            unpaginated: self.unpaginated,
            watch_list: self.watch_list,
        }
    }
}

fn text(text: &str) -> Parsed<String> {
    Ok(text.into())
}

/// Operators copy names from `evenkeel top`, where some stand for no user.
fn user(name: &str) -> Parsed<String> {
    match name {
        "(anonymous)" => Ok("system:anonymous".into()),
        "" | "(token)" | "(rejected)" | "(others)" => {
            Err("this is not one user; try --source or --user-agent".into())
        }
        name => Ok(name.into()),
    }
}

fn resource(name: &str) -> Parsed<String> {
    match name.split_once('.') {
        Some((plural, group)) => Err(format!("write --resource {plural} --api-group {group}")),
        None => Ok(name.into()),
    }
}
