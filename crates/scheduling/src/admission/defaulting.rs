//! What the API server adds when a template becomes a pod.

use std::collections::BTreeMap;

use berth_api::resources::ResourceList;
use k8s_openapi::api::{
    core::v1::{LimitRange, PodSpec, ResourceRequirements},
    node::v1::RuntimeClass,
    scheduling::v1::PriorityClass,
};

use crate::UnschedulableReason;

/// Limit ranges by namespace; classes by name.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    pub limit_ranges: BTreeMap<String, Vec<LimitRange>>,
    pub runtime_classes: BTreeMap<String, RuntimeClass>,
    pub priority_classes: BTreeMap<String, PriorityClass>,
}

impl Defaults {
    /// Adds default requests and limits, overhead and priority. Fails if the runtime class, and so the overhead, is unknown.
    pub fn apply(&self, namespace: &str, spec: &mut PodSpec) -> Result<(), UnschedulableReason> {
        self.apply_limit_ranges(namespace, spec);
        spec.priority = spec.priority.or_else(|| self.resolve_priority(spec.priority_class_name.as_deref()));
        let Some(name) = spec.runtime_class_name.as_ref().filter(|name| !name.is_empty()) else { return Ok(()) };
        let Some(class) = self.runtime_classes.get(name) else {
            return if spec.overhead.is_some() { Ok(()) } else { Err(UnschedulableReason::RuntimeClass(name.clone())) };
        };
        if spec.overhead.is_none() {
            spec.overhead = class.overhead.as_ref().and_then(|overhead| overhead.pod_fixed.clone());
        }
        if let Some(scheduling) = class.scheduling.clone() {
            spec.node_selector.get_or_insert_default().extend(scheduling.node_selector.into_iter().flatten());
            spec.tolerations.get_or_insert_default().extend(scheduling.tolerations.into_iter().flatten());
        }
        Ok(())
    }

    fn apply_limit_ranges(&self, namespace: &str, spec: &mut PodSpec) {
        default_pod_level_requests(spec);
        let ranges = self.limit_ranges.get(namespace).into_iter().flatten().filter_map(|range| range.spec.as_ref());
        for range in ranges.flat_map(|range| &range.limits).filter(|range| range.type_ == "Container") {
            for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
                let ResourceRequirements { requests, limits, .. } = container.resources.get_or_insert_default();
                fill_missing(requests, &[limits, &range.default_request, &range.default, &range.max, &range.min]);
                fill_missing(limits, &[&range.default, &range.max]);
            }
        }
    }

    fn resolve_priority(&self, class: Option<&str>) -> Option<i32> {
        match class {
            Some("system-node-critical") => Some(2_000_001_000),
            Some("system-cluster-critical") => Some(2_000_000_000),
            Some(name) => self.priority_classes.get(name).and_then(|class| class.value),
            None => self
                .priority_classes
                .values()
                .filter(|class| class.global_default == Some(true))
                .filter_map(|class| class.value)
                .min(),
        }
    }
}

/// Up to Kubernetes 1.36, a pod-level limit becomes the request before a LimitRange gives the containers theirs. Later
/// versions reverse the order, which never gives a larger request, so this one is safe for all.
fn default_pod_level_requests(spec: &mut PodSpec) {
    let Some(pod_level) = &mut spec.resources else { return };
    let specified = spec.containers.iter().chain(spec.init_containers.iter().flatten()).flat_map(|it| &it.resources);
    let mut unspecified = pod_level.limits.clone().unwrap_or_default();
    for resource in specified.flat_map(|it| it.requests.iter().chain(&it.limits)).flat_map(ResourceList::keys) {
        unspecified.remove(resource);
    }
    fill_missing(&mut pod_level.requests, &[&Some(unspecified)]);
}

/// Sets each resource that `list` lacks to its amount in the first of `sources` that has it.
fn fill_missing(list: &mut Option<ResourceList>, sources: &[&Option<ResourceList>]) {
    for (resource, amount) in sources.iter().copied().flatten().flatten() {
        list.get_or_insert_default().entry(resource.clone()).or_insert_with(|| amount.clone());
    }
}
