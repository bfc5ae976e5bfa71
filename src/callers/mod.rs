//! Who is calling, and what each caller costs the apiservers.
//!
//! Each worker adds its requests to a `Tally` of its own. The `Ledger` collects the tallies, keeps them in periods that
//! grow coarser with age, and answers a `CallerQuery` with a `CallerReport`.

mod account;
mod deprecations;
mod ledger;
mod meter;
mod period;
mod principal;
pub mod report;
mod tally;
mod usage;
mod user;

pub use self::account::{Account, Accounts};
pub use self::ledger::{Ledger, MAX_HISTORY};
pub use self::meter::{Meter, Work};
pub use self::principal::{Lookup, LookupFailure, TokenDirectory};
pub use self::tally::{Operation, Tally};
pub use self::usage::Usage;
pub use self::user::{ADMIN_GROUPS, NODE_PREFIX, Role, UserInfo};
