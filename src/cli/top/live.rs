//! Runs the live view: it owns the terminal, reads keys, and asks the gateway again and again.

use std::pin::pin;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::draw::draw;
use super::screen::{Effect, Screen};
use crate::admin::client::{AdminClient, Scope};
use crate::cli::outcome::Outcome;

pub async fn run(gateway: &AdminClient, scope: Scope, mut screen: Screen) -> Outcome {
    // This gateway's own figures come at once even if the API hangs, and a wrong address fails before the screen is taken.
    screen.top = Some(gateway.top(&screen.query, Scope::Local).await?);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut terminal = ratatui::try_init()?;
    let outcome = tokio::select! {
        outcome = keep_showing(&mut terminal, gateway, scope, screen) => outcome,
        _ = terminate.recv() => Ok(()),
    };
    ratatui::restore();
    outcome
}

async fn keep_showing(
    terminal: &mut DefaultTerminal,
    gateway: &AdminClient,
    scope: Scope,
    mut screen: Screen,
) -> Outcome {
    let (mut events, mut pause) = (read_events(), Duration::ZERO);
    // After a key, this gateway's figures are shown first, unless the others have just been quick to answer.
    let (mut next_scope, mut are_others_quick) = (scope, false);
    loop {
        let (query, asked_scope) = (screen.query.clone(), next_scope);
        let mut fetch = pin!(async move {
            tokio::time::sleep(pause).await;
            let asked = tokio::time::Instant::now();
            (gateway.top(&query, asked_scope).await, asked.elapsed())
        });
        let fetched = loop {
            terminal.draw(|frame| draw(frame, &screen))?;
            let event = tokio::select! {
                fetched = &mut fetch => break Some(fetched),
                event = events.recv() => event,
            };
            match event {
                None => return Ok(()),
                Some(Event::Key(key)) => match screen.press(key) {
                    Effect::Quit => return Ok(()),
                    Effect::Refetch => break None,
                    Effect::Redraw => {}
                },
                Some(_) => {}
            }
        };
        (pause, next_scope) = match fetched {
            None => (Duration::ZERO, if are_others_quick { scope } else { Scope::Local }),
            Some((Err(why), _)) => {
                screen.trouble = Some(why);
                (REFRESH, scope)
            }
            Some((Ok(top), took)) => {
                let has_peers = top.reach.as_ref().is_some_and(|reach| reach.gateways.len() > 1);
                (screen.top, screen.trouble) = (Some(top), None);
                are_others_quick = asked_scope == scope && took < REFRESH;
                match (asked_scope == scope, has_peers) {
                    (false, _) => (Duration::ZERO, scope),
                    (true, false) => (REFRESH, scope),
                    (true, true) => (SHARED_REFRESH, scope),
                }
            }
        };
    }
}

/// The thread ends with the process. The channel closes if the terminal does.
fn read_events() -> mpsc::Receiver<Event> {
    let (sender, events) = mpsc::channel(16);
    std::thread::spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {});
    events
}

const REFRESH: Duration = Duration::from_secs(1);
/// Each question to the other gateways costs the apiservers a few writes.
const SHARED_REFRESH: Duration = Duration::from_secs(2);
