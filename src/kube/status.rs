//! The `Status` object, in which a Kubernetes server reports a failure.

use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};

use super::version::ResourceVersion;
use super::{cbor, protobuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub code: StatusCode,
    pub message: String,
    /// How long the server asks the client to wait, from `details.retryAfterSeconds`.
    pub retry_after: Option<Duration>,
    /// Whether the reason is `NotFound` and `details.kind` is empty.
    pub is_bare_not_found: bool,
}

impl Status {
    pub fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), retry_after: None, is_bare_not_found: false }
    }

    /// Reads a `Status` in JSON, protobuf or CBOR.
    pub fn parse(body: &[u8]) -> Option<Self> {
        const TEXTS: [&[&str]; 3] = [&["message"], &["reason"], &["details", "kind"]];
        const RETRY_AFTER: &[&str] = &["details", "retryAfterSeconds"];
        let (code, retry_after, [message, reason, kind]): (_, _, [String; 3]) =
            if let Some(status) = protobuf::unwrap(body) {
                let text = |path: &[_]| {
                    String::from_utf8_lossy(protobuf::bytes_at(status, path).unwrap_or_default()).into()
                };
                let retry_after =
                    protobuf::bytes_at(status, &[5]).and_then(|details| protobuf::number_at(details, 5));
                (protobuf::number_at(status, 6)?, retry_after, [text(&[3]), text(&[4]), text(&[5, 3])])
            } else if let Some(status) = cbor::Object::parse(body) {
                (
                    status.number_at(&["code"])?,
                    status.number_at(RETRY_AFTER),
                    TEXTS.map(|path| status.text_at(path).unwrap_or_default().into()),
                )
            } else {
                // Only the first value is parsed, because in a watch event the event's own closing brace follows it.
                let status: Value = serde_json::Deserializer::from_slice(body).into_iter().next()?.ok()?;
                let at = |path: &[&str]| path.iter().fold(&status, |value, key| &value[key]);
                (
                    status["code"].as_u64()?,
                    at(RETRY_AFTER).as_u64(),
                    TEXTS.map(|path| at(path).as_str().unwrap_or_default().into()),
                )
            };
        let is_bare_not_found = reason == "NotFound" && kind.is_empty();
        Some(Self {
            code: StatusCode::from_u16(code.try_into().ok()?).ok()?,
            message,
            retry_after: retry_after.filter(|seconds| *seconds > 0).map(Duration::from_secs),
            is_bare_not_found,
        })
    }

    /// Returns the oldest version that the server could have served, which is 198 in the message
    /// `too old resource version: 1 (198)`.
    pub fn floor(&self) -> Option<ResourceVersion> {
        let (_, floor) = self.message.strip_prefix("too old resource version:")?.rsplit_once('(')?;
        ResourceVersion::parse(floor.strip_suffix(')')?.as_bytes())
    }

    /// Returns the user that an authorizer has refused, from a message like
    /// `pods "a" is forbidden: User "alice" cannot get ...`.
    pub fn forbidden_user(&self) -> Option<&str> {
        // An admission webhook's text follows a colon and could imitate this message, so it is not accepted.
        let (_, rest) =
            self.message.split_once(" is forbidden: User \"").filter(|(object, _)| !object.contains(": "))?;
        Some(rest.split_once("\" cannot ")?.0)
    }

    pub fn refuses_impersonation(&self) -> bool {
        self.forbidden_user().is_some() && self.message.contains("\" cannot impersonate resource \"")
    }

    /// Encodes the `Status` with its members in the apiserver's order, so that a 401 from the gateway reads
    /// the same as one from an apiserver.
    pub fn to_json(&self, retry_after_seconds: Option<u32>) -> String {
        let details = retry_after_seconds.map(|s| format!(r#""details":{{"retryAfterSeconds":{s}}},"#));
        format!(
            r#"{{"kind":"Status","apiVersion":"v1","metadata":{{}},"status":"Failure","message":{},"reason":"{}",{}"code":{}}}"#,
            json!(self.message),
            self.reason(),
            details.unwrap_or_default(),
            self.code.as_u16(),
        )
    }

    pub fn to_protobuf(&self) -> Vec<u8> {
        let fields = [
            protobuf::bytes(1, b""),
            protobuf::bytes(2, b"Failure"),
            protobuf::bytes(3, self.message.as_bytes()),
            protobuf::bytes(4, self.reason().as_bytes()),
            protobuf::number(6, self.code.as_u16().into()),
        ];
        protobuf::wrap(b"v1", b"Status", &fields.concat())
    }

    fn reason(&self) -> &'static str {
        match self.code.as_u16() {
            400 | 414 | 431 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            405 => "MethodNotAllowed",
            410 => "Expired",
            413 => "RequestEntityTooLarge",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "InternalError",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_text_in_both_encodings() {
        let status = Status::new(StatusCode::GONE, "a \"quoted\"\n\\ é");
        assert_eq!(Status::parse(status.to_json(None).as_bytes()).as_ref(), Some(&status));
        assert_eq!(
            Status::parse(status.to_json(Some(3)).as_bytes()).unwrap().retry_after,
            Some(Duration::from_secs(3))
        );
        assert_eq!(Status::parse(&status.to_protobuf()), Some(status));
    }

    #[test]
    fn a_410_names_the_floor_of_its_cache() {
        let floor = |message| Status::new(StatusCode::GONE, message).floor();
        assert_eq!(floor("too old resource version: 1 (198)"), Some(ResourceVersion(198)));
        assert_eq!(floor("The resourceVersion for the provided watch is too old."), None);
    }
}
