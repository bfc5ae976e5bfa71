//! The latest order for each block and each backend, as it is stored and shared. `docs/replicas.md` shows the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clock::UnixSeconds;
use crate::config::{Endpoint, Matcher};
use crate::policy::BlockSpec;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    version: u32,
    /// The blocks, by their ids.
    #[serde(default)]
    blocks: BTreeMap<String, Stamped<BlockOrder>>,
    /// The drains, by their backends.
    #[serde(default)]
    pub(super) drains: BTreeMap<String, Stamped<DrainOrder>>,
}

/// An order that has been undone is kept for a while, so that an older copy cannot bring it back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamped<T> {
    /// The time of the order in milliseconds, or one more than the stamp that it replaces if that is later.
    pub stamp: i64,
    #[serde(flatten)]
    pub order: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct BlockOrder {
    #[serde(flatten)]
    spec: BlockSpec,
    /// It is 0 for a block that has been lifted.
    until: UnixSeconds,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrainOrder {
    pub drained: bool,
    pub force: bool,
    /// The host on which the order was given. A loopback address means another apiserver on any other.
    pub host: String,
}

/// Which blocks to lift.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Unblock {
    Id(String),
    /// Each block that has all these conditions.
    Match(Box<Matcher>),
    All,
}

impl Default for Orders {
    fn default() -> Self {
        Self { version: 1, blocks: BTreeMap::new(), drains: BTreeMap::new() }
    }
}

impl Orders {
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(text).map_err(|error| error.to_string())?;
        if version != 1 {
            return Err(format!("it has format {version}, which is from a later release"));
        }
        let orders: Self = serde_json::from_slice(text).map_err(|error| error.to_string())?;
        for (id, block) in &orders.blocks {
            block.order.spec.validate().map_err(|why| format!("the block {id:?}: {why}"))?;
        }
        for backend in orders.drains.keys() {
            Endpoint::parse(backend).map_err(|why| format!("the backend {backend:?}: {why}"))?;
        }
        Ok(orders)
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn blocks_in_force(&self, now: UnixSeconds) -> impl Iterator<Item = (&BlockSpec, UnixSeconds)> {
        let orders = self.blocks.values().map(|block| &block.order);
        orders.filter(move |order| order.until > now).map(|order| (&order.spec, order.until))
    }

    pub fn block(&mut self, spec: BlockSpec, until: UnixSeconds, now_millis: i64) -> Result<(), String> {
        let id = spec.id();
        if self.blocks_in_force(now_millis / 1000).filter(|(other, _)| other.id() != id).count() >= MAX_BLOCKS
        {
            return Err(format!(
                "{MAX_BLOCKS} blocks are in force, which is the limit; lift some, or use a pattern"
            ));
        }
        put(&mut self.blocks, id.clone(), BlockOrder { spec, until }, now_millis);
        self.trim();
        self.blocks.get(&id).map(drop).ok_or("too many blocks are stored; lift some".into())
    }

    /// Returns the blocks that have been lifted.
    pub fn unblock(&mut self, which: &Unblock, now_millis: i64) -> Vec<BlockSpec> {
        let is_meant = |(id, block): &(&String, &Stamped<BlockOrder>)| match which {
            _ if block.order.until <= now_millis / 1000 => false,
            Unblock::Id(wanted) => *wanted == **id || *wanted == block.order.spec.id(),
            Unblock::Match(wanted) => {
                let flags = block.order.spec.matcher.as_flags();
                wanted.as_flags().iter().all(|flag| flags.contains(flag))
            }
            Unblock::All => true,
        };
        let meant = self.blocks.iter().filter(is_meant);
        let lifted: Vec<_> = meant.map(|(id, block)| (id.clone(), block.order.spec.clone())).collect();
        for (id, spec) in &lifted {
            put(&mut self.blocks, id.clone(), BlockOrder { spec: spec.clone(), until: 0 }, now_millis);
        }
        lifted.into_iter().map(|(_, spec)| spec).collect()
    }

    /// Returns the order's stamp.
    pub(super) fn drain(&mut self, backend: &Endpoint, order: DrainOrder, now_millis: i64) -> i64 {
        let stamp = put(&mut self.drains, backend.to_string(), order, now_millis);
        self.trim();
        stamp
    }

    /// Takes each of the other's orders that is later, unless it is too old to matter. Returns whether anything changed.
    pub fn merge(&mut self, other: &Self, now: UnixSeconds) -> bool {
        let before = self.clone();
        merge(&mut self.blocks, &other.blocks, |block| {
            block.order.until > now || now - block.stamp / 1000 < DAY
        });
        merge(&mut self.drains, &other.drains, |drain| {
            drain.order.drained || now - drain.stamp / 1000 < 30 * DAY
        });
        self.trim();
        *self != before
    }

    /// Drops the orders that no gateway with a sane clock has given. One from the far future could never be undone.
    pub fn drop_implausible(&mut self, now: UnixSeconds) {
        let is_plausible = |stamp: i64| (0..=now + MAX_CLOCK_SKEW).contains(&(stamp / 1000));
        self.blocks
            .retain(|_, block| is_plausible(block.stamp) && block.order.until <= now + DAY + MAX_CLOCK_SKEW);
        self.drains.retain(|_, drain| is_plausible(drain.stamp));
    }

    /// Forgets orders that are twice as old as any that `merge` would add. The gap keeps gateways whose clocks differ
    /// from undoing one another's writes.
    pub fn forget_old(&mut self, now: UnixSeconds) {
        self.blocks.retain(|_, block| block.order.until > now || now - block.stamp / 1000 < 2 * DAY);
        self.drains.retain(|_, drain| drain.order.drained || now - drain.stamp / 1000 < 60 * DAY);
    }

    /// What is dropped does not depend on the time, so that all gateways drop the same.
    fn trim(&mut self) {
        trim(&mut self.blocks, 2 * MAX_BLOCKS, |block| {
            (block.order.until.max(block.stamp / 1000), block.stamp)
        });
        trim(&mut self.drains, MAX_DRAINS, |drain| (drain.order.drained, drain.stamp));
    }
}

fn put<T>(orders: &mut BTreeMap<String, Stamped<T>>, key: String, order: T, now_millis: i64) -> i64 {
    let stamp =
        orders.get(&key).map_or(now_millis, |earlier| now_millis.max(earlier.stamp.saturating_add(1)));
    orders.insert(key, Stamped { stamp, order });
    stamp
}

fn merge<T: Clone + Serialize>(
    own: &mut BTreeMap<String, Stamped<T>>,
    others: &BTreeMap<String, Stamped<T>>,
    matters: impl Fn(&Stamped<T>) -> bool,
) {
    // The text settles a tie in the same way on every gateway.
    let rank = |order: &Stamped<T>| (order.stamp, serde_json::json!(order).to_string());
    for (key, other) in others {
        if own.get(key).map_or_else(|| matters(other), |own| rank(other) > rank(own)) {
            own.insert(key.clone(), other.clone());
        }
    }
}

fn trim<T, R: Ord>(orders: &mut BTreeMap<String, T>, max: usize, rank: impl Fn(&T) -> R) {
    let mut ranked: Vec<_> = orders.iter().map(|(key, order)| (rank(order), key.clone())).collect();
    ranked.sort();
    for (_, key) in ranked.iter().rev().skip(max) {
        orders.remove(key);
    }
}

/// With the limits on one block, twice this many fit a ConfigMap.
const MAX_BLOCKS: usize = 64;
const MAX_DRAINS: usize = 256;
const DAY: UnixSeconds = 86_400;
const MAX_CLOCK_SKEW: UnixSeconds = 3600;

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{"version":1,"later":true,
        "blocks":{"0a1b2c3d4e":{"stamp":1000000,"until":1600,"rate":2.5,"force":false,"reason":"a loop",
                  "match":{"users":["a*","!ab"],"sources":["10.0.0.0/8"],"unpaginated":true}}},
        "drains":{"10.0.0.1:6443":{"stamp":1000000,"drained":true,"force":false,"host":"m1"}}}"#;

    fn spec(user: &str) -> BlockSpec {
        serde_json::from_value(serde_json::json!({"match": {"users": [user]}})).unwrap()
    }

    fn blocked(orders: &Orders, now: UnixSeconds) -> Vec<String> {
        let mut users: Vec<_> =
            orders.blocks_in_force(now).map(|(spec, _)| spec.matcher.users[0].to_string()).collect();
        users.sort();
        users
    }

    #[test]
    fn format_1_stays_readable_and_anything_else_names_its_cause() {
        let orders = Orders::parse(SAMPLE.as_bytes()).unwrap();
        let (spec, until) = orders.blocks_in_force(1599).next().unwrap();
        assert_eq!(
            (&*spec.matcher.to_string(), spec.rate, until),
            ("--user 'a*' --user '!ab' --source 10.0.0.0/8 --unpaginated", Some(2.5), 1600)
        );
        assert!(orders.drains["10.0.0.1:6443"].order.drained && blocked(&orders, 1600).is_empty());
        assert_eq!(Orders::parse(orders.to_json().as_bytes()), Ok(orders));
        for (old, new, cause) in [
            (r#""version":1"#, r#""version":2"#, "later release"),
            ("unpaginated", "labels", "unknown field `labels`"),
            ("2.5", "0", "rate"),
            ("10.0.0.1:6443", "a b", "DNS name"),
        ] {
            assert!(Orders::parse(SAMPLE.replace(old, new).as_bytes()).unwrap_err().contains(cause), "{new}");
        }
    }

    #[test]
    fn an_order_that_could_not_be_undone_or_would_not_end_is_dropped() {
        for (old, new, is_kept) in
            [("1600", "1601", true), ("1600", "99999", false), ("1000000", "9223372036854775807", false)]
        {
            let mut orders = Orders::parse(SAMPLE.replace(old, new).as_bytes()).unwrap();
            orders.drop_implausible(1000);
            assert_eq!(orders.blocks.len(), usize::from(is_kept), "{new}");
        }
    }

    #[test]
    fn copies_that_were_changed_apart_end_up_the_same_even_if_a_clock_is_behind() {
        let mut ahead = Orders::default();
        for user in ["lifted", "kept"] {
            ahead.block(spec(user), 5000, 2_000_000).unwrap();
        }
        let mut behind = ahead.clone();
        assert_eq!(behind.unblock(&Unblock::Match(spec("lifted").matcher.into()), 1_000_000).len(), 1);
        behind.block(spec("from behind"), 5000, 1_000_000).unwrap();
        ahead.block(spec("from ahead"), 5000, 2_001_000).unwrap();
        assert!(ahead.merge(&behind, 2002) && behind.merge(&ahead, 1002));
        assert!(!ahead.merge(&behind, 2002) && ahead == behind);
        assert_eq!(blocked(&ahead, 2002), ["from ahead", "from behind", "kept"]);

        behind.forget_old(2002 + 2 * DAY);
        assert!(!behind.merge(&ahead, 2002 + DAY) && behind == Orders::default());
    }

    #[test]
    fn the_blocks_in_force_are_limited_and_outlast_any_number_of_lifted_ones() {
        let mut orders = Orders::default();
        orders.block(spec("lasting"), 5000, 0).unwrap();
        for index in 1..1000 {
            let passing = spec(&index.to_string());
            orders.block(passing.clone(), 9000, index).unwrap();
            orders.unblock(&Unblock::Id(passing.id()), index);
        }
        assert_eq!((blocked(&orders, 1), orders.blocks.len()), (vec!["lasting".to_owned()], 2 * MAX_BLOCKS));
        let added = (0..100).filter(|index| orders.block(spec(&format!("a{index}")), 9000, 1000).is_ok());
        assert_eq!(added.count(), MAX_BLOCKS - 1);
    }
}
