//! Runs the guard's decisions on simulated time, in front of a model of the apiservers.
//!
//! The lists in flight share the cores equally, and each adds to the latency of cheap requests. The constants are those of
//! a real apiserver on two cores, where 150 lists of 3 MB made a GET 35 times slower.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::class::CheapKind;
use super::gate::{Conditions, Decisions, TICK};
use super::queue::{ListId, Scope, Ticket};
use crate::callers::Role;
use crate::kube::api_resource::ResourceKey;

/// Clients that each send one list after another.
#[derive(Clone)]
struct Group {
    name: &'static str,
    clients: usize,
    /// Whether each client is a user of its own.
    are_distinct: bool,
    role: Role,
    /// The list's size. Its CPU time follows from that.
    bytes: u64,
    /// The pause after each list. Without one, a client lists only once.
    pause: Option<f64>,
    active: Range<f64>,
}

#[derive(Clone)]
struct Scene {
    cores: f64,
    gateways: usize,
    is_enabled: bool,
    groups: Vec<Group>,
    slow_etcd: Range<f64>,
    outage: Range<f64>,
    /// Whether the cheap requests go through the first gateway only. The others then have just their probes.
    is_victim_on_one_gateway: bool,
}

#[derive(Default)]
struct Outcome {
    /// The time, and the ratio to the calm latency, of each cheap request.
    slowdowns: Vec<(f64, f64)>,
    /// The group, the end and the duration of each list.
    lists: Vec<(&'static str, f64, f64)>,
    /// The first gateway's hold at each tick: the users, or `*` for everyone, and the limit.
    holds: Vec<(f64, Option<(String, f64)>)>,
    max_in_flight: usize,
}

struct Client {
    group: Group,
    user: String,
    gateway: usize,
    asked_at: f64,
    phase: Phase,
}

enum Phase {
    IdleUntil(f64),
    Waiting,
    /// The list is sent at this time, and needs this much more CPU time.
    Sent(ListId, f64, f64),
}

fn run(scene: &Scene, seconds: f64, seed: u64) -> Outcome {
    let (start, mut random, mut outcome) =
        (Instant::now(), fastrand::Rng::with_seed(seed), Outcome::default());
    let mut gateways: Vec<_> = (0..scene.gateways).map(|_| Decisions::new(start)).collect();
    let mut waiting = HashMap::new();
    let client = |(group, index): (&Group, usize)| Client {
        user: if group.are_distinct { format!("{}{index}", group.name) } else { group.name.into() },
        gateway: index % scene.gateways,
        asked_at: 0.0,
        phase: Phase::IdleUntil(group.active.start + random.f64() * group.pause.unwrap_or(0.0)),
        group: group.clone(),
    };
    let members = scene.groups.iter().flat_map(|group| (0..group.clients).map(move |index| (group, index)));
    let mut clients: Vec<_> = members.map(client).collect();
    let every = |period: f64, step: u64, offset: usize| {
        (step + 7 * offset as u64).is_multiple_of((period / STEP) as u64)
    };
    for step in 0..(seconds / STEP) as u64 {
        let time = step as f64 * STEP;
        let now = start + Duration::from_secs_f64(time);
        let etcd_delay = if scene.slow_etcd.contains(&time) { 0.4 } else { 0.0 };
        let is_running =
            |client: &&Client| matches!(client.phase, Phase::Sent(_, at, _) if at + etcd_delay <= time);
        let running = clients.iter().filter(is_running).count();
        outcome.max_in_flight = outcome.max_in_flight.max(running);
        let sent = |id, at: Instant, bytes: u64| {
            Phase::Sent(id, (at - start).as_secs_f64(), bytes as f64 / BYTES_PER_CPU_SECOND)
        };

        for (index, client) in clients.iter_mut().enumerate() {
            let queue = &mut gateways[client.gateway].queue;
            match &mut client.phase {
                Phase::IdleUntil(at) if *at <= time && client.group.active.contains(&time) => {
                    let (user, role, resource) = (
                        client.user.as_str().into(),
                        client.group.role,
                        ResourceKey::of(&Default::default()),
                    );
                    let (id, must_wait) =
                        queue.arrive(&Ticket { user, role, resource, is_later_page: false }, now);
                    waiting.extend(must_wait.then_some(((client.gateway, id), index)));
                    client.asked_at = time;
                    client.phase = if must_wait { Phase::Waiting } else { sent(id, now, client.group.bytes) };
                }
                Phase::Sent(id, at, left) if *at + etcd_delay <= time => {
                    *left -= STEP * (scene.cores / running.max(1) as f64).min(1.0) * 2.0 * random.f64();
                    if *left <= 0.0 {
                        queue.finish(*id, client.group.bytes, now);
                        outcome.lists.push((client.group.name, time, time - client.asked_at));
                        client.phase = Phase::IdleUntil(time + client.group.pause.unwrap_or(f64::INFINITY));
                    }
                }
                _ => {}
            }
        }
        let usable_backends = if scene.outage.contains(&time) { 0 } else { 3 };
        for (index, gateway) in gateways.iter_mut().enumerate() {
            let mut latency = |calm: f64| {
                calm * (1.0 + 0.45 * running as f64 / scene.cores) * (0.7 + 0.6 * random.f64()) + etcd_delay
            };
            if usable_backends > 0 && every(0.05, step, 0) && (index == 0 || !scene.is_victim_on_one_gateway)
            {
                let seconds = latency(CALM_LATENCY);
                outcome.slowdowns.push((time, seconds / CALM_LATENCY));
                gateway.slowdown.add(CheapKind::Get, &"reader".into(), Duration::from_secs_f64(seconds));
            }
            for _ in (0..usable_backends).filter(|_| every(1.0, step, index)) {
                gateway.slowdown.add(
                    CheapKind::Probe,
                    &"gateway".into(),
                    Duration::from_secs_f64(latency(0.002)),
                );
            }
            let mut released = Vec::new();
            if every(TICK.as_secs_f64(), step, index) {
                let freed = gateway.tick(Conditions { is_enabled: scene.is_enabled, usable_backends }, now);
                released.extend(freed.into_iter().map(|id| (id, now)));
                outcome.holds.extend((index == 0).then(|| (time, hold_of(gateway))));
            }
            released.extend(std::iter::from_fn(|| gateway.queue.next(now)));
            for (id, at) in released {
                let client = &mut clients[waiting.remove(&(index, id)).unwrap()];
                client.phase = sent(id, at, client.group.bytes);
            }
        }
    }
    outcome
}

fn hold_of(gateway: &Decisions) -> Option<(String, f64)> {
    let hold = gateway.controller.hold().filter(|_| gateway.controller.has_been_needed())?;
    let whom = match &hold.scope {
        Scope::Users(users) => users.iter().cloned().collect::<Vec<_>>().join(" "),
        Scope::Everyone => "*".into(),
    };
    Some((whom, hold.limit))
}

impl Outcome {
    /// Returns the holds in their order, with `-` for none.
    fn story(&self) -> String {
        let mut holds: Vec<_> =
            self.holds.iter().map(|(_, hold)| hold.as_ref().map_or("-", |hold| &hold.0)).collect();
        holds.dedup();
        holds.join(", ")
    }

    fn slowdown(&self, during: Range<f64>, quantile: f64) -> f64 {
        let mut ratios: Vec<_> =
            self.slowdowns.iter().filter(|(at, _)| during.contains(at)).map(|sample| sample.1).collect();
        ratios.sort_by(f64::total_cmp);
        ratios[(ratios.len() as f64 * quantile) as usize]
    }

    fn lists_of(&self, group: &str, during: Range<f64>) -> Vec<(f64, f64)> {
        let own = self.lists.iter().filter(|(name, end, _)| *name == group && during.contains(end));
        own.map(|&(_, end, took)| (end, took)).collect()
    }

    /// Returns the ratio between the highest and the lowest slowdown of the 5 s windows in this time.
    fn swing(&self, during: Range<u32>) -> f64 {
        let medians: Vec<_> =
            during.step_by(5).map(|from| self.slowdown(from.into()..f64::from(from + 5), 0.75)).collect();
        medians.iter().copied().fold(0.0, f64::max) / medians.iter().copied().fold(f64::MAX, f64::min)
    }
}

fn looping(name: &'static str, clients: usize, active: Range<f64>) -> Group {
    Group {
        name,
        clients,
        are_distinct: false,
        role: Role::Other,
        bytes: 3_000_000,
        pause: Some(0.0),
        active,
    }
}

/// Every scene has some well-behaved clients.
fn scene(groups: &[Group]) -> Scene {
    let modest =
        Group { are_distinct: true, bytes: 50_000, pause: Some(1.0), ..looping("modest", 10, 0.0..1e9) };
    Scene {
        cores: 2.0,
        gateways: 1,
        is_enabled: true,
        groups: [groups, &[modest]].concat(),
        slow_etcd: 0.0..0.0,
        outage: 0.0..0.0,
        is_victim_on_one_gateway: false,
    }
}

#[test]
fn a_loop_is_held_once_and_steadily_on_any_machine_and_with_several_gateways() {
    for (cores, gateways, is_victim_on_one_gateway) in
        [(2.0, 1, false), (2.0, 3, false), (2.0, 3, true), (16.0, 1, false), (16.0, 3, true)]
    {
        for seed in 0..3 {
            let scene = Scene {
                cores,
                gateways,
                is_victim_on_one_gateway,
                ..scene(&[looping("loop", 150, 20.0..140.0)])
            };
            let (outcome, case) =
                (run(&scene, 200.0, seed), format!("{cores} cores, {gateways} gateways, seed {seed}"));
            assert_eq!(outcome.story(), "-, loop, -", "{case}");
            let [median, tail] = [0.5, 0.99].map(|quantile| outcome.slowdown(35.0..140.0, quantile));
            assert!(median < 3.0 && tail < 6.0, "{case}: {median} and {tail}");
            assert!(outcome.swing(60..140) < 1.6, "{case}: {}", outcome.swing(60..140));
            for second in 35..139 {
                assert!(
                    !outcome.lists_of("loop", second.into()..f64::from(second + 1)).is_empty(),
                    "{case}: at {second}"
                );
            }
            // The loop gets what the apiservers can spare.
            let used_cores =
                outcome.lists_of("loop", 60.0..140.0).len() as f64 * 3e6 / BYTES_PER_CPU_SECOND / 80.0;
            assert!(used_cores > 0.25 * cores, "{case}: {used_cores}");
            assert!(outcome.lists_of("modest", 35.0..140.0).iter().all(|(_, took)| *took < 0.1), "{case}");
        }
    }
}

#[test]
fn whom_the_guard_holds_depends_on_the_cause() {
    let many = |clients, bytes, pause| Group {
        are_distinct: true,
        bytes,
        pause,
        ..looping("many", clients, 20.0..80.0)
    };
    let busy = Group { active: 0.0..1e9, ..many(6, 3_000_000, Some(1.0)) };
    let start_up = Group { bytes: 300_000, pause: None, ..looping("operator", 60, 20.0..80.0) };
    for (what, groups, slow_etcd, story) in [
        ("a calm cluster", vec![], 0.0..0.0, "-"),
        ("a cluster that is always busy", vec![busy.clone()], 0.0..0.0, "-"),
        ("a controller that starts", vec![start_up], 0.0..0.0, "-"),
        ("a slow etcd", vec![], 20.0..80.0, "-"),
        ("a slow etcd under a busy cluster", vec![busy], 20.0..80.0, "-"),
        ("a slow etcd and many small lists", vec![many(100, 10_000, Some(0.0))], 20.0..80.0, "-"),
        ("a slow etcd and a loop", vec![looping("loop", 50, 20.0..80.0)], 20.0..80.0, "-, loop, -"),
        (
            "two loops",
            vec![looping("a", 75, 20.0..80.0), looping("b", 75, 20.0..80.0)],
            0.0..0.0,
            "-, a b, -",
        ),
        ("a loop from before the start", vec![looping("loop", 150, 0.0..80.0)], 0.0..0.0, "-, loop, -"),
        ("a loop on every node", vec![many(150, 3_000_000, Some(0.0))], 0.0..0.0, "-, *, -"),
    ] {
        for seed in 0..3 {
            let outcome = run(&Scene { slow_etcd: slow_etcd.clone(), ..scene(&groups) }, 130.0, seed);
            assert_eq!(outcome.story(), story, "{what}, seed {seed}");
        }
    }
}

#[test]
fn a_controller_that_starts_while_etcd_is_slow_is_not_kept_at_one_list() {
    let start_up = Group { bytes: 30_000, pause: Some(0.0), ..looping("operator", 60, 30.0..90.0) };
    let outcome = run(&Scene { slow_etcd: 20.0..90.0, ..scene(&[start_up]) }, 90.0, 0);
    assert!(outcome.lists_of("operator", 50.0..90.0).iter().all(|(_, took)| *took < 2.0));
}

#[test]
fn a_loop_in_the_control_plane_starves_nobody_after_an_outage() {
    let runaway = Group { role: Role::ControlPlane, ..looping("runaway", 150, 31.0..1e9) };
    let herd = Group { are_distinct: true, pause: None, ..looping("herd", 100, 31.0..1e9) };
    let outcome = run(&Scene { outage: 20.0..30.0, ..scene(&[runaway, herd]) }, 130.0, 0);
    assert_eq!((outcome.lists_of("herd", 0.0..75.0).len(), outcome.story().as_str()), (100, "-, *, runaway"));
}

#[test]
fn a_guard_that_is_off_names_the_loop_and_delays_nothing() {
    let outcome = run(&Scene { is_enabled: false, ..scene(&[looping("loop", 150, 20.0..80.0)]) }, 120.0, 0);
    assert_eq!(outcome.story(), "-, loop, -");
    assert!(outcome.slowdown(35.0..80.0, 0.5) > 30.0);
}

#[test]
fn after_an_outage_the_control_plane_goes_first_and_the_herd_is_no_later_than_without_the_guard() {
    for (are_distinct, cores, gateways) in [(false, 2.0, 1), (true, 2.0, 1), (true, 2.0, 3), (true, 8.0, 1)] {
        let herd = Group { are_distinct, pause: None, ..looping("herd", 200, 31.0..1e9) };
        let controllers =
            Group { role: Role::ControlPlane, pause: None, ..looping("controllers", 10, 31.5..1e9) };
        let scene = Scene { cores, gateways, outage: 20.0..30.0, ..scene(&[herd, controllers]) };
        let [guarded, unguarded] =
            [true, false].map(|is_enabled| run(&Scene { is_enabled, ..scene.clone() }, 80.0, 0));
        let last = |outcome: &Outcome, group| outcome.lists_of(group, 0.0..80.0).last().unwrap().0 - 31.0;
        assert_eq!((guarded.story().as_str(), guarded.lists_of("herd", 0.0..80.0).len()), ("-, *, -", 200));
        assert!(last(&guarded, "herd") <= 1.05 * last(&unguarded, "herd") + 0.3, "{cores} cores");
        assert!(last(&guarded, "controllers") < 0.5 * last(&unguarded, "controllers"), "{cores} cores");
        assert!(guarded.max_in_flight < 50 && unguarded.max_in_flight >= 200, "{}", guarded.max_in_flight);
    }
}

const STEP: f64 = 0.01;
const CALM_LATENCY: f64 = 0.004;
const BYTES_PER_CPU_SECOND: f64 = 30e6;
