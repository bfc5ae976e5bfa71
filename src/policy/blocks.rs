//! The blocks that are in force. Every block that matches a request applies to it, before any rule does.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::block_spec::BlockSpec;
use super::limiter::Limiter;
use super::matching::{RequestAttributes, user_fits};
use crate::callers::{Role, UserInfo};
use crate::clock::UnixSeconds;
use crate::config::Limit;

#[derive(Default)]
pub struct Blocks(pub Vec<Arc<Block>>);

pub struct Block {
    pub id: String,
    pub spec: BlockSpec,
    pub until: UnixSeconds,
    /// The requests that the block has refused, and the watches that it has ended.
    pub hits: AtomicU64,
    /// The requests that have matched, and were served because of their caller's role.
    pub spared: AtomicU64,
    rates: Option<Rates>,
}

/// Heartbeats have a rate of their own, so that a caller that is only slowed does not lose its Lease to its own lists.
struct Rates {
    heartbeats: Limiter,
    others: Limiter,
}

impl Blocks {
    /// A block that has not changed keeps its counts and its allowances.
    pub fn new<'a>(wanted: impl Iterator<Item = (&'a BlockSpec, UnixSeconds)>, before: &Self) -> Self {
        let block = |(spec, until): (&BlockSpec, UnixSeconds)| {
            let kept = before.0.iter().find(|block| block.spec == *spec && block.until == until);
            kept.cloned().unwrap_or_else(|| Arc::new(Block::new(spec.clone(), until)))
        };
        Self(wanted.map(block).collect())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.0.iter().map(Arc::as_ptr).eq(other.0.iter().map(Arc::as_ptr))
    }

    /// Whether the outcome depends on who is calling.
    pub fn may_apply(&self, attributes: &RequestAttributes<'_>) -> bool {
        self.0.iter().any(|block| block.covers(attributes))
    }

    pub fn has_rate_for(&self, attributes: &RequestAttributes<'_>, user: &UserInfo) -> bool {
        self.0.iter().any(|block| {
            block.rates.is_some() && block.covers(attributes) && user_fits(user, &block.spec.matcher)
        })
    }

    /// Under a rate, requests with the same `allowance` count together. The error gives the block that refuses the request, and how long the client should wait.
    pub async fn admit(
        &self,
        attributes: &RequestAttributes<'_>,
        user: &UserInfo,
        role: Role,
        allowance: &str,
    ) -> Result<(), (&Block, Duration)> {
        for block in
            self.0.iter().filter(|block| block.covers(attributes) && user_fits(user, &block.spec.matcher))
        {
            if block.spec.spares(role) {
                block.spared.fetch_add(1, Relaxed);
                continue;
            }
            let admitted = match &block.rates {
                None => Err(Duration::ZERO),
                Some(rates) if attributes.heartbeat().is_some() => {
                    rates.heartbeats.admit(allowance, false).await
                }
                Some(rates) => rates.others.admit(allowance, false).await,
            };
            if let Err(wait) = admitted {
                block.hits.fetch_add(1, Relaxed);
                return Err((block, wait));
            }
        }
        Ok(())
    }

    /// Returns whether an open watch has to end, and counts that as a hit.
    pub fn end_watch(&self, attributes: &RequestAttributes<'_>, user: &UserInfo, role: Role) -> bool {
        let ends_it = |block: &&Arc<Block>| {
            block.rates.is_none()
                && !block.is_about_lists()
                && !block.spec.spares(role)
                && attributes.fits(&block.spec.matcher)
                && user_fits(user, &block.spec.matcher)
        };
        let Some(block) = self.0.iter().find(ends_it) else { return false };
        block.hits.fetch_add(1, Relaxed);
        true
    }
}

impl Block {
    fn new(spec: BlockSpec, until: UnixSeconds) -> Self {
        let limiter = |rate: f64| {
            let (burst, queue_timeout) = (rate.ceil() as u32, Duration::ZERO);
            Limiter::new(Limit {
                rate: Some(rate),
                burst,
                in_flight: None,
                per_user: true,
                queue: 0,
                queue_timeout,
            })
        };
        let rates = spec.rate.map(|rate| Rates { heartbeats: limiter(rate), others: limiter(rate) });
        Self { id: spec.id(), spec, until, hits: 0.into(), spared: 0.into(), rates }
    }

    /// Whether the block is meant for lists. It then leaves alone a watch-list that is past its initial events.
    fn is_about_lists(&self) -> bool {
        self.spec.matcher.unpaginated == Some(true) || self.spec.matcher.watch_list == Some(true)
    }

    /// From 1.35 client-go lists with a watch-list, so a block of `list` covers that too.
    fn covers(&self, attributes: &RequestAttributes<'_>) -> bool {
        attributes.fits(&self.spec.matcher)
            || attributes.is_watch_list() && attributes.fits_as(&self.spec.matcher, true)
    }
}
