//! Reads a user's name, groups and UID out of a certificate's subject.

use http::HeaderValue;
use x509_parser::der_parser::asn1_rs::{Any, Oid, Tag, oid};
use x509_parser::x509::X509Name;

use super::rejection::Rejection;

/// The identity that a subject claims. It must not be trusted until the certificate has been verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub name: HeaderValue,
    pub groups: Vec<HeaderValue>,
    pub uid: Option<HeaderValue>,
}

impl Subject {
    /// As in Go, the last CN wins and every O is a group, however they are packed into RDNs.
    pub fn parse(subject: &X509Name<'_>) -> Result<Self, Rejection> {
        const UID: Oid<'static> = oid!(1.3.6.1.4.1.57683.2);
        let name = subject.iter_common_name().last().ok_or(Rejection::NoName)?;
        let name = header_value(name.attr_value())?;
        if name.is_empty() {
            return Err(Rejection::NoName);
        }
        let groups = subject
            .iter_organization()
            .map(|group| header_value(group.attr_value()))
            .collect::<Result<_, _>>()?;
        let mut uids = subject.iter_by_oid(&UID).map(|uid| header_value(uid.attr_value()));
        match (uids.next().transpose()?, uids.next()) {
            (Some(uid), second) if uid.is_empty() || second.is_some() => Err(Rejection::UnsafeSubject),
            (uid, _) => Ok(Self { name, groups, uid }),
        }
    }
}

/// Converts an attribute to a header value, and refuses text that a header would not carry unchanged. For example,
/// HTTP/1.1 would turn `system:masters ` into `system:masters`.
fn header_value(attribute: &Any<'_>) -> Result<HeaderValue, Rejection> {
    let text = match attribute.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::NumericString => {
            String::from_utf8(attribute.data.to_vec()).ok()
        }
        Tag::TeletexString => Some(attribute.data.iter().copied().map(char::from).collect()),
        Tag::BmpString => match attribute.data.as_chunks() {
            (units, []) => {
                units.iter().map(|unit| char::from_u32(u16::from_be_bytes(*unit).into())).collect()
            }
            _ => None,
        },
        _ => None,
    };
    text.filter(|text| text.trim_matches(' ') == text && !text.contains(|c: char| c.is_ascii_control()))
        .and_then(|text| HeaderValue::from_bytes(text.as_bytes()).ok())
        .ok_or(Rejection::UnsafeSubject)
}

#[cfg(test)]
mod tests {
    use x509_parser::prelude::FromDer;

    use super::*;

    const CN: &[u8] = &[0x55, 4, 3];
    const O: &[u8] = &[0x55, 4, 10];
    const UID: &[u8] = &[0x2b, 6, 1, 4, 1, 0x83, 0xc2, 0x53, 2];

    fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
        [&[tag, contents.len() as u8], contents].concat()
    }

    /// Each inner slice is one RDN.
    fn user(rdns: &[&[(&[u8], &str)]]) -> Result<Subject, Rejection> {
        let attribute =
            |(oid, text): &(&[u8], &str)| der(0x30, &[der(6, oid), der(12, text.as_bytes())].concat());
        let rdns = rdns.iter().flat_map(|rdn| der(0x31, &rdn.iter().flat_map(attribute).collect::<Vec<_>>()));
        Subject::parse(&X509Name::from_der(&der(0x30, &rdns.collect::<Vec<_>>())).unwrap().1)
    }

    #[test]
    fn the_last_name_wins_and_no_group_is_lost() {
        let user =
            user(&[&[(CN, "a")], &[(O, "x, y"), (O, "é")], &[(O, "z"), (CN, "b")], &[(UID, "7")]]).unwrap();
        assert_eq!(user.name, "b");
        assert_eq!(user.groups, ["x, y".as_bytes(), "é".as_bytes(), b"z"]);
        assert_eq!(user.uid.unwrap(), "7");
    }

    #[test]
    fn a_subject_without_a_name_is_nobody() {
        assert_eq!(user(&[&[(O, "x")]]), Err(Rejection::NoName));
        assert_eq!(user(&[&[(CN, "a")], &[(CN, "")]]), Err(Rejection::NoName));
    }

    #[test]
    fn text_that_a_header_would_change_is_refused() {
        for text in ["system:masters ", " system:masters", "a\tb", "a\r\nx-remote-group: b", "a\0"] {
            assert_eq!(user(&[&[(CN, "a")], &[(O, text)]]), Err(Rejection::UnsafeSubject), "{text:?}");
            assert_eq!(user(&[&[(CN, text)]]), Err(Rejection::UnsafeSubject), "{text:?}");
        }
        assert_eq!(user(&[&[(CN, "a")], &[(UID, "1")], &[(UID, "2")]]), Err(Rejection::UnsafeSubject));
    }
}
