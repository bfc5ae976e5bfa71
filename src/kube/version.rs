//! The two kinds of version: an object's and a server's.

use std::fmt;

/// A `resourceVersion`. Versions of the same resource can be compared. Versions of different resources
/// cannot, because they may come from different etcd clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceVersion(pub u64);

impl ResourceVersion {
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

impl fmt::Display for ResourceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An apiserver's binary version and its emulated version. Two apiservers serve the same APIs only if both match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Release {
    binary: Minor,
    /// The value of `--emulated-version`, which `/version` shows from 1.33. Without the flag it equals `binary`.
    emulated: Minor,
}

/// A Kubernetes minor release, such as 1.34.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Minor(u8, u8);

impl Release {
    /// Reads the body of `/version`.
    pub fn from_version_info(body: &[u8]) -> Option<Self> {
        let info: serde_json::Value = serde_json::from_slice(body).ok()?;
        // Some distributions write "34+".
        let number = |key: &str| info[key].as_str()?.trim_end_matches('+').parse().ok();
        let minor = |major, minor| Some(Minor(number(major)?, number(minor)?));
        let binary = minor("major", "minor")?;
        Some(Self { binary, emulated: minor("emulationMajor", "emulationMinor").unwrap_or(binary) })
    }

    /// Whether this release gives certificate users the `credential-id` extra. No feature gate governs that.
    pub fn reports_credential_id(self) -> bool {
        self.binary >= Minor(1, 32)
    }

    /// Whether this release answers a list without a version from its watch cache. An earlier one reads from etcd.
    pub fn lists_consistently_from_cache(self) -> bool {
        self.emulated >= Minor(1, 31)
    }

    /// Whether this release reads a user's UID from a certificate. Its feature gate follows the emulated version.
    pub fn reads_certificate_uid(self) -> bool {
        self.emulated >= Minor(1, 33)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_positive_numbers_are_versions() {
        assert_eq!(ResourceVersion::parse(b"1907"), Some(ResourceVersion(1907)));
        for text in ["", "0", "007", "+7", "7a", "-1", "18446744073709551616"] {
            assert_eq!(ResourceVersion::parse(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn a_release_is_its_binary_and_what_that_emulates() {
        let release = |fields: &str| {
            Release::from_version_info(format!(r#"{{"major":"1",{fields}}}"#).as_bytes()).unwrap()
        };
        let emulating =
            |minor| release(&format!(r#""minor":"34","emulationMajor":"1","emulationMinor":"{minor}""#));
        assert_eq!(release(r#""minor":"34+""#), emulating(34));
        assert_ne!(emulating(33), emulating(34));
        assert_ne!(emulating(33), release(r#""minor":"33""#));
        assert!(emulating(32).reports_credential_id() && !emulating(32).reads_certificate_uid());
    }
}
