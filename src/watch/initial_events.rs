//! Follows a watch's initial events, which cost an apiserver as much as a list, until they are over.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::kube::watch::Start;

pub struct InitialEvents {
    pub bytes: u64,
    pub last_data: Instant,
    /// Only a watch-list is sure to mark their end. For another watch, a silence is taken as the end, and so is `deadline`.
    silence: Option<Pin<Box<Sleep>>>,
    deadline: Instant,
}

impl InitialEvents {
    pub fn new(start: Start, now: Instant) -> Box<Self> {
        let silence = (start != Start::WatchList).then(|| Box::pin(sleep_until(now + SILENCE)));
        Box::new(Self { bytes: 0, last_data: now, silence, deadline: now + MAX_UNMARKED_TIME })
    }

    pub fn add(&mut self, bytes: usize, now: Instant) {
        self.bytes += bytes as u64;
        self.last_data = now;
    }

    pub fn poll_silent(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(timer) = &mut self.silence else { return false };
        let end = self.deadline.min(self.last_data + SILENCE);
        if timer.deadline() != end {
            timer.as_mut().reset(end);
        }
        timer.as_mut().poll(cx).is_ready()
    }
}

const SILENCE: Duration = Duration::from_millis(300);
const MAX_UNMARKED_TIME: Duration = Duration::from_secs(10);
