//! Traffic rules and blocks: which a request falls under, and whether their limits let it through.

mod block_spec;
mod blocks;
mod grant;
mod limiter;
mod matching;
mod rules;

pub use self::block_spec::BlockSpec;
pub use self::blocks::{Block, Blocks};
pub use self::grant::{Grant, Listed};
pub use self::matching::{RequestAttributes, fits};
pub use self::rules::Policy;
