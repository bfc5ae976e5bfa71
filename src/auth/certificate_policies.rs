//! Checks certificate policies (RFC 5280, 6.1) as Go 1.24 and later do when the verifier requests no particular policy.
//!
//! Policies invalidate a path in only two cases: a CA requires an explicit policy and none is valid along the whole
//! path, or a CA maps the "any" policy. So this code does not build the RFC's policy tree. It keeps only the set of
//! policies that the tree expects in the next certificate.

use std::collections::HashSet;

use x509_parser::certificate::X509Certificate;
use x509_parser::der_parser::asn1_rs::{Oid, oid};
use x509_parser::extensions::{ParsedExtension, PolicyMapping};

/// The policy extensions of one certificate. Each number says how many certificates may follow this one, towards the
/// leaf, before the constraint applies.
#[derive(Default)]
struct Statement<'a> {
    policies: HashSet<Oid<'a>>,
    mappings: &'a [PolicyMapping<'a>],
    require_explicit: Option<u32>,
    inhibit_mapping: Option<u32>,
    inhibit_any: Option<u32>,
}

/// Returns whether the policies allow `path`, which has the leaf first and the root last. The root's own policies are
/// ignored.
pub fn permit(path: &[&X509Certificate<'_>]) -> bool {
    let [mut until_explicit, mut until_no_mapping, mut until_no_any] = [u32::MAX; 3];
    // This becomes `None` once a certificate on the path has no policies.
    let mut expected = Some(HashSet::from([ANY_POLICY]));
    for (height, certificate) in path.iter().enumerate().rev().skip(1) {
        let (statement, is_leaf) = (Statement::of(certificate), height == 0);
        let is_self_issued = !is_leaf && certificate.issuer().as_raw() == certificate.subject().as_raw();
        expected = expected
            .filter(|_| !statement.policies.is_empty())
            .map(|expected| statement.valid_policies(expected, until_no_any > 0 || is_self_issued));
        if is_leaf {
            let needs_policy = until_explicit <= 1 || statement.require_explicit == Some(0);
            return !needs_policy || expected.is_some_and(|valid| !valid.is_empty());
        }
        if let Some(valid) = &mut expected {
            if until_no_mapping > 0 && statement.maps_any_policy() {
                return false;
            }
            statement.apply_mappings(valid, until_no_mapping > 0);
        }
        for (counter, own) in [
            (&mut until_explicit, statement.require_explicit),
            (&mut until_no_mapping, statement.inhibit_mapping),
            (&mut until_no_any, statement.inhibit_any),
        ] {
            if !is_self_issued {
                *counter = counter.saturating_sub(1);
            }
            *counter = own.map_or(*counter, |own| own.min(*counter));
        }
    }
    true
}

impl<'a> Statement<'a> {
    fn of(certificate: &'a X509Certificate<'_>) -> Self {
        let mut statement = Self::default();
        for extension in certificate.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::CertificatePolicies(policies) => {
                    statement.policies = policies.iter().map(|policy| policy.policy_id.clone()).collect();
                }
                ParsedExtension::PolicyMappings(mappings) => statement.mappings = &mappings.mappings,
                ParsedExtension::PolicyConstraints(constraints) => {
                    statement.require_explicit = constraints.require_explicit_policy;
                    statement.inhibit_mapping = constraints.inhibit_policy_mapping;
                }
                ParsedExtension::InhibitAnyPolicy(inhibit) => {
                    statement.inhibit_any = Some(inhibit.skip_certs)
                }
                _ => {}
            }
        }
        statement
    }

    fn valid_policies(&self, expected: HashSet<Oid<'a>>, any_counts: bool) -> HashSet<Oid<'a>> {
        let is_expected = |policy: &&Oid<'a>| expected.contains(*policy) || expected.contains(&ANY_POLICY);
        let mut valid: HashSet<_> = self
            .policies
            .iter()
            .filter(|policy| **policy != ANY_POLICY)
            .filter(is_expected)
            .cloned()
            .collect();
        if any_counts && self.policies.contains(&ANY_POLICY) {
            valid.extend(expected);
        }
        valid
    }

    fn maps_any_policy(&self) -> bool {
        let mut ends =
            self.mappings.iter().flat_map(|map| [&map.issuer_domain_policy, &map.subject_domain_policy]);
        ends.any(|policy| *policy == ANY_POLICY)
    }

    /// Replaces each mapped policy with the policy that it maps to, or just removes it if mapping is not allowed.
    fn apply_mappings(&self, valid: &mut HashSet<Oid<'a>>, is_allowed: bool) {
        let applies = |map: &&PolicyMapping<'_>| {
            valid.contains(&map.issuer_domain_policy) || valid.contains(&ANY_POLICY)
        };
        let applied: Vec<_> = self.mappings.iter().filter(applies).collect();
        for map in &applied {
            valid.remove(&map.issuer_domain_policy);
        }
        if is_allowed {
            valid.extend(applied.iter().map(|map| map.subject_domain_policy.clone()));
        }
    }
}

const ANY_POLICY: Oid<'static> = oid!(2.5.29.32.0);
