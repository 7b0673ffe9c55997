//! The clusters that a group may use, and how it is spread over them.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{
    fleet::{Failback, Failover, PolicySpec, SpreadConstraints, SpreadMode, labels},
    node::Labels,
    scalar::split_list,
};
use berth_scheduling::Selector;
use serde_json::{Value, json};

use super::{
    field_path::FieldPath,
    hash::compute_digest,
    json::parse_count,
    key::{GroupKind, ObjectKey},
    object::HubObject,
    overrides::{ClusterOverrides, CompiledOverride},
    validation::{FieldError, compile_selector, validate_label_key},
};

#[derive(Debug, Default)]
pub struct PlacementConstraints {
    /// A cluster must match all of them.
    cluster_selectors: Vec<Selector>,
    /// Each label key that ranks clusters, with its values in order of preference.
    preferences: Vec<(String, Vec<String>)>,
    pub(crate) spread: Option<ClusterSpread>,
    /// The clusters that an annotation names. They are used regardless of capacity and volumes.
    pub(crate) pinned_clusters: Option<BTreeSet<String>>,
    pub(crate) failover: Option<Failover>,
    pub(crate) failback: Option<Failback>,
    /// An in-process digest of the policy or annotation.
    pub(crate) digest: u64,
}

#[derive(Debug)]
pub struct ClusterSpread {
    pub mode: SpreadMode,
    pub topology_key: String,
    /// The weight of each domain. `None` gives all domains an equal weight.
    pub weights: Option<BTreeMap<String, u32>>,
    overrides: Vec<(OverrideTarget, CompiledOverride)>,
}

/// The domain and the object to which an override applies.
#[derive(Debug)]
struct OverrideTarget {
    domain: String,
    kind: GroupKind,
    name: String,
    /// `None` matches any namespace.
    namespace: Option<String>,
}

impl OverrideTarget {
    fn matches(&self, key: &ObjectKey, domain: Option<&str>) -> bool {
        let namespaces = self.namespace.as_deref().zip(key.namespace.as_deref());
        Some(self.domain.as_str()) == domain
            && self.kind == key.kind
            && self.name == *key.name
            && namespaces.is_none_or(|(expected, actual)| expected == actual)
    }
}

impl PlacementConstraints {
    pub(super) fn from_cluster_selectors(spec: &PolicySpec) -> Result<Self, FieldError> {
        let ordered_selector = spec.ordered_cluster_selector.as_ref().or(spec.capitalised_cluster_selector.as_ref());
        let cluster_selectors = vec![
            compile_selector("spec.clusterSelector", spec.cluster_selector.as_ref())?,
            compile_selector("spec.orderedClusterSelector", ordered_selector)?,
        ];
        let requirements = ordered_selector.iter().flat_map(|selector| selector.match_expressions.iter().flatten());
        let preferences: Vec<_> = requirements
            .filter(|requirement| requirement.operator == "In")
            .filter_map(|requirement| Some((requirement.key.clone(), requirement.values.clone()?)))
            .collect();
        if spec.failback.is_some() && preferences.is_empty() {
            let message = "needs an orderedClusterSelector with an In expression, which ranks the clusters";
            return Err(FieldError::new("spec.failback", message));
        }
        let (failover, failback, digest) = (spec.failover, spec.failback, compute_digest(json!(spec)));
        Ok(Self { cluster_selectors, preferences, failover, failback, digest, ..Self::default() })
    }

    /// Returns `None` unless `object` is placed by annotation.
    pub(super) fn from_annotations(object: &HubObject) -> Option<Result<Self, FieldError>> {
        let reject = |key: &str, message| Some(Err(FieldError::new(format!("metadata.annotations['{key}']"), message)));
        let annotations = (object.get_annotation(labels::PINNED_CLUSTER), object.get_annotation(labels::SPREAD_ONTO));
        let (key, cluster_list, mode) = match annotations {
            (None, None) => return None,
            (Some(_), Some(_)) => return reject(labels::PINNED_CLUSTER, "cannot be combined with spread-onto"),
            (Some(name), None) if name.contains(',') => {
                return reject(labels::PINNED_CLUSTER, "must name one cluster; use spread-onto for several");
            }
            (Some(name), None) => (labels::PINNED_CLUSTER, name, None),
            (None, Some(text)) => match text.split_once("::").map(|(names, mode)| (names, mode.trim().parse())) {
                None => (labels::SPREAD_ONTO, text, Some(SpreadMode::Divide)),
                Some((names, Ok(mode))) => (labels::SPREAD_ONTO, names, Some(mode)),
                Some(_) => return reject(labels::SPREAD_ONTO, "only Divide or Duplicate may follow \"::\""),
            },
        };
        let clusters: BTreeSet<_> = split_list(cluster_list).map(str::to_owned).collect();
        if clusters.is_empty() {
            return reject(key, "must name at least one cluster");
        }
        let spread = mode.map(|mode| ClusterSpread {
            mode,
            topology_key: labels::CLUSTER_NAME.to_owned(),
            weights: Some(clusters.iter().map(|name| (name.clone(), 1)).collect()),
            overrides: Vec::new(),
        });
        Some(Ok(Self {
            spread,
            pinned_clusters: Some(clusters),
            digest: compute_digest(annotations),
            ..Self::default()
        }))
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned_clusters.is_some()
    }

    /// Whether the group may use a cluster with these `labels`.
    pub(crate) fn selects_cluster(&self, labels: &Labels) -> bool {
        let is_named =
            |names: &BTreeSet<String>| labels.get(labels::CLUSTER_NAME).is_some_and(|name| names.contains(name));
        self.spread.as_ref().is_none_or(|spread| labels.contains_key(&spread.topology_key))
            && self.pinned_clusters.as_ref().is_none_or(is_named)
            && self.cluster_selectors.iter().all(|selector| selector.selects(labels))
    }

    /// Returns the sort key of a cluster with these `labels`. A smaller key is preferred.
    pub(crate) fn compute_preference_key(&self, labels: &Labels) -> Vec<Option<usize>> {
        let find_index =
            |(key, values): &(String, Vec<String>)| values.iter().position(|value| labels.get(key) == Some(value));
        self.preferences.iter().map(find_index).collect()
    }

    /// Returns the field overrides of `object` in `domain`.
    pub fn get_overrides(&self, object: &HubObject, domain: Option<&str>) -> ClusterOverrides {
        let overrides = self.spread.iter().flat_map(|spread| &spread.overrides);
        let matching = overrides.filter(|(target, _)| target.matches(&object.key, domain));
        ClusterOverrides { fields: matching.map(|(_, field)| field.clone()).collect(), ..ClusterOverrides::default() }
    }
}

impl ClusterSpread {
    pub(super) fn new(spec: &SpreadConstraints) -> Result<Self, FieldError> {
        let topology_key = spec.topology_key.as_deref().filter(|key| !key.is_empty()).unwrap_or(labels::CLUSTER_NAME);
        validate_label_key("spec.spreadConstraints.topologyKey", topology_key)?;
        let overrides = compile_overrides(spec)?;
        let weights = parse_percentages(&spec.percentage_split)
            .map_err(|message| FieldError::new("spec.spreadConstraints.percentageSplit", message))?;
        // Weights do not apply to `Duplicate`.
        let weights = weights.filter(|_| spec.spread_mode == SpreadMode::Divide);
        Ok(Self { mode: spec.spread_mode, topology_key: topology_key.to_owned(), weights, overrides })
    }
}

fn compile_overrides(spec: &SpreadConstraints) -> Result<Vec<(OverrideTarget, CompiledOverride)>, FieldError> {
    let mut overrides = Vec::new();
    for (domain_index, domain) in spec.overrides.iter().enumerate() {
        for (resource_index, resource) in domain.resources.iter().enumerate() {
            let parent = format!("spec.spreadConstraints.overrides[{domain_index}].resources[{resource_index}]");
            let api_group = resource.api_version.split_once('/').map_or("", |(group, _)| group);
            for (field_index, field) in resource.fields.iter().enumerate() {
                let source_field = format!("{parent}.override[{field_index}].fieldPath");
                let path: FieldPath =
                    field.field_path.parse().map_err(|error| FieldError::new(&source_field, error))?;
                if path.changes_identity() {
                    let message = "of the type and the metadata, only labels and annotations can be overridden";
                    return Err(FieldError::new(source_field, message));
                }
                let target = OverrideTarget {
                    domain: domain.topology_value.clone(),
                    kind: GroupKind::new(api_group, &resource.kind),
                    name: resource.name.clone(),
                    namespace: resource.namespace.clone().filter(|namespace| !namespace.is_empty()),
                };
                overrides
                    .push((target, CompiledOverride { source_field, path, value: field.value.static_value.clone() }));
            }
        }
    }
    Ok(overrides)
}

/// Returns the non-zero percentages by domain, or `None` if `percentage_split` has no entries.
fn parse_percentages(percentage_split: &Value) -> Result<Option<BTreeMap<String, u32>>, String> {
    let entries: Vec<(Option<&str>, &Value)> = match percentage_split {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().map(|item| (item["topologyValue"].as_str(), &item["percentage"])).collect(),
        Value::Object(fields) => fields.iter().map(|(domain, value)| (Some(domain.as_str()), value)).collect(),
        _ => return Err("must be a list of {topologyValue, percentage}, or a map".into()),
    };
    let mut percentages = BTreeMap::new();
    for (domain, value) in entries {
        let domain = domain.ok_or("an entry has no topologyValue")?;
        let Some(percentage @ ..=100) = parse_count(value) else {
            return Err(format!("the percentage of {domain:?} is not an integer from 0 to 100"));
        };
        if percentages.insert(domain.to_owned(), percentage).is_some() {
            return Err(format!("duplicate topologyValue {domain:?}"));
        }
    }
    match percentages.values().sum::<u32>() {
        _ if percentages.is_empty() => Ok(None),
        100 => Ok(Some(percentages.into_iter().filter(|(_, percentage)| *percentage > 0).collect())),
        total => Err(format!("the percentages total {total}, not 100")),
    }
}
