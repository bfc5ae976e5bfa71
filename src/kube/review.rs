//! The SelfSubjectReview, with which an apiserver says who it takes a caller for.

use serde_json::Value;

pub const PATH: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub const BODY: &str = r#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#;

/// The `username`, `uid`, `groups` and `extra` of an answer. `None` if the answer is an error.
pub fn user_info(answer: &[u8]) -> Option<Value> {
    let mut review: Value = serde_json::from_slice(answer).ok()?;
    Some(review.pointer_mut("/status/userInfo")?.take()).filter(|user| user["username"].is_string())
}
