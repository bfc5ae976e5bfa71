//! What happens to apiservers, and what 60 clients, a controller-manager and a scheduler notice of it.
//!
//! Harm is counted at the clients, and load at the apiservers. The clients use every watch format over
//! both protocols.

use std::time::Duration;

use lab::control_plane::Components;
use lab::fleet::{Fleet, Plan};
use lab::gateway::Gateway;
use lab::scenario::{self, Scenario, Stage};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::sleep;

use crate::rig::gateway_for;

struct Scene {
    fleet: Fleet,
    components: Components,
    gateway: Gateway,
    stage: Stage,
    _turn: SemaphorePermit<'static>,
}

/// Each scene keeps a core busy. With more of them on two cores, reads would time out for lack of CPU.
static TURNS: Semaphore = Semaphore::const_new(2);

impl Scene {
    async fn set(scenario: Scenario, flags: &[&str]) -> Self {
        let turn = TURNS.acquire().await.unwrap();
        let stage = Stage::set(scenario).await;
        let gateway = gateway_for(&stage.plane).args(flags).start().await;
        let components = Components::start(&stage.plane, gateway.address()).await;
        let fleet = stage.fleet(Plan::mixed(), gateway.admin_dial()).await;

        assert!(
            stage.plane.watches("/quiet/").iter().all(|count| *count > 0.0),
            "a server has nothing to lose"
        );
        fleet.reads(240).await;
        Self { fleet, components, gateway, stage, _turn: turn }
    }

    async fn assert_nobody_noticed(&mut self) {
        self.fleet.reads(240).await;
        self.fleet.assert_unharmed().await;
        self.components.assert_still_leading(&self.stage.plane.direct()).await;
    }
}

#[tokio::test]
async fn a_rolling_restart_goes_unnoticed_and_leaves_reads_and_watches_even() {
    let mut scene = Scene::set(Scenario::RollingRestart, &[]).await;
    // The controller-manager's watches of policy all stay on its connection's home, so the start is a little uneven.
    let before = scene.stage.plane.watches("");
    scene.stage.play().await;
    sleep(Duration::from_secs(10)).await;
    let reads = scenario::sample_reads(&scene.stage.plane, &scene.fleet).await;
    assert!(lab::skew(&reads) <= 0.10, "{reads:?}");
    sleep(Duration::from_secs(10)).await;
    let watches = scene.stage.plane.watches("");
    assert!(
        lab::skew(&watches) <= (lab::skew(&before) + 0.03).clamp(0.15, 0.25),
        "{before:?}, then {watches:?}"
    );
    scene.assert_nobody_noticed().await;
}

#[tokio::test]
async fn a_rolling_restart_goes_unnoticed_by_watchers_of_a_custom_resource() {
    let mut scene = Scene::set(Scenario::RollingRestartWithCustomResource, &[]).await;
    scene.stage.play().await;
    scene.assert_nobody_noticed().await;
}

#[tokio::test]
async fn rebalancing_refills_a_restarted_server() {
    let mut scene = Scene::set(Scenario::OneRestart, &["--rebalance-watches"]).await;
    scene.stage.play().await;
    sleep(Duration::from_secs(30)).await;
    let watches = scene.stage.plane.watches("");
    assert!(lab::skew(&watches) <= 0.15, "{watches:?}");
    scene.assert_nobody_noticed().await;
}

#[tokio::test]
async fn a_kill_goes_unnoticed() {
    let mut scene = Scene::set(Scenario::Kill, &[]).await;
    scene.stage.play().await;
    scene.assert_nobody_noticed().await;
}

#[tokio::test]
async fn a_sigterm_goes_unnoticed_and_is_not_held_up_by_watches() {
    let mut scene = Scene::set(Scenario::Terminate, &[]).await;
    let exit = scene.stage.play().await.unwrap();
    assert!(exit < Duration::from_secs(50), "it waited out its minute for open watches");
    scene.assert_nobody_noticed().await;
}

#[tokio::test]
async fn a_freeze_goes_unnoticed_and_the_server_comes_back() {
    a_fault_that_heals(Scenario::Freeze).await;
}

#[tokio::test]
async fn a_cut_from_etcd_goes_unnoticed_and_the_server_comes_back() {
    a_fault_that_heals(Scenario::EtcdCut).await;
}

async fn a_fault_that_heals(scenario: Scenario) {
    let mut scene = Scene::set(scenario, &[]).await;
    scene.stage.play().await;
    scene.gateway.until_usable(2).await;
    scene.assert_nobody_noticed().await;
    scene.stage.heal();
    scene.gateway.until_usable(3).await;
    scene.assert_nobody_noticed().await;
}

#[tokio::test]
async fn a_takeover_goes_unnoticed_but_for_watches_being_renewed() {
    let mut scene = Scene::set(Scenario::OneRestart, &[]).await;
    // A quiet watch from before this restart could not be renewed on the restarted server.
    scene.stage.play().await;
    let successor = scene.gateway.launch.clone().args(&["--takeover"]).listening().await;
    assert!(scene.gateway.process.exit().await.success());
    scene.fleet.reads(240).await;
    scene.fleet.catch_up().await;
    let tally = scene.fleet.tally();
    assert_eq!(
        tally.harm,
        lab::fleet::Harm { ended_watches: 120, ..Default::default() },
        "{:#?}",
        tally.notes
    );
    assert_eq!(successor.page("/readyz").await.0, 200);
    scene.components.assert_still_leading(&scene.stage.plane.direct()).await;
}
