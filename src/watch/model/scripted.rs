//! Orders of inputs that the random cases reach too rarely to be relied on.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;

use super::history::{Change, Item, Subject};
use super::servers::{Health, Server, Servers, id};
use crate::kube::version::ResourceVersion;
use crate::kube::watch::{Encoding, Event, Scope, Start};
use crate::watch::machine::{Action, AttemptError, Finish, FirstItem, Input, Machine, OpenFrom, WatchSpec};

#[test]
fn a_410_for_an_older_cursor_does_not_end_the_watch() {
    let (added, expired) =
        (Item::Change(Change { kind: "ADDED", object: 0, version: 12 }).frame(), Item::Error(410).frame());
    let gone = || {
        Input::AttemptFailed(AttemptError::Status { code: StatusCode::GONE, retry_after: None, event: None })
    };
    // The 410 comes as the attempt's answer, or on the stream once the watch has switched to it.
    for refusal in [vec![gone()], vec![Input::AttemptOpened(FirstItem::Silence), event(&expired)]] {
        let inputs = [Input::ClusterChanged, event(&added), Input::StreamBroken]
            .into_iter()
            .chain(refusal)
            .chain([gone(), gone()]);
        assert_eq!(
            attempts(Health::Stopping, inputs, Duration::ZERO),
            [10, 12, 12].map(|version| OpenFrom::After(ResourceVersion(version)))
        );
    }
}

#[test]
fn backends_whose_410s_come_late_are_not_asked_for_ever() {
    let expired = Item::Error(410).frame();
    let rounds = (0..20).flat_map(|_| [Input::AttemptOpened(FirstItem::Silence), event(&expired)]);
    let inputs = [Input::StreamBroken].into_iter().chain(rounds);
    assert_eq!(attempts(Health::Stopping, inputs, Duration::from_secs(3)).len(), 8);
}

#[test]
fn a_rebalance_honours_retry_after() {
    for (interval, expected) in [(1, 1), (20, 2)] {
        let retry_after = Some(Duration::from_secs(10));
        let busy = AttemptError::Status { code: StatusCode::TOO_MANY_REQUESTS, retry_after, event: None };
        let inputs = [Input::Rebalance, Input::AttemptFailed(busy), Input::Rebalance].into_iter();
        assert_eq!(attempts(Health::Up, inputs, Duration::from_secs(interval)).len(), expected);
    }
}

#[test]
fn a_drain_ends_a_moved_watch_cleanly_only_once_its_batch_has_been_replayed() {
    let deleted = Item::Change(Change { kind: "DELETED", object: 0, version: 12 }).frame();
    for is_replayed in [false, true] {
        let inputs = [event(&deleted), Input::StreamBroken, Input::AttemptOpened(FirstItem::Silence)]
            .into_iter()
            .chain(is_replayed.then(|| event(&deleted)))
            .chain([Input::GatewayDraining(Instant::now()), Input::Alarm, Input::Alarm, Input::Alarm]);
        let finish = play(Subject::Events, Health::Up, inputs, Duration::from_secs(1))
            .into_iter()
            .find_map(|action| if let Action::End(ending) = action { Some(ending.finish) } else { None });
        assert_eq!(matches!(finish.unwrap(), Finish::Clean { .. }), is_replayed);
    }
}

fn event(frame: &Bytes) -> Input<'_> {
    Input::Event { event: Event::parse(Encoding::Json, frame).unwrap(), frame }
}

/// Returns where each attempt of a watch of a collection starts.
fn attempts<'a>(own: Health, inputs: impl Iterator<Item = Input<'a>>, interval: Duration) -> Vec<OpenFrom> {
    play(Subject::Collection, own, inputs, interval)
        .into_iter()
        .take_while(|action| !matches!(action, Action::End(_)))
        .filter_map(|action| if let Action::Open(attempt) = action { Some(attempt.from) } else { None })
        .collect()
}

/// Returns the actions of a watch at version 10 whose backend has the health `own`, while two others are in use. The
/// inputs come `interval` apart.
fn play<'a>(
    subject: Subject,
    own: Health,
    inputs: impl Iterator<Item = Input<'a>>,
    interval: Duration,
) -> Vec<Action> {
    let now = Instant::now();
    let mut servers = Servers::new([1, 11, 11].map(|floor| Server::new(floor, 12, now)));
    servers.settings.refresh = false;
    servers.all[0].seen_health = own;
    let spec = WatchSpec {
        backend: id(0),
        start: Start::After(ResourceVersion(10)),
        scope: Scope::Collection,
        is_of_events: subject == Subject::Events,
        is_built_in: true,
        unresumable: None,
        wants_bookmarks: true,
        adds_bookmarks: false,
        has_shared_events: false,
        starts_on_bulk_lane: false,
        has_timeout: false,
        deadline: now + Duration::from_secs(1800),
        jitter: 0,
    };
    let mut machine = Machine::new(spec, &servers, now);
    inputs.zip(0..).flat_map(|(input, turn)| machine.step(input, &servers, now + interval * turn)).collect()
}
