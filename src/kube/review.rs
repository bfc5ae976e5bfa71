//! The SelfSubjectReview, with which an apiserver reports the user that it has authenticated a caller as.

use serde::Deserialize;

pub const PATH: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub const BODY: &str = r#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#;

#[derive(Debug, Deserialize)]
pub struct ReviewedUser {
    pub username: String,
    #[serde(default)]
    pub groups: Vec<String>,
}

#[derive(Deserialize)]
struct Review {
    status: ReviewStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReviewStatus {
    user_info: ReviewedUser,
}

/// Returns the user that a SelfSubjectReview response names, or `None` if the response is an error.
pub fn user_info(answer: &[u8]) -> Option<ReviewedUser> {
    serde_json::from_slice::<Review>(answer).ok().map(|review| review.status.user_info)
}
