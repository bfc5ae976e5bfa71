//! Turns a `Dial` into a kubeconfig, so that a real client can connect with the same settings.

use base64::prelude::*;

use super::Dial;
use crate::pki::pem;

impl Dial {
    pub fn kubeconfig(&self) -> String {
        let authorities: String = self.trusted.iter().map(|der| pem("CERTIFICATE", der)).collect();
        let mut user = serde_json::json!({});
        if let Some(credential) = &self.credential {
            user["client-certificate-data"] = BASE64_STANDARD.encode(credential.chain_pem()).into();
            user["client-key-data"] = BASE64_STANDARD.encode(credential.key.serialize_pem()).into();
        }
        if let Some(token) = &self.token {
            user["token"] = token.as_str().into();
        }
        let cluster = serde_json::json!({
            "server": format!("https://{}", self.address),
            "tls-server-name": self.server_name.unwrap_or(""),
            "certificate-authority-data": BASE64_STANDARD.encode(authorities),
        });
        let config = serde_json::json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        format!("{config:#}\n")
    }
}
