//! Sorts the hub's objects into groups, each of which is scheduled as a unit.

use std::{iter, sync::Arc};

use berth_api::node::Labels;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    constraints::PlacementConstraints,
    key::ObjectKey,
    object::HubObject,
    policy::{CompiledPolicies, CompiledPolicy},
    validation::FieldError,
    workload::{GroupWorkload, collect_workloads},
};

const CILIUM_GLOBAL: &str = "service.cilium.io/global";
const CILIUM_SYNC_ENDPOINT_SLICES: &str = "service.cilium.io/global-sync-endpoint-slices";
/// The longest chain of scale targets: a HorizontalPodAutoscaler, an ElasticWorkload and a Deployment.
const MAX_SCALE_CHAIN_LENGTH: usize = 3;

#[derive(Default)]
pub struct ObjectGroup {
    pub id: String,
    /// `None` for an object that is placed by annotation.
    pub policy_name: Option<String>,
    /// The key and value of the label that its objects share.
    pub label: Option<(String, String)>,
    pub constraints: Arc<PlacementConstraints>,
    /// In apply order.
    pub objects: Vec<Arc<HubObject>>,
    pub workloads: Vec<GroupWorkload>,
    /// The reason that it can be neither scheduled nor updated.
    pub validation_error: Option<String>,
    pub warnings: Vec<String>,
}

impl ObjectGroup {
    fn from_annotated_object(object: &Arc<HubObject>, constraints: Result<PlacementConstraints, FieldError>) -> Self {
        Self {
            id: format_annotated_group_id(&object.key),
            validation_error: constraints.as_ref().err().map(FieldError::to_string),
            constraints: constraints.unwrap_or_default().into(),
            objects: vec![object.clone()],
            ..Self::default()
        }
    }

    pub fn has_volumes(&self) -> bool {
        self.objects.iter().any(|object| object.has_volumes)
    }

    /// Returns the objects that may run pods that no rule describes.
    pub fn list_unverified_objects(&self) -> impl Iterator<Item = &ObjectKey> {
        self.objects.iter().filter(|object| object.is_unverified).map(|object| &object.key)
    }

    /// Whether it has volumes, or an object whose operator might create some.
    pub(crate) fn may_have_data(&self) -> bool {
        self.objects.iter().any(|object| object.has_volumes || object.is_unverified)
    }

    /// Whether it has no data and no progress that a second copy would lack or repeat.
    pub(crate) fn is_stateless(&self) -> bool {
        !self.may_have_data() && !self.objects.iter().any(|object| object.is_batch())
    }

    /// Returns a warning for each Service that would route only to its own cluster's pods if the group were split.
    pub fn list_service_warnings(&self) -> impl Iterator<Item = String> {
        let services = self.objects.iter().filter(|object| object.key.kind.as_tuple() == ("", "Service"));
        services.filter_map(|service| {
            let is_headless = service.manifest["spec"]["clusterIP"] == "None";
            let required = iter::once(CILIUM_GLOBAL).chain(is_headless.then_some(CILIUM_SYNC_ENDPOINT_SLICES));
            let missing = required.filter(|key| service.get_annotation(key) != Some("true")).join(" and ");
            let key = &service.key;
            (!missing.is_empty()).then(|| format!("{key} is missing {missing}=true, so it routes only to local pods"))
        })
    }

    /// Sorts the objects and the warnings, and derives the workloads.
    fn finalize(&mut self) {
        self.objects
            .sort_by(|a, b| (a.key.kind.get_apply_phase(), &a.key).cmp(&(b.key.kind.get_apply_phase(), &b.key)));
        self.warnings.sort();
        match collect_workloads(&self.objects) {
            Ok(workloads) => self.workloads = workloads,
            Err(error) => self.validation_error = Some(error),
        }
    }
}

/// Returns the ID of the group of an object that has no policy.
pub fn format_annotated_group_id(key: &ObjectKey) -> String {
    format!(":{}", key.format_id())
}

/// Returns the groups, oldest first. `get_previous_policy` names the policy that last placed an object. An object is in
/// no group if it matches no policy or annotation, or if its previous policy is now invalid.
pub fn build_groups<'a>(
    objects: &[&Arc<HubObject>],
    policies: &CompiledPolicies,
    labels_by_namespace: &FxHashMap<&str, &Labels>,
    get_previous_policy: impl Fn(&ObjectKey) -> Option<&'a str>,
) -> Vec<ObjectGroup> {
    let scale_targets: FxHashMap<&ObjectKey, ObjectKey> =
        objects.iter().filter_map(|object| Some((&object.key, object.get_scale_target()?))).collect();
    let mut groups: FxHashMap<String, ObjectGroup> = FxHashMap::default();
    for &object in objects.iter().filter(|object| !object.is_generated && !object.is_terminating()) {
        let key = &object.key;
        if let Some(constraints) = PlacementConstraints::from_annotations(object) {
            let group = ObjectGroup::from_annotated_object(object, constraints);
            groups.insert(group.id.clone(), group);
            continue;
        }
        let Ok(previous_policy) =
            get_previous_policy(key).and_then(|name| policies.get(name)).map(Result::as_ref).transpose()
        else {
            continue;
        };
        let namespace_labels = key.namespace.as_deref().and_then(|name| labels_by_namespace.get(name).copied());
        if key.namespace.is_some() && namespace_labels.is_none() {
            continue;
        }
        let matching =
            policies.values().flatten().filter(|policy| policy.matches(object, namespace_labels)).collect_vec();
        let is_previous =
            |policy: &&&CompiledPolicy| previous_policy.is_some_and(|previous| previous.name == policy.name);
        let Some(policy) = matching.iter().find(is_previous).or(matching.first()) else { continue };

        let label = policy.group_label_key.as_ref().and_then(|label_key| object.labels().get_key_value(label_key));
        let id = match label {
            Some((label_key, value)) => format!("{}:{label_key}={value}", policy.name),
            None => {
                // An autoscaler must run in the same cluster as its scale target.
                let scale_chain = iter::successors(Some(key), |key| scale_targets.get(key));
                let root_key = scale_chain.take(MAX_SCALE_CHAIN_LENGTH).last().unwrap_or(key);
                format!("{}:{}", policy.name, root_key.format_id())
            }
        };
        let group = groups.entry(id).or_insert_with_key(|id| ObjectGroup {
            id: id.clone(),
            policy_name: Some(policy.name.clone()),
            label: label.map(|(label_key, value)| (label_key.clone(), value.clone())),
            constraints: policy.constraints.clone(),
            objects: Vec::new(),
            workloads: Vec::new(),
            validation_error: None,
            warnings: Vec::new(),
        });
        group.objects.push(object.clone());
        if matching.len() > 1 {
            let names = matching.iter().map(|policy| &policy.name).join(", ");
            group.warnings.push(format!("{key} matches the policies {names}, and follows {}", policy.name));
        }
    }
    let mut groups = groups.into_values().collect_vec();
    groups.iter_mut().for_each(ObjectGroup::finalize);
    groups.sort_by_cached_key(|group| {
        let creation_time = group.objects.iter().map(|object| object.metadata.creation_timestamp.clone()).min();
        (creation_time, group.id.clone())
    });
    groups
}
