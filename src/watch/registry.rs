//! How a worker reaches its watches.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slab::Slab;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::balance::BackendId;

#[derive(Default)]
pub struct Registry {
    boxes: Rc<RefCell<Slab<Mailbox>>>,
    /// Set once the gateway is draining.
    ending: Cell<bool>,
    /// Where the search for watches to move goes on, so that one that cannot move blocks no other.
    hand: Cell<usize>,
    /// Rung with each new roster.
    pub changed: Notify,
}

struct Mailbox {
    backend: BackendId,
    mail: Option<Mail>,
    waker: Option<Waker>,
}

/// Any mail at all makes a watch look at the roster again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mail {
    pub rebalance: bool,
    pub end_at: Option<Instant>,
}

/// One watch's entry, removed on drop.
pub struct Registration {
    boxes: Rc<RefCell<Slab<Mailbox>>>,
    key: usize,
}

impl Registry {
    /// The first mail is there already, for whatever happened while the watch was being opened.
    pub fn register(&self, backend: BackendId) -> Registration {
        let mail = Mail { rebalance: false, end_at: self.ending.get().then(Instant::now) };
        let key = self.boxes.borrow_mut().insert(Mailbox { backend, mail: Some(mail), waker: None });
        Registration { boxes: self.boxes.clone(), key }
    }

    /// Has the watches on some backends look at the roster again.
    pub fn nudge(&self, is_concerned: impl Fn(BackendId) -> bool) {
        let mut boxes = self.boxes.borrow_mut();
        boxes
            .iter_mut()
            .filter(|(_, mailbox)| is_concerned(mailbox.backend))
            .for_each(|(_, mailbox)| mailbox.post(|_| {}));
        self.changed.notify_waiters();
    }

    /// Spaces the ends evenly, so that the clients do not all come back at once. A few need less time.
    pub fn end_all(&self, now: Instant, period: Duration) {
        self.ending.set(true);
        let mut boxes = self.boxes.borrow_mut();
        let gap = (period / boxes.len().max(1) as u32).min(MAX_GAP);
        for (place, (_, mailbox)) in (1..).zip(boxes.iter_mut()) {
            mailbox.post(|mail| mail.end_at = Some(now + gap * place));
        }
        self.changed.notify_waiters();
    }

    pub fn is_ending(&self) -> bool {
        self.ending.get()
    }

    pub async fn until_ending(&self) {
        while !self.is_ending() {
            self.changed.notified().await;
        }
    }

    pub fn len(&self) -> usize {
        self.boxes.borrow().len()
    }

    /// Asks up to `count` watches, of `backend` or of any, to see whether they belong elsewhere.
    pub fn ask_to_move(&self, backend: Option<BackendId>, mut count: usize) {
        let mut boxes = self.boxes.borrow_mut();
        for _ in 0..boxes.capacity() {
            if count == 0 {
                break;
            }
            self.hand.set((self.hand.get() + 1) % boxes.capacity());
            if let Some(mailbox) =
                boxes.get_mut(self.hand.get()).filter(|m| backend.is_none_or(|b| b == m.backend))
            {
                mailbox.post(|mail| mail.rebalance = true);
                count -= 1;
            }
        }
    }
}

impl Mailbox {
    fn post(&mut self, write: impl FnOnce(&mut Mail)) {
        write(self.mail.get_or_insert_default());
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

impl Registration {
    /// Must always be called from the same task.
    pub fn poll_mail(&self, cx: &mut Context<'_>) -> Poll<Mail> {
        let mailbox = &mut self.boxes.borrow_mut()[self.key];
        mailbox.waker.get_or_insert_with(|| cx.waker().clone());
        mailbox.mail.take().map_or(Poll::Pending, Poll::Ready)
    }

    /// Mail is left too, for whatever happened during the move.
    pub fn moved_to(&self, backend: BackendId) {
        let mailbox = &mut self.boxes.borrow_mut()[self.key];
        mailbox.backend = backend;
        mailbox.post(|mail| mail.rebalance = false);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.boxes.borrow_mut().remove(self.key);
    }
}

const MAX_GAP: Duration = Duration::from_millis(250);
