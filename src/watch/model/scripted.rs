//! Orders of inputs that the random cases reach too rarely to be relied on.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::history::{Change, Item};
use super::servers::{Health, Server, Servers, id};
use crate::config;
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Encoding, Event, Scope, Start};
use crate::watch::machine::{Action, AttemptError, Input, Machine, OpenFrom, WatchSpec};

#[test]
fn a_410_for_an_older_cursor_does_not_end_the_watch() {
    let now = Instant::now();
    let mut servers = Servers {
        all: [1, 11, 1].map(|floor| Server::new(floor, 12, now)),
        settings: config::Watches {
            failback: true,
            rebalance: false,
            refresh: false,
            refresh_rate: 200,
            resume_window: Duration::from_secs(10),
        },
        joins: 0,
        outages: 0,
        mark_end_of_initial_events: true,
        is_client_blocked: false,
        preference: 0,
    };
    servers.all[0].seen_health = Health::Stopping;
    servers.all[2].seen_health = Health::Dead;
    let spec = WatchSpec {
        backend: id(0),
        start: Start::After(ResourceVersion(10)),
        scope: Scope::Collection,
        is_of_events: false,
        is_built_in: true,
        unresumable: None,
        wants_bookmarks: true,
        adds_bookmarks: false,
        starts_on_bulk_lane: false,
        has_timeout: false,
        deadline: now + Duration::from_secs(1800),
        jitter: 0,
    };
    let mut machine = Machine::new(spec, &servers, now);
    let mut attempt_after = |input| {
        machine.step(input, &servers, now).into_iter().find_map(|action| match action {
            Action::Open(attempt) => Some((attempt.backend, attempt.from)),
            _ => None,
        })
    };
    let after = |version| Some((id(1), OpenFrom::After(ResourceVersion(version))));
    let frame = Item::Change(Change { kind: "ADDED", object: 0, version: 12 }).frame();
    let event = Event::parse(Encoding::Json, &frame).unwrap();
    let gone = || {
        Input::AttemptFailed(AttemptError::Status { code: StatusCode::GONE, retry_after: None, event: None })
    };

    assert_eq!(attempt_after(Input::ClusterChanged), after(10));
    assert_eq!(attempt_after(Input::Event { event, frame: &frame }), None);
    assert_eq!(attempt_after(Input::StreamBroken), None);
    assert_eq!(attempt_after(gone()), after(12));
    assert_eq!(attempt_after(gone()), None, "a 410 for the present cursor is final");
}
