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

impl Caller {
    /// Returns the caller's name for the access log. A token gets a placeholder, because only the apiserver knows which
    /// user it belongs to.
    pub fn describe(&self) -> std::borrow::Cow<'_, str> {
        match self {
            Self::Certificate(user) => user.name(),
            Self::Token(_) => "(token)".into(),
            Self::Anonymous => "(anonymous)".into(),
        }
    }
}
