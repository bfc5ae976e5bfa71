//! The key under which other modules remember a backend.

use std::hash::Hash;

/// Never zero and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(pub u64);
