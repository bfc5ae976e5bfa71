//! One worker's side of the backends: its pools of connections, and its copy of the cluster's snapshot.

mod backend_handle;
mod dialer;
mod exchange;
mod failure;
mod http1;
mod http2;
mod in_flight;
mod lanes;
mod probed_slot;
mod tuning;
mod view;

pub use self::backend_handle::BackendHandle;
pub use self::exchange::{BackendResponse, ResponseBody};
pub use self::failure::Failure;
pub use self::http1::hold_permit_briefly;
pub use self::in_flight::InFlightGuard;
pub use self::lanes::{Outbound, Traffic};
pub use self::view::{ClusterView, CurrentView};
