//! The documents that the doctor reads from an apiserver, other than ordinary objects.

use serde::Deserialize;

use crate::kube::objects::ObjectMeta;

/// The body of `/version`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VersionInfo {
    pub git_version: String,
    pub minor: Option<String>,
    pub emulation_minor: Option<String>,
}

/// The body of `/.well-known/openid-configuration`.
#[derive(Deserialize)]
pub struct OpenIdConfiguration {
    pub issuer: String,
}

/// The body of `/openid/v1/jwks`.
#[derive(Deserialize)]
pub struct KeySet {
    pub keys: Vec<KeyReference>,
}

/// A key in a key set, or the header of a token that was signed with it.
#[derive(Deserialize)]
pub struct KeyReference {
    pub kid: String,
}

#[derive(Deserialize)]
pub struct TokenRequest {
    pub status: TokenRequestStatus,
}

#[derive(Deserialize)]
pub struct TokenRequestStatus {
    pub token: String,
}

/// One group in aggregated discovery. The core group has no name.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ApiGroupDiscovery {
    pub metadata: ObjectMeta,
    pub versions: Vec<ApiVersionDiscovery>,
}

#[derive(Deserialize)]
pub struct ApiVersionDiscovery {
    pub version: String,
    #[serde(default)]
    pub resources: Vec<ApiResourceDiscovery>,
}

#[derive(Deserialize)]
pub struct ApiResourceDiscovery {
    pub resource: String,
}
