//! The webhook's only validation: it denies a zone spread combined with a zone affinity.

use berth_api::labels;
use berth_config::Settings;
use k8s_openapi::api::core::v1::PodSpec;

use crate::get_required_affinity;

/// Its text is the denial that kubectl prints.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "topologySpreadConstraints spreads the pod over zones, but {restricting_field} limits it to some zones. \
     Remove one of the two, or set allowZoneSpreadWithAffinity=true in berth to spread over the allowed zones only"
)]
pub struct ZoneConflict {
    restricting_field: &'static str,
}

pub fn find_zone_conflict(spec: &PodSpec, settings: &Settings) -> Option<ZoneConflict> {
    let is_zone = |key: &str| labels::normalize_label(key) == labels::ZONE;
    let spreads = spec.topology_spread_constraints.iter().flatten().any(|spread| is_zone(&spread.topology_key));
    if !spreads || settings.allow_zone_spread_with_affinity {
        return None;
    }
    let terms = get_required_affinity(spec).into_iter().flat_map(|required| &required.node_selector_terms);
    let mut expressions = terms.flat_map(|term| term.match_expressions.iter().flatten());
    if expressions.any(|expression| is_zone(&expression.key)) {
        return Some(ZoneConflict { restricting_field: "affinity.nodeAffinity" });
    }
    let selects_zone = spec.node_selector.iter().flatten().any(|(key, _)| is_zone(key));
    (settings.place_node_selector && selects_zone).then_some(ZoneConflict { restricting_field: "nodeSelector" })
}
