//! What stays the same for the whole of a client's watch.

use std::cell::OnceCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use http::{HeaderMap, header};

use super::watches::Watches;
use crate::auth::Caller;
use crate::downstream::Call;
use crate::kube::request_info::Resource;
use crate::kube::status::Status;
use crate::kube::version::Release;
use crate::kube::watch::{Encoding, Event, ObjectType, WatchRequest};
use crate::upstream::BackendHandle;

pub struct Watch {
    pub watches: Rc<Watches>,
    pub call: Call,
    pub request: WatchRequest,
    /// A hash of the first response's `Content-Type`, which a later stream has to match.
    pub content_type: u64,
    /// It is `None` for a stream that the gateway cannot take apart.
    pub encoding: Option<Encoding>,
    /// The release of the first backend.
    pub release: Option<Release>,
    /// A hash of the Priority and Fairness level that the first request was given.
    pub priority_level: u64,
    /// The `apiVersion` and `kind` for the bookmarks that the gateway writes, if the client wants bookmarks.
    pub object_type: OnceCell<ObjectType>,
}

impl Watch {
    pub fn resource(&self) -> Resource<'_> {
        self.call.info.resource().unwrap_or_default()
    }

    /// Tells users apart for the queues. A token counts as a user of its own.
    pub fn user_key(&self) -> u64 {
        match &self.call.caller {
            Caller::Certificate(user) => hash(user.name()),
            Caller::Token(token) => hash(token),
            Caller::Anonymous => hash(self.call.client.address.ip()),
        }
    }

    /// Whether a response carries the same kind of stream as the first one did.
    pub fn is_same_stream(&self, headers: &HeaderMap) -> bool {
        hash(headers.get(header::CONTENT_TYPE)) == self.content_type
            && !headers.contains_key(header::CONTENT_ENCODING)
            && !crate::kube::responses::is_aggregated(&self.call.info, headers)
    }

    pub fn parse<'a>(&self, frame: &'a [u8]) -> Option<Event<'a>> {
        Event::parse(self.encoding?, frame)
    }

    /// An apiserver names the type in every object, so only the first event is searched.
    pub fn learn_type(&self, event: &Event<'_>) {
        let is_needed = self.request.bookmarks && !self.request.table && self.object_type.get().is_none();
        if is_needed && let Some(object_type) = event.object_type() {
            self.object_type.get_or_init(|| object_type);
        }
    }

    /// Reads an `ERROR` event. The floor that a 410 names is noted for later choices.
    pub fn read_error(&self, event: &Event<'_>, from: &BackendHandle) -> Option<Status> {
        let status = event.status()?;
        if let Some(floor) = status.floor() {
            from.state().caches.of(&self.resource()).set_floor(floor);
        }
        Some(status)
    }

    /// Returns whether a block ends this watch, which then counts as that block's hit.
    pub fn is_blocked(&self) -> bool {
        let snapshot = self.watches.view.snapshot();
        // A token whose user is not known may be an administrator's.
        let Some(user) = self.call.account.principal().user().filter(|_| !snapshot.blocks.0.is_empty())
        else {
            return false;
        };
        snapshot.blocks.end_watch(
            &self.call.attributes(),
            user,
            user.role(&snapshot.config.callers.admin_groups),
        )
    }

    /// This has to be asked before every further request in the caller's name.
    pub fn is_caller_valid(&self) -> bool {
        self.call.client.is_still_valid(&self.call.caller, &self.watches.view.snapshot().pki)
    }
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With its `Rc`'s 16 bytes, the allocator's next size is 384.
    #[test]
    fn what_a_watch_keeps_fits_320_bytes() {
        assert!(size_of::<Watch>() <= 320 - 16, "{}", size_of::<Watch>());
    }
}
