//! Decides which client connections get a GOAWAY because their server has more than its share of the load. A server is
//! either a backend or a gateway replica.
//!
//! The decision is made once per tick. A client that reconnects is expected to land on the least loaded server.

use std::collections::VecDeque;

/// One client connection.
#[derive(Clone, Copy, Debug)]
pub struct ClientLoad {
    pub server: usize,
    /// The connection's part of its server's load. It is above zero, so that quiet clients move too.
    pub weight: f64,
}

#[derive(Debug)]
pub struct Shedder {
    transit_ticks: u32,
    /// The clients that got a GOAWAY and have not reconnected yet. Each entry holds the client's weight as a multiple
    /// of the mean, and the number of ticks for which it is still expected. A quiet client reconnects only with its
    /// next request, and no other client must be shed in its place meanwhile.
    in_transit: VecDeque<(f64, u32)>,
    round: Option<Round>,
    resting: u32,
    fruitless_rounds: u32,
}

#[derive(Debug)]
struct Round {
    ticks: u32,
    starting_skew: f64,
    has_sent: bool,
}

impl Shedder {
    /// A client that has been sent a GOAWAY is expected to reconnect within `transit_ticks`.
    pub fn new(transit_ticks: u32) -> Self {
        Self { transit_ticks, in_transit: VecDeque::new(), round: None, resting: 0, fruitless_rounds: 0 }
    }

    /// Returns the indexes in `clients` of the connections that should get a GOAWAY. `arrivals` counts the connections
    /// that are new since the last tick.
    pub fn tick(
        &mut self,
        loads: &[f64],
        clients: &[ClientLoad],
        arrivals: usize,
        random: &mut fastrand::Rng,
    ) -> Vec<usize> {
        let typical = clients.iter().map(|client| client.weight).sum::<f64>() / clients.len().max(1) as f64;
        let mut loads = self.with_those_in_transit(loads, typical, arrivals);
        if !self.should_shed(skew(&loads)) {
            return Vec::new();
        }
        let mut order: Vec<usize> = (0..clients.len()).collect();
        random.shuffle(&mut order);
        let mean = loads.iter().sum::<f64>() / loads.len() as f64;
        let worth_moving = |index: &usize| {
            let (ClientLoad { server, weight }, emptiest) = (clients[*index], emptiest(&loads));
            // Moving a client that is heavier than the gap between the two servers would only move the hot spot.
            let helps =
                loads[server] - weight / 2.0 > mean && weight < (loads[server] - loads[emptiest]) * 0.75;
            if helps {
                loads[server] -= weight;
                loads[emptiest] += weight;
                self.in_transit.push_back((weight / typical, self.transit_ticks));
                self.round.iter_mut().for_each(|round| round.has_sent = true);
            }
            helps
        };
        order.into_iter().filter(worth_moving).take(clients.len().div_ceil(TICKS_TO_MOVE_ALL)).collect()
    }

    /// Resets the back-off, because rounds that failed say nothing about a different set of servers.
    pub fn servers_changed(&mut self) {
        (self.round, self.resting, self.fruitless_rounds) = (None, 0, 0);
    }

    fn with_those_in_transit(&mut self, loads: &[f64], typical: f64, arrivals: usize) -> Vec<f64> {
        self.in_transit.drain(..arrivals.min(self.in_transit.len()));
        self.in_transit.retain_mut(|(_, ticks)| {
            *ticks -= 1;
            *ticks > 0
        });
        let mut loads = loads.to_vec();
        for (weight, _) in &self.in_transit {
            let emptiest = emptiest(&loads);
            loads.get_mut(emptiest).into_iter().for_each(|load| *load += weight * typical);
        }
        loads
    }

    fn should_shed(&mut self, skew: f64) -> bool {
        if self.resting > 0 {
            self.resting -= 1;
            return false;
        }
        match &mut self.round {
            None if skew <= START_SKEW => {}
            None => self.round = Some(Round { ticks: 0, starting_skew: skew, has_sent: false }),
            Some(_) if skew <= STOP_SKEW => (self.round, self.fruitless_rounds) = (None, 0),
            Some(round) if round.ticks < ROUND_TICKS => round.ticks += 1,
            Some(round) if !round.has_sent || skew < round.starting_skew * 0.9 => {
                *round = Round { ticks: 0, starting_skew: skew, has_sent: false }
            }
            // The GOAWAYs moved nobody, as behind a VIP that always leads back here.
            Some(_) => {
                self.resting = FIRST_REST_TICKS << self.fruitless_rounds.min(5);
                (self.round, self.fruitless_rounds) = (None, self.fruitless_rounds + 1);
            }
        }
        self.round.is_some()
    }
}

/// Returns the largest distance of any server's load from the mean, as a fraction of the mean.
fn skew(loads: &[f64]) -> f64 {
    let mean = loads.iter().sum::<f64>() / loads.len().max(1) as f64;
    loads.iter().map(|load| (load - mean).abs() / mean.max(f64::MIN_POSITIVE)).fold(0.0, f64::max)
}

fn emptiest(loads: &[f64]) -> usize {
    (0..loads.len()).min_by(|a, b| loads[*a].total_cmp(&loads[*b])).unwrap_or(0)
}

/// The gap between these two keeps noise from starting and stopping the shedding.
const START_SKEW: f64 = 0.10;
const STOP_SKEW: f64 = 0.04;
/// At most a twentieth of the clients are shed in one tick, so that their handshakes never come as a storm.
const TICKS_TO_MOVE_ALL: usize = 20;
const ROUND_TICKS: u32 = 8;
const FIRST_REST_TICKS: u32 = 20;

#[cfg(test)]
mod tests {
    use super::*;

    enum Return {
        ToTheEmptiest,
        ToTheSameServer,
        Permanent,
    }

    /// Runs 300 ticks over three servers. Returns the final loads and the number of GOAWAYs in each tick.
    fn simulate(mut clients: Vec<ClientLoad>, comes_back: Return) -> ([f64; 3], Vec<usize>) {
        let loads_of = |clients: &[ClientLoad]| {
            [0, 1, 2].map(|p| clients.iter().filter(|t| t.server == p).map(|t| t.weight).sum())
        };
        let (mut shedder, mut random, mut sent) =
            (Shedder::new(600), fastrand::Rng::with_seed(7), Vec::new());
        let mut arrivals = 0;
        for _ in 0..300 {
            let mut leaving = shedder.tick(&loads_of(&clients), &clients, arrivals, &mut random);
            leaving.sort_unstable();
            sent.push(leaving.len());
            arrivals = if matches!(comes_back, Return::Permanent) { 0 } else { leaving.len() };
            for index in leaving.into_iter().rev() {
                let client = clients.remove(index);
                match comes_back {
                    Return::ToTheEmptiest => {
                        clients.push(ClientLoad { server: emptiest(&loads_of(&clients)), ..client })
                    }
                    Return::ToTheSameServer => clients.push(client),
                    Return::Permanent => {}
                }
            }
        }
        (loads_of(&clients), sent)
    }

    fn sixty_on_two_servers() -> Vec<ClientLoad> {
        (0..60).map(|index| ClientLoad { server: index % 2, weight: 1.0 }).collect()
    }

    #[test]
    fn an_empty_server_is_filled_at_a_pace_and_then_goaways_stop() {
        let (loads, sent) = simulate(sixty_on_two_servers(), Return::ToTheEmptiest);
        assert_eq!(loads, [20.0; 3]);
        assert_eq!((sent.iter().sum::<usize>(), sent.iter().max()), (20, Some(&3)));
    }

    #[test]
    fn quiet_clients_that_stay_away_are_not_made_up_for() {
        assert_eq!(simulate(sixty_on_two_servers(), Return::Permanent).1.iter().sum::<usize>(), 20);
    }

    #[test]
    fn goaways_that_move_nobody_die_down() {
        let (_, sent) = simulate(sixty_on_two_servers(), Return::ToTheSameServer);
        let busy_ticks = |ticks: &[usize]| ticks.iter().filter(|count| **count > 0).count();
        assert!(busy_ticks(&sent) <= 40 && busy_ticks(&sent[200..]) == 0, "{sent:?}");
    }

    #[test]
    fn one_heavy_client_is_not_chased_about() {
        let clients = vec![ClientLoad { server: 0, weight: 100.0 }, ClientLoad { server: 1, weight: 1.0 }];
        assert_eq!(simulate(clients, Return::ToTheEmptiest).1.iter().sum::<usize>(), 0);
    }
}
