//! A pod's effective requests and QoS class.

#[cfg(test)]
mod tests;

use berth_api::{
    quantity::Quantity,
    resources::{Resource, ResourceList, Resources},
};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, PodSpec, PodStatus, ResourceRequirements};
use strum::{Display, EnumString, IntoStaticStr};

use crate::parse_error::UnsupportedField;

/// In the order in which a drain evicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, IntoStaticStr)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

const QOS_RESOURCES: [Resource; 2] = [Resource::Cpu, Resource::Memory];

pub(super) const INVALID_QUANTITY: &str = "a resource quantity that it cannot parse";
/// The limit on the resources that one pod names. Summing them is quadratic in their number.
const MAX_RESOURCES: usize = 64;

fn enforce_limit(resources: &mut Resources, unsupported: &mut UnsupportedField) {
    unsupported.record_if(resources.truncate(MAX_RESOURCES), "more than 64 resources in one pod");
}

/// Replaces the amounts that `list` names, except those that do not parse and those of limit-only resources.
fn apply_list(mut resources: Resources, list: Option<&ResourceList>, unsupported: &mut UnsupportedField) -> Resources {
    for (name, text) in list.into_iter().flatten() {
        let resource = Resource::from(name.as_str());
        if !resource.is_limit_only()
            && let Some(amount) = unsupported.record(INVALID_QUANTITY, text.0.parse())
        {
            resources.set(resource, amount);
            enforce_limit(&mut resources, unsupported);
        }
    }
    resources
}

fn parse_list(list: Option<&ResourceList>, unsupported: &mut UnsupportedField) -> Resources {
    apply_list(Resources::default(), list, unsupported)
}

struct RequestsAndLimits {
    requests: Resources,
    limits: Resources,
}

impl RequestsAndLimits {
    /// A missing request takes the limit.
    fn new(specified: Option<&ResourceRequirements>, unsupported: &mut UnsupportedField) -> Self {
        let limits = parse_list(specified.and_then(|specified| specified.limits.as_ref()), unsupported);
        let requests =
            apply_list(limits.clone(), specified.and_then(|specified| specified.requests.as_ref()), unsupported);
        Self { requests, limits }
    }

    fn get_qos(&self) -> Qos {
        let amounts = QOS_RESOURCES.map(|resource| (self.requests.get(&resource), self.limits.get(&resource)));
        if amounts.iter().all(|(request, limit)| request.is_zero() && limit.is_zero()) {
            Qos::BestEffort
        } else if amounts.iter().all(|(request, limit)| request == limit && !limit.is_zero()) {
            Qos::Guaranteed
        } else {
            Qos::Burstable
        }
    }
}

pub(super) fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

/// The peak over a pod's life of amounts that are added in the order in which its containers start.
#[derive(Default)]
struct PeakSum {
    running: Resources,
    starting: Resources,
}

impl PeakSum {
    fn add_container(&mut self, amounts: &Resources, keeps_running: bool, unsupported: &mut UnsupportedField) {
        if keeps_running {
            self.running += amounts;
        } else {
            let mut with_sidecars = amounts.clone();
            with_sidecars += &self.running;
            self.starting.max_assign(&with_sidecars);
        }
        enforce_limit(&mut self.running, unsupported);
        enforce_limit(&mut self.starting, unsupported);
    }

    fn into_peak(mut self) -> Resources {
        self.running.max_assign(&self.starting);
        self.running
    }
}

/// Each container in the order of starting, and whether it keeps running.
fn list_containers(spec: &PodSpec) -> impl Iterator<Item = (&Container, bool)> {
    let init = spec.init_containers.iter().flatten().map(|container| (container, is_sidecar(container)));
    init.chain(spec.containers.iter().map(|container| (container, true)))
}

fn sum_containers<'a>(
    spec: &'a PodSpec,
    unsupported: &mut UnsupportedField,
    mut get_amounts: impl FnMut(&'a Container, &mut UnsupportedField) -> Resources,
) -> Resources {
    let mut sum = PeakSum::default();
    for (container, keeps_running) in list_containers(spec) {
        sum.add_container(&get_amounts(container, unsupported), keeps_running, unsupported);
    }
    sum.into_peak()
}

pub(super) fn compute_effective_requests(
    spec: &PodSpec,
    status: Option<&PodStatus>,
    unsupported: &mut UnsupportedField,
) -> (Resources, Qos) {
    let mut qos = None;
    let mut requests = sum_containers(spec, unsupported, |container, unsupported| {
        let bounds = RequestsAndLimits::new(container.resources.as_ref(), unsupported);
        let own = bounds.get_qos();
        qos = Some(if qos.is_none_or(|previous| previous == own) { own } else { Qos::Burstable });
        bounds.requests
    });
    if let Some(whole_pod) = compute_pod_level_bounds(spec, &requests, unsupported) {
        qos = Some(whole_pod.get_qos());
        requests = whole_pod.requests;
    }
    if let Some(status) = status {
        requests = apply_resize(requests, spec, status, unsupported);
        qos = status.qos_class.as_ref().and_then(|class| class.parse().ok()).or(qos);
    }
    requests += &parse_list(spec.overhead.as_ref(), unsupported);
    (requests, qos.unwrap_or(Qos::BestEffort))
}

fn is_pod_level_resource(resource: &Resource) -> bool {
    QOS_RESOURCES.contains(resource) || resource.is_huge_pages()
}

/// Pod-level requests replace the containers'. A pod-level limit stands in where nothing is requested. As from
/// Kubernetes 1.37, a missing pod-level limit is the sum of the containers' limits, if each has one.
fn compute_pod_level_bounds(
    spec: &PodSpec,
    container_requests: &Resources,
    unsupported: &mut UnsupportedField,
) -> Option<RequestsAndLimits> {
    let specified = spec.resources.as_ref()?;
    let mut names = [&specified.requests, &specified.limits].into_iter().flatten().flat_map(ResourceList::keys);
    if !names.any(|name| is_pod_level_resource(&name.as_str().into())) {
        return None;
    }
    let mut limits = parse_list(specified.limits.as_ref(), unsupported);
    let mut requests = container_requests.clone();
    for (resource, limit) in limits.iter() {
        if !QOS_RESOURCES.contains(resource) || requests.get(resource) == Quantity::ZERO {
            requests.set(resource.clone(), limit);
        }
    }
    let requests = apply_list(requests, specified.requests.as_ref(), unsupported);
    let limit_sums = sum_containers(spec, unsupported, |it, unsupported| parse_list(get_limits(it), unsupported));
    for resource in QOS_RESOURCES {
        let has_limit = |(container, _)| get_limits(container).is_some_and(|list| list.contains_key(resource.name()));
        if limits.get(&resource).is_zero() && list_containers(spec).all(has_limit) {
            limits.set(resource.clone(), limit_sums.get(&resource).max(requests.get(&resource)));
        }
    }
    Some(RequestsAndLimits { requests, limits })
}

fn get_limits(container: &Container) -> Option<&ResourceList> {
    container.resources.as_ref()?.limits.as_ref()
}

/// The maximum of three totals: `desired`, what the kubelet has allocated, and what is in force. An infeasible resize
/// leaves out the first.
fn apply_resize(
    desired: Resources,
    spec: &PodSpec,
    status: &PodStatus,
    unsupported: &mut UnsupportedField,
) -> Resources {
    let pod_totals =
        [status.allocated_resources.as_ref(), status.resources.as_ref().and_then(|it| it.requests.as_ref())];
    let statuses = || status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    if pod_totals == [None, None] && statuses().all(|own| get_actuated_requests(own).is_none()) {
        return desired;
    }
    let mut conditions = status.conditions.iter().flatten();
    let is_infeasible =
        conditions.any(|it| it.type_ == "PodResizePending" && it.reason.as_deref() == Some("Infeasible"));

    let mut max_requests = Resources::default();
    for total in pod_totals {
        max_requests.max_assign(&parse_list(total, unsupported));
    }
    if pod_totals.contains(&None) {
        for get_requests in [get_allocated_requests, get_actuated_requests] {
            max_requests.max_assign(&sum_containers(spec, unsupported, |container, unsupported| {
                match statuses().find(|own| own.name == container.name).and_then(get_requests) {
                    None if !is_infeasible => {
                        RequestsAndLimits::new(container.resources.as_ref(), unsupported).requests
                    }
                    list => parse_list(list, unsupported),
                }
            }));
        }
    }
    if !is_infeasible {
        max_requests.max_assign(&desired);
    } else if pod_totals == [None, None] {
        // The kubelet reports no pod-level totals, so it cannot resize the pod-level requests either.
        max_requests =
            apply_list(max_requests, spec.resources.as_ref().and_then(|it| it.requests.as_ref()), unsupported);
    }
    max_requests
}

fn get_allocated_requests(status: &ContainerStatus) -> Option<&ResourceList> {
    status.allocated_resources.as_ref()
}

fn get_actuated_requests(status: &ContainerStatus) -> Option<&ResourceList> {
    status.resources.as_ref().and_then(|it| it.requests.as_ref()).or(get_allocated_requests(status))
}
