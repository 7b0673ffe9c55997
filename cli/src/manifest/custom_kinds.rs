//! What the input says about custom kinds: their rules, and the pod sets to which other objects belong.

use std::sync::Arc;

use berth_workload_rules::{PodSetIndex, Rule, RuleSet};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use rustc_hash::{FxHashMap, FxHashSet};

use super::reader::{CustomObject, ObjectId};

/// It is kept between the passes over the input.
#[derive(Default)]
pub struct CustomKinds {
    pub rules: RuleSet,
    /// The pod sets of the stored objects that have no controller, and of those that have one.
    pod_sets: [PodSetIndex<ObjectId>; 2],
    /// The objects in `pod_sets`.
    indexed_ids: FxHashSet<ObjectId>,
    /// For each object, whether it is scalable, and its pod sets.
    objects: FxHashMap<ObjectId, (bool, Vec<ObjectId>)>,
}

fn has_controller(meta: &ObjectMeta) -> bool {
    meta.owner_references.iter().flatten().any(|owner| owner.controller == Some(true))
}

impl CustomKinds {
    pub fn add_rule(&mut self, rule: Arc<Rule>) {
        self.rules.insert(&rule.spec, Ok(rule.clone()));
    }

    /// Returns the pod sets of the object that `object` replaces.
    pub fn add_object(&mut self, object: &CustomObject) -> Vec<ObjectId> {
        let pod_sets = object.pod_sets.iter().map(|(pod_set, _)| pod_set.id.clone()).collect();
        let replaced = self.objects.insert(object.id.clone(), (object.replicas.is_some(), pod_sets));
        replaced.map(|(_, pod_sets)| pod_sets).unwrap_or_default()
    }

    /// Indexes the pod sets of `object` if it is stored, and so may have pods. Returns whether they are new.
    pub fn index_pod_sets(&mut self, object: &CustomObject) -> bool {
        let is_new = object.meta.uid.is_some() && self.indexed_ids.insert(object.id.clone());
        for (pod_set, selector) in object.pod_sets.iter().filter(|_| is_new) {
            let index = &mut self.pod_sets[usize::from(has_controller(&object.meta))];
            index.insert(&object.id.namespace, selector, pod_set.id.clone());
        }
        is_new
    }

    pub fn is_scalable(&self, id: &ObjectId) -> bool {
        self.objects.get(id).is_some_and(|(is_scalable, _)| *is_scalable)
    }

    /// Returns the outermost pod set that counts the pods with `pod_meta`, if a controller created the object `meta`.
    pub fn find_pod_set(&self, meta: &ObjectMeta, pod_meta: &ObjectMeta) -> Option<&ObjectId> {
        let (namespace, labels) = (pod_meta.namespace.as_deref()?, pod_meta.labels.as_ref()?);
        self.pod_sets.iter().filter(|_| has_controller(meta)).find_map(|index| index.find_entry(namespace, labels))
    }
}
