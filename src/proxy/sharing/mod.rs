//! Answers identical lists, and identical watch-lists' initial events, from one fetch. Nothing is cached.
//!
//! `key` says which requests are identical. `herd` decides who waits and who fetches, takes `now` and does no I/O, and
//! `registry` puts the herds where all workers can reach them. `fetch` reads a response into a `snapshot`, whose bytes can
//! be had only with the caller's own `authorization`. `sharer` takes one request through those steps.

mod authorization;
mod fetch;
mod herd;
mod key;
mod registry;
mod shareable;
mod sharer;
mod snapshot;
mod stored_resources;

pub use self::registry::Herds;
pub use self::sharer::Sharer;
