//! Chooses a backend and a lane for one attempt at a call.

mod router;
mod sender;

pub use self::router::{PickConstraints, Router, is_eligible};
pub use self::sender::Sender;
