//! Counts pods against a member's ResourceQuotas.

use std::collections::BTreeMap;

use berth_api::{
    quantity::Quantity,
    resources::{Resource, Resources},
};
use berth_scheduling::Qos;
use k8s_openapi::api::core::v1::{ResourceQuota, ScopedResourceSelectorRequirement};

use super::{
    limit_range::{list_containers, read_resources, sum_limits},
    member_snapshot::WorkloadPods,
    request::ReplicaRequest,
    result::FilterReason,
};
use crate::model::PodDescription;

/// An amount for each index into [`Quotas`].
pub type QuotaUsage = BTreeMap<usize, Quantity>;

enum Measure {
    Pods,
    Requests(Resource),
    Limits(Resource),
}

impl Measure {
    /// Returns `None` for the quota of something other than pods.
    fn parse(name: &str) -> Option<Self> {
        match name.split_once('.') {
            Some(("requests", resource)) if resource != "storage" => Some(Self::Requests(resource.into())),
            Some(("limits", resource)) if !resource.contains('/') => Some(Self::Limits(resource.into())),
            _ if matches!(name, "pods" | "count/pods") => Some(Self::Pods),
            _ if matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.starts_with("hugepages-") => {
                Some(Self::Requests(name.into()))
            }
            _ => None,
        }
    }

    fn get_amount(&self, pod_count: u64, requests: &Resources, limits: &Resources) -> Quantity {
        match self {
            Self::Pods => Quantity::from_units(pod_count),
            Self::Requests(resource) => requests.get(resource),
            Self::Limits(resource) => limits.get(resource),
        }
    }

    /// A quota on CPU or memory rejects a pod unless each container specifies it.
    fn is_specified_by(&self, pod: &PodDescription) -> bool {
        let (Self::Requests(resource @ (Resource::Cpu | Resource::Memory))
        | Self::Limits(resource @ (Resource::Cpu | Resource::Memory))) = self
        else {
            return true;
        };
        let is_specified = |(requests, limits): (Resources, Resources)| {
            if matches!(self, Self::Limits(_)) { limits } else { requests }.iter().any(|(name, _)| name == resource)
        };
        pod.spec.resources.is_some() || list_containers(&pod.spec).map(read_resources).all(is_specified)
    }
}

/// One entry of a ResourceQuota's `hard`.
struct QuotaLimit {
    description: String,
    measure: Measure,
    scopes: Vec<ScopedResourceSelectorRequirement>,
    unused: Quantity,
}

#[derive(Default)]
pub struct Quotas {
    limits: Vec<QuotaLimit>,
    indices_by_namespace: BTreeMap<String, Vec<usize>>,
}

impl Quotas {
    pub fn insert(&mut self, ResourceQuota { metadata, spec, status }: &ResourceQuota) {
        let (Some(spec), Some(namespace), Some(quota_name)) = (spec, &metadata.namespace, &metadata.name) else {
            return;
        };
        let to_requirement = |scope: &String| ScopedResourceSelectorRequirement {
            scope_name: scope.clone(),
            operator: "Exists".into(),
            values: None,
        };
        let selected = spec.scope_selector.iter().flat_map(|selector| selector.match_expressions.iter().flatten());
        let scopes = Vec::from_iter(spec.scopes.iter().flatten().map(to_requirement).chain(selected.cloned()));
        for (name, hard) in spec.hard.iter().flatten() {
            let Some((measure, hard)) = Measure::parse(name).zip(hard.0.parse::<Quantity>().ok()) else { continue };
            let used = status.as_ref().and_then(|status| status.used.as_ref()?.get(name)?.0.parse().ok());
            self.indices_by_namespace.entry(namespace.clone()).or_default().push(self.limits.len());
            self.limits.push(QuotaLimit {
                description: format!("{name}={hard} of the ResourceQuota {namespace}/{quota_name}"),
                measure,
                scopes: scopes.clone(),
                unused: hard - used.unwrap_or_default(),
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.limits.is_empty()
    }

    /// Adds to `usage` what `request` needs beyond the `existing` pods of its workload, which a quota already counts.
    pub fn add_usage(
        &self,
        usage: &mut QuotaUsage,
        request: &ReplicaRequest,
        existing: Option<&WorkloadPods>,
    ) -> Result<(), FilterReason> {
        let pod = &request.pod;
        for &index in self.indices_by_namespace.get(&pod.pod_info.namespace).into_iter().flatten() {
            let QuotaLimit { description, measure, scopes, .. } = &self.limits[index];
            if !scopes.iter().all(|scope| matches_scope(pod, scope)) {
                continue;
            }
            if !measure.is_specified_by(pod) {
                return Err(FilterReason::Rejected(
                    format!("a container specifies no amount for {description}").into(),
                ));
            }
            let per_pod = measure.get_amount(1, &pod.pod_info.requests, &sum_limits(&pod.spec));
            let counted = existing.map_or(Quantity::ZERO, |pods| match request.replaces_existing {
                true => {
                    measure.get_amount((pods.bound.len() + pods.pending.len()) as u64, &pods.requests, &pods.limits)
                }
                false => per_pod * pods.pending.len() as u64,
            });
            let total = usage.entry(index).or_default();
            *total = *total + (per_pod * request.count.into() - counted);
        }
        Ok(())
    }

    /// Fails if `usage` exceeds what remains of a quota after the amounts that `get_reserved` returns by index.
    pub fn check_usage(
        &self,
        usage: &QuotaUsage,
        get_reserved: impl Fn(usize) -> Quantity,
    ) -> Result<(), FilterReason> {
        match usage.iter().find(|(index, amount)| **amount > self.limits[**index].unused - get_reserved(**index)) {
            Some((index, _)) => {
                Err(FilterReason::Rejected(format!("the pods would exceed {}", self.limits[*index].description).into()))
            }
            None => Ok(()),
        }
    }
}

fn matches_scope(pod: &PodDescription, scope: &ScopedResourceSelectorRequirement) -> bool {
    let priority_class = pod.spec.priority_class_name.as_ref().filter(|name| !name.is_empty());
    let is_listed = || priority_class.is_some_and(|name| scope.values.iter().flatten().any(|value| value == name));
    match (scope.scope_name.as_str(), scope.operator.as_str()) {
        ("Terminating", _) => pod.spec.active_deadline_seconds.is_some(),
        ("NotTerminating", _) => pod.spec.active_deadline_seconds.is_none(),
        ("BestEffort", _) => pod.pod_info.qos == Qos::BestEffort,
        ("NotBestEffort", _) => pod.pod_info.qos != Qos::BestEffort,
        ("PriorityClass", "Exists") => priority_class.is_some(),
        ("PriorityClass", "DoesNotExist") => priority_class.is_none(),
        ("PriorityClass", "In") => is_listed(),
        ("PriorityClass", "NotIn") => !is_listed(),
        _ => false,
    }
}
