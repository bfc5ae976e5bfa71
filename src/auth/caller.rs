//! The three kinds of caller.

use std::rc::Rc;

use super::token::TokenHash;
use super::user::User;

/// The sender of one request.
#[derive(Clone, Debug)]
pub enum Caller {
    /// The gateway verified a certificate, and vouches for its holder.
    Certificate(Rc<User>),
    /// The apiserver has to verify the token. The gateway vouches for nothing.
    Token(TokenHash),
    Anonymous,
}
