//! Applies a member's LimitRanges to a pod, as its LimitRanger admission plugin does.

use std::sync::Arc;

use berth_api::{
    quantity::Quantity,
    resources::{ResourceList, Resources},
};
use berth_scheduling::Defaults;
use k8s_openapi::api::core::v1::{Container, LimitRangeItem, PodSpec};

use super::result::FilterReason;
use crate::model::PodDescription;

/// Returns `pod` with the defaults of its namespace, or the reason that the member would reject it.
pub fn apply_limit_ranges(defaults: &Defaults, pod: &Arc<PodDescription>) -> Result<Arc<PodDescription>, FilterReason> {
    let namespace = &pod.pod_info.namespace;
    let Some(ranges) = defaults.limit_ranges.get(namespace) else { return Ok(pod.clone()) };
    let mut spec = pod.spec.clone();
    // It fails only for a RuntimeClass, which the hub does not know, and only after the LimitRanges are applied.
    let _ = defaults.apply(namespace, &mut spec);
    let Ok(defaulted) = PodDescription::new(pod.metadata.clone(), spec) else { return Ok(pod.clone()) };
    for range in ranges {
        let find_violation = |item: &LimitRangeItem| match item.type_.as_str() {
            "Pod" => check_bounds(item, &defaulted.pod_info.requests, &sum_limits(&defaulted.spec)),
            "Container" => list_containers(&defaulted.spec).find_map(|container| {
                let (requests, limits) = read_resources(container);
                check_bounds(item, &requests, &limits)
            }),
            _ => None,
        };
        if let Some(violation) = range.spec.iter().flat_map(|spec| &spec.limits).find_map(find_violation) {
            let name = range.metadata.name.as_deref().unwrap_or_default();
            return Err(FilterReason::Rejected(format!("the LimitRange {namespace}/{name} {violation}").into()));
        }
    }
    Ok(defaulted.into())
}

pub fn list_containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

fn parse_list(list: &Option<ResourceList>) -> Resources {
    Resources::parse(list.as_ref()).unwrap_or_default()
}

/// Returns the requests and the limits of `container`. A missing request takes the limit.
pub fn read_resources(container: &Container) -> (Resources, Resources) {
    let Some(resources) = &container.resources else { return Default::default() };
    let limits = parse_list(&resources.limits);
    let mut requests = limits.clone();
    parse_list(&resources.requests).iter().for_each(|(resource, amount)| requests.set(resource.clone(), amount));
    (requests, limits)
}

/// Returns the limits of a whole pod.
pub fn sum_limits(spec: &PodSpec) -> Resources {
    let (mut running, mut starting) = (Resources::default(), Resources::default());
    let get_limits =
        |container: &Container| container.resources.as_ref().map(|it| parse_list(&it.limits)).unwrap_or_default();
    for container in spec.init_containers.iter().flatten() {
        let mut limits = get_limits(container);
        limits += &running;
        if container.restart_policy.as_deref() == Some("Always") {
            running = limits
        } else {
            starting.max_assign(&limits)
        }
    }
    spec.containers.iter().for_each(|container| running += &get_limits(container));
    running.max_assign(&starting);
    let pod_level = spec.resources.as_ref().map(|resources| parse_list(&resources.limits)).unwrap_or_default();
    pod_level.iter().for_each(|(resource, amount)| running.set(resource.clone(), amount));
    running
}

/// Returns the first bound of `item` that `requests` and `limits` violate.
fn check_bounds(item: &LimitRangeItem, requests: &Resources, limits: &Resources) -> Option<String> {
    type Predicate = fn(Quantity, Quantity, Quantity) -> bool;
    let bounds: [(&str, _, Predicate); 4] = [
        ("min", &item.min, |min, request, _| request < min),
        ("max", &item.max, |max, request, limit| limit.is_zero() || request.max(limit) > max),
        ("default", &item.default, |_, request, limit| !limit.is_zero() && request > limit),
        ("maxLimitRequestRatio", &item.max_limit_request_ratio, |ratio, request, limit| {
            limit.is_zero()
                || u128::from(limit.milli()) * 1000 > u128::from(request.milli()) * u128::from(ratio.milli())
        }),
    ];
    bounds.into_iter().find_map(|(name, list, is_violated)| {
        let list = parse_list(list);
        let (resource, bound) =
            list.iter().find(|(it, bound)| is_violated(*bound, requests.get(it), limits.get(it)))?;
        Some(format!("rejects the pods by its {} {name} of {resource}={bound}", item.type_))
    })
}
