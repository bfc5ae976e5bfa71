//! Twenty users list at a modest pace, first in a calm cluster and then while etcd is slow. The guard must hold nothing.

use std::time::Duration;

use lab::control_plane::{ControlPlane, FaultInjector, GrayFault};
use lab::overload::Loop;
use tokio::time::sleep;

use crate::front::{self, COLLECTION, Front, GROUP, Kind, OBJECT};

pub async fn run() -> Vec<String> {
    let mut plane = ControlPlane::prepare(2, &[]).await;
    let attach = |(index, server)| FaultInjector::attach(server, index, &plane.pki);
    let mut injectors: Vec<_> = plane.servers.iter_mut().enumerate().map(attach).collect();
    front::start_servers(&mut plane).await;
    let front = Front::start(Kind::Guarded(1), &plane, &plane.addresses()).await;
    let users =
        || (0..20).map(|index| front.dial(&plane, 0, plane.pki.user(&format!("user-{index}"), &[GROUP])));
    let _reads = Loop::start(users(), OBJECT, Duration::from_millis(500));
    let _lists = Loop::start(users(), &format!("{COLLECTION}?limit=100"), Duration::from_secs(1));

    println!("| etcd | Cheap requests' slowdown | The guard has held |\n|---|---|---|");
    let mut misses = Vec::new();
    for (state, delay) in [("As usual", 0), ("300 ms late", 300)] {
        injectors.iter_mut().for_each(|injector| injector.inject(GrayFault::EtcdIsLate(delay)));
        sleep(Duration::from_secs(20)).await;
        let guard = front.guards().await.remove(0);
        let held = if guard["episode"].is_null() { "Nothing".into() } else { guard["episode"].to_string() };
        println!("| {state} | {:.1} | {held} |", guard["slowdown"].as_f64().unwrap());
        misses.extend((held != "Nothing").then(|| format!("{state}: the guard has held lists")));
    }
    misses
}
