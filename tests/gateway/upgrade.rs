//! Tests upgrading a control plane to the next Kubernetes release while a fleet of clients runs.

use lab::control_plane::{Apiserver, ControlPlane};
use lab::fleet::{Fleet, Format, Harm, Plan};
use lab::scenario;

use crate::rig::gateway_for;

#[tokio::test]
#[ignore = "needs Kubernetes 1.33; scripts/test-releases runs it"]
async fn a_rolling_upgrade_from_1_33_to_1_34_ends_only_table_watches() {
    let mut plane = ControlPlane::prepare(3, &[]).await;
    plane.servers.iter_mut().for_each(|server| server.part = "kubernetes-1.33".into());
    plane.start_servers().await;
    let gateway = gateway_for(&plane).start().await;
    let mut plan = Plan::mixed();
    // 1.33 serves no watch-lists.
    plan.kinds.retain(|(_, format)| *format != Format::WatchList);
    let tables = 2 * plan
        .kinds
        .iter()
        .cycle()
        .take(plan.clients)
        .filter(|(_, format)| *format == Format::Table)
        .count();
    let mut fleet =
        Fleet::start(plan, gateway.admin_dial(), plane.servers.iter().map(Apiserver::client).collect()).await;

    plane.servers.iter_mut().for_each(|server| server.part = "kubernetes".into());
    scenario::roll(&mut plane.servers).await;
    fleet.reads(240).await;
    fleet.catch_up().await;
    assert_eq!(gateway.client().get("/version").await.ok()["minor"], "34");
    // A Table's columns may change with the release, so those watches end when the last old server goes.
    // Table watches of the quiet collection have no bookmarks to resume from, so their clients list again.
    let tally = fleet.tally();
    assert_eq!(
        tally.harm,
        Harm { ended_watches: tally.harm.ended_watches, relists: tally.harm.relists, ..Harm::default() }
    );
    assert!(tally.notes.iter().all(|note| note.starts_with("Table")), "{:#?}", tally.notes);
    assert!(
        tally.harm.relists <= tables / 2 && tally.harm.ended_watches <= tables + tally.harm.relists,
        "{:?}",
        tally.harm
    );
}
