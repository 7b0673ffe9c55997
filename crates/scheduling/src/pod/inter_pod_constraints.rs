//! All the constraints of one pod that involve other pods.

use berth_api::node::Labels;
use k8s_openapi::api::core::v1 as core;

use super::{host_port::HostPort, pod_term::PodTerm, spread_constraint::SpreadConstraint};
use crate::parse_error::{PodError, UnsupportedField};

/// The limit on the terms in one list of pod affinity, anti-affinity or spread. Planning is quadratic in their number.
const MAX_TERMS: usize = 64;

/// Parses the first [`MAX_TERMS`] of `specified`. Invalid and excess terms are dropped and recorded in `unsupported`.
fn parse_terms<S, T>(
    specified: impl Iterator<Item = S>,
    parse: impl Fn(S) -> Result<T, PodError>,
    unsupported: &mut UnsupportedField,
) -> Vec<T> {
    let mut specified = specified.map(parse);
    let description = "an unknown value in podAffinity, podAntiAffinity or topologySpreadConstraints";
    let terms = specified.by_ref().take(MAX_TERMS).filter_map(|term| unsupported.record(description, term)).collect();
    let description = "more than 64 terms in podAffinity, podAntiAffinity or topologySpreadConstraints";
    unsupported.record_if(specified.next().is_some(), description);
    terms
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct InterPodConstraints {
    pub affinity: Vec<PodTerm>,
    pub anti_affinity: Vec<PodTerm>,
    /// The preferred terms with their weights, which are negated for anti-affinity.
    pub preferences: Vec<(i32, PodTerm)>,
    pub spreads: Vec<SpreadConstraint>,
    pub ports: Vec<HostPort>,
}

impl InterPodConstraints {
    pub fn new(namespace: &str, labels: &Labels, spec: &core::PodSpec, unsupported: &mut UnsupportedField) -> Self {
        let parse_term = |specified: &core::PodAffinityTerm| PodTerm::new(specified, namespace, labels);
        let pod_affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref());
        let pod_anti_affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
        let mut parse_required =
            |terms: Option<&Vec<_>>| parse_terms(terms.into_iter().flatten(), parse_term, unsupported);
        let preferred = [
            (
                1,
                pod_affinity.and_then(|pod_affinity| {
                    pod_affinity.preferred_during_scheduling_ignored_during_execution.as_ref()
                }),
            ),
            (
                -1,
                pod_anti_affinity.and_then(|pod_anti_affinity| {
                    pod_anti_affinity.preferred_during_scheduling_ignored_during_execution.as_ref()
                }),
            ),
        ];
        let weighted =
            preferred.into_iter().flat_map(|(sign, terms)| terms.into_iter().flatten().map(move |it| (sign, it)));
        let spreads = spec.topology_spread_constraints.iter().flatten();
        let parse_preference = |(sign, specified): (i32, &core::WeightedPodAffinityTerm)| {
            Ok((specified.weight.saturating_mul(sign), parse_term(&specified.pod_affinity_term)?))
        };
        Self {
            affinity: parse_required(
                pod_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref()),
            ),
            anti_affinity: parse_required(
                pod_anti_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref()),
            ),
            preferences: parse_terms(weighted, parse_preference, unsupported),
            spreads: parse_terms(spreads, |specified| SpreadConstraint::new(specified, namespace, labels), unsupported),
            ports: HostPort::list_from_spec(spec, unsupported),
        }
    }
}
