//! The three kinds of caller.

use std::rc::Rc;

use super::token::TokenHash;
use super::user::User;

/// Who is behind one request.
#[derive(Clone, Debug)]
pub enum Caller {
    /// The gateway verified a certificate, and vouches for its holder.
    Certificate(Rc<User>),
    /// The apiserver has to verify the token. The gateway vouches for nothing.
    Token(TokenHash),
    Anonymous,
}

impl Caller {
    /// For the access log. Only the apiserver knows whose a token is.
    pub fn describe(&self) -> std::borrow::Cow<'_, str> {
        match self {
            Self::Certificate(user) => user.name(),
            Self::Token(_) => "(token)".into(),
            Self::Anonymous => "(anonymous)".into(),
        }
    }
}
