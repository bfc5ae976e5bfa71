//! The two kinds of version: an object's and a server's.

use std::fmt;

/// A `resourceVersion`. Those of one resource can be compared; those of two cannot, because they may
/// come from different etcd clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u64);

impl Version {
    /// Reads a version that marks a point in history. `0` and the empty string mark none, and an
    /// aggregated server may use text of its own.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if !matches!(text.first(), Some(b'1'..=b'9')) {
            return None;
        }
        let append = |sum: u64, digit: &u8| {
            digit.is_ascii_digit().then_some(())?;
            sum.checked_mul(10)?.checked_add(u64::from(digit - b'0'))
        };
        text.iter().try_fold(0, append).map(Self)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A Kubernetes minor release, such as 1.34.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    pub major: u16,
    pub minor: u16,
}

impl Release {
    /// Reads the body of `/version`.
    pub fn from_version_info(body: &[u8]) -> Option<Self> {
        let info: serde_json::Value = serde_json::from_slice(body).ok()?;
        // Some distributions write "34+".
        let number = |key: &str| info[key].as_str()?.trim_end_matches('+').parse().ok();
        Some(Self { major: number("major")?, minor: number("minor")? })
    }

    /// Whether this release gives certificate users the `credential-id` extra.
    pub fn reports_credential_id(self) -> bool {
        self >= Self { major: 1, minor: 32 }
    }

    /// Whether this release reads a user's UID from a certificate.
    pub fn reads_certificate_uid(self) -> bool {
        self >= Self { major: 1, minor: 33 }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_positive_numbers_are_versions() {
        assert_eq!(Version::parse(b"1907"), Some(Version(1907)));
        for text in ["", "0", "007", "+7", "7a", "-1", "18446744073709551616"] {
            assert_eq!(Version::parse(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn a_vendor_suffix_does_not_hide_the_release() {
        let release = Release::from_version_info(br#"{"major":"1","minor":"31+"}"#);
        assert_eq!(release, Some(Release { major: 1, minor: 31 }));
    }
}
