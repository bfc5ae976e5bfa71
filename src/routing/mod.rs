//! Chooses a backend and a lane for one attempt at a call.

mod candidates;
mod impersonation_review;
mod router;
mod sender;

pub use self::candidates::is_eligible;
pub use self::router::{PickConstraints, Router};
pub use self::sender::Sender;
