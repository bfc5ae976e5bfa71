//! Divides one of the gateway's limits among its clusters.

/// One limit, as one cluster sees it.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub own_limit: usize,
    pub total_limit: usize,
    pub used_by_others: usize,
    pub clusters: usize,
}

impl Share {
    /// Returns how much the cluster may hold. The last quarter of the total is kept for clusters that hold less than an
    /// equal part, so that a flood on one leaves room for the others even if no share has been set.
    pub fn allowance(self) -> usize {
        let equal_part = self.total_limit.div_ceil(self.clusters.max(1));
        let free = self.total_limit.saturating_sub(self.used_by_others);
        let unreserved = free.saturating_sub(self.total_limit / 4);
        self.own_limit.min(unreserved.max(equal_part.min(free)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_a_quarter_to_the_others() {
        for (own_limit, used_by_others, clusters, expected) in [
            (100, 0, 1, 100),
            (100, 0, 2, 75),
            (100, 75, 2, 25),
            (100, 10, 2, 65),
            (100, 40, 2, 50),
            (100, 75, 10, 10),
            (100, 95, 10, 5),
            (100, 120, 10, 0),
            (20, 0, 2, 20),
            (500, 0, 2, 75),
        ] {
            let share = Share { own_limit, total_limit: 100, used_by_others, clusters };
            assert_eq!(share.allowance(), expected, "{share:?}");
        }
    }
}
