//! Selects the NodePools that may launch a node for a pod, and explains why none can.

use std::rc::Rc;

use berth_api::{labels, node::NodeGroup};
use itertools::Itertools;

use super::{
    dimensions::VOLUME_ATTACHMENTS,
    launch_options::{LaunchOption, LaunchOptions, PoolRef},
    offerings::{OfferingRequirements, build_type_label_reader, is_type_label},
};
use crate::{Map, PodInfo, PoolRejection, UnschedulableReason, binpacking::ResourceVector};

/// The most pools that a reason names.
pub(super) const MAX_LISTED_POOLS: usize = 3;
/// The most values of an instance attribute that are topology domains. Those of the cheapest types are used.
const MAX_ATTRIBUTE_DOMAINS: usize = 32;

/// The pools for pods with equal constraints, of any size.
pub(super) struct PoolSelection {
    /// The pools whose labels and taints allow the pods, in descending order of weight.
    pub options: Vec<LaunchOption>,
    /// Those of Karpenter's pools that do.
    competitors: Vec<LaunchOption>,
    /// Without `options`, the pools that come closest. One whose labels match has an option, to check its offerings.
    near_misses: Vec<(PoolRejection, Option<LaunchOption>)>,
}

/// A pod's requirements, its selected node group and its topology keys.
type SelectionKey<'a> = (OfferingRequirements<'a>, Option<&'a NodeGroup>, Vec<&'a str>);

#[derive(Default)]
pub(super) struct PoolSelector<'a> {
    cache: Map<SelectionKey<'a>, Rc<PoolSelection>>,
}

impl<'a> PoolSelector<'a> {
    pub fn select_pools(
        &mut self,
        pod: &'a PodInfo,
        requirements: OfferingRequirements<'a>,
        launch_options: &mut LaunchOptions<'a>,
    ) -> Rc<PoolSelection> {
        let topology_keys = pod.iter_topology_keys().filter(|key| ![labels::HOSTNAME, labels::ZONE].contains(key));
        let entry = self.cache.entry((requirements, pod.selected_node_group.as_ref(), topology_keys.collect()));
        let build_selection = |(requirements, ..): &SelectionKey<'a>| {
            let pools = &launch_options.index.snapshot.pools;
            let own = (0..pools.list_ready().len()).map(PoolRef::Own);
            let options = list_options(own, pod, requirements, launch_options);
            let competitors = (0..pools.competitors.len()).map(PoolRef::Competitor);
            let competitors = list_options(competitors, pod, requirements, launch_options);
            let near_misses =
                if options.is_empty() { list_near_misses(pod, requirements, launch_options) } else { Vec::new() };
            Rc::new(PoolSelection { options, competitors, near_misses })
        };
        entry.or_insert_with_key(build_selection).clone()
    }
}

fn list_options<'a>(
    pools: impl Iterator<Item = PoolRef>,
    pod: &PodInfo,
    requirements: &OfferingRequirements<'a>,
    launch_options: &mut LaunchOptions<'a>,
) -> Vec<LaunchOption> {
    let type_key = pod.iter_topology_keys().find(|key| is_type_label(key)).map(labels::normalize_label);
    let mut options = Vec::new();
    for pool_ref in pools {
        for choice in launch_options.get_pool(pool_ref).pool.list_matching_choices(pod) {
            let option = launch_options.add_pool_option(pool_ref, choice.clone(), requirements);
            // Domains are selected before instance types, so each value of such a topology key is an option.
            let values = type_key.map(|key| list_type_values(key, option, launch_options)).unwrap_or_default();
            options.extend(values.is_empty().then_some(option));
            for pinned_label in type_key.into_iter().map(str::to_owned).cartesian_product(values) {
                let choice = choice.clone().into_iter().chain([pinned_label]).collect();
                options.push(launch_options.add_pool_option(pool_ref, choice, requirements));
            }
        }
    }
    options
}

fn list_type_values(key: &str, option: LaunchOption, launch_options: &LaunchOptions) -> Vec<String> {
    let (compatible, read_label) =
        (launch_options.get_compatible_offerings(option.requirements), build_type_label_reader(key));
    let offerings = launch_options.index.offerings.iter_enumerated().filter(|(id, _)| compatible.contains(*id));
    let values = offerings.filter_map(|(_, offering)| read_label(offering.instance_type).to_value());
    values.unique().take(MAX_ATTRIBUTE_DOMAINS).collect()
}

fn list_near_misses<'a>(
    pod: &PodInfo,
    requirements: &OfferingRequirements<'a>,
    launch_options: &mut LaunchOptions<'a>,
) -> Vec<(PoolRejection, Option<LaunchOption>)> {
    let pools = &launch_options.index.snapshot.pools;
    let is_named = |name: &String| {
        let keys = [labels::KARPENTER_NODE_POOL, labels::NODE_POOL].into_iter();
        keys.flat_map(|key| pod.node_constraints.iter_requirements_on(key)).any(|it| it.values.contains(name))
            || matches!(&pod.selected_node_group, Some(NodeGroup::Pool(selected)) if selected == name)
    };
    let unavailable = pools.unavailable.iter().map(|(name, cause)| {
        (if is_named(name) { 0 } else { 2 }, name, vec![UnschedulableReason::PoolUnavailable(cause.clone())], None)
    });
    let ready = pools.list_ready().iter().enumerate().map(|(pool_index, ready)| {
        let reasons = ready.pool.list_mismatches(pod);
        let matches_labels = reasons.iter().all(|reason| matches!(reason, UnschedulableReason::PoolTaint(_)));
        let rank = if is_named(&ready.pool.name) {
            0
        } else if matches_labels {
            1
        } else {
            3
        };
        (rank, &ready.pool.name, reasons, matches_labels.then_some(pool_index))
    });
    let closest = unavailable.chain(ready).sorted_by_key(|(rank, _, reasons, _)| (*rank, reasons.len()));
    let build_miss = |(_, name, reasons, pool_index): (_, &String, _, Option<usize>)| {
        let option = pool_index.map(|pool_index| {
            let choice = pools.list_ready()[pool_index].pool.iter_choices(pod).next().unwrap_or_default();
            launch_options.add_pool_option(PoolRef::Own(pool_index), choice, requirements)
        });
        (PoolRejection { pool: name.clone(), reasons }, option)
    };
    closest.take(MAX_LISTED_POOLS).map(build_miss).collect()
}

impl LaunchOption {
    pub(super) fn fits(&self, requests: &ResourceVector, launch_options: &LaunchOptions) -> bool {
        launch_options.get_compatible_offerings(self.requirements).iter_fitting(requests).next().is_some()
    }
}

impl PoolSelection {
    /// Returns the name of a pool from which Karpenter would launch a node for a pod with `requests`.
    pub fn find_competitor(&self, requests: &ResourceVector, launch_options: &LaunchOptions) -> Option<String> {
        // The instance types of Karpenter's classes may have extended resources that berth does not know of.
        let mut requests = *requests;
        requests.0[VOLUME_ATTACHMENTS + 1..].fill(0);
        let option = self.competitors.iter().find(|option| option.fits(&requests, launch_options))?;
        Some(launch_options.get_variant(option.target)?.source.pool.name.clone())
    }

    /// Returns the reason for a pod with `requests` that no pool's labels and taints allow.
    pub fn explain_mismatch(&self, requests: &ResourceVector, launch_options: &LaunchOptions) -> UnschedulableReason {
        let complete_rejection = |(rejection, option): &(PoolRejection, Option<LaunchOption>)| {
            let mut rejection = rejection.clone();
            let too_small = option.filter(|option| !option.fits(requests, launch_options));
            let compatible = too_small.map(|option| launch_options.get_compatible_offerings(option.requirements));
            rejection.reasons.extend(compatible.map(|it| it.explain_no_fit(requests, launch_options.index)));
            rejection
        };
        UnschedulableReason::Pools(self.near_misses.iter().map(complete_rejection).collect())
    }
}
