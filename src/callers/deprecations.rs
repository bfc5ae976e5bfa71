//! Remembers who has called a deprecated API, for as long as the process runs.

use std::collections::HashMap;
use std::sync::Arc;

use super::report::DeprecatedUse;
use super::tally::Origin;
use crate::clock::UnixSeconds;
use crate::kube::deprecation::Deprecation;

/// The uses, by user and API.
#[derive(Default)]
pub struct Deprecations(HashMap<(Arc<str>, String), DeprecatedUse>);

impl Deprecations {
    pub fn add(
        &mut self,
        user: &Arc<str>,
        origin: &Origin,
        Deprecation { api, warning }: Deprecation,
        time: UnixSeconds,
    ) {
        let key = (user.clone(), api.clone());
        let requests = self.0.remove(&key).map_or(0, |earlier| earlier.requests) + 1;
        if self.0.len() >= MAX_USES {
            self.forget_some();
        }
        let (user, user_agent) = (user.to_string(), origin.agent.to_string());
        self.0.insert(key, DeprecatedUse { user, user_agent, api, warning, requests, last_called: time });
    }

    pub fn all(&self) -> impl Iterator<Item = &DeprecatedUse> {
        self.0.values()
    }

    /// Forgets the older half of the users of the API that has the most, so that one API which every node calls cannot
    /// displace a rare one.
    fn forget_some(&mut self) {
        let mut users_of: HashMap<&str, usize> = HashMap::new();
        self.0.keys().for_each(|(_, api)| *users_of.entry(api).or_default() += 1);
        let mut ranked: Vec<_> = self.0.iter().collect();
        ranked.sort_by_key(|((_, api), used)| (std::cmp::Reverse(users_of[api.as_str()]), used.last_called));
        let most = users_of.values().copied().max().unwrap_or_default();
        let doomed: Vec<_> =
            ranked.iter().take((most / 2).max(MAX_USES / 16)).map(|(key, _)| (*key).clone()).collect();
        doomed.iter().for_each(|key| drop(self.0.remove(key)));
    }
}

const MAX_USES: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_that_every_node_calls_does_not_displace_a_rare_one() {
        let origin = Origin { principal: Arc::default(), agent: "".into(), source: [10, 0, 0, 1].into() };
        let call = |api: &str| Deprecation { api: api.into(), warning: String::new() };
        let mut deprecations = Deprecations::default();
        deprecations.add(&"cron".into(), &origin, call("rare"), 0);
        for node in 1..15_000 {
            deprecations.add(&format!("system:node:{node}").into(), &origin, call("common"), node);
        }
        assert!(deprecations.all().count() <= MAX_USES && deprecations.all().any(|used| used.api == "rare"));
    }
}
