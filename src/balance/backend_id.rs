//! The key under which other modules remember a backend.

use std::hash::Hash;

/// A backend's id. It is never zero and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(pub u64);
