//! Computes how each copy of an object differs from the hub's: by its policy's overrides and its share.

use berth_api::fleet::TargetCluster;
use itertools::Itertools;

use super::{cycle::ReconcileCycle, propagation::PropagationSet};
use crate::{
    model::{ClusterOverrides, GroupWorkload, HubObject, ObjectKey, PropagatedObject},
    scheduler::{DividedWorkloads, compute_next_replicas},
};

impl ReconcileCycle<'_> {
    /// Returns the overrides of `object` for each target of `set`.
    pub fn compute_overrides(&self, set: &PropagationSet, object: &HubObject) -> Vec<ClusterOverrides> {
        let (placement, key) = (set.placement, &object.key);
        let autoscaler = self.autoscalers.get(key);
        let build_overrides = |target: &TargetCluster| {
            let mut overrides = set.constraints.get_overrides(object, target.domain.as_deref());
            overrides.is_autoscaled = autoscaler.is_some();
            let count_retained =
                |workload: &ObjectKey| self.count_retained_replicas(set.divided, workload, &target.cluster);
            set.divided.divide_object(object, &target.cluster, &mut overrides, count_retained);
            overrides
        };
        let mut overrides = placement.targets.iter().map(build_overrides).collect_vec();
        let is_divided =
            |workload: &&GroupWorkload| placement.divided && workload.key == *key && workload.is_divisible();
        match (set.workloads.iter().find(is_divided), autoscaler) {
            (Some(workload), None) => {
                let targets = placement.targets.iter();
                let desired = targets.clone().map(|target| target.get_replicas(&workload.id)).collect_vec();
                let copies = targets.map(|target| self.get_synced_copy(&target.cluster, key)).collect_vec();
                let counts = compute_next_replicas(&desired, &copies);
                overrides.iter_mut().zip(counts).for_each(|(overrides, count)| overrides.replicas = Some(count));
            }
            (Some(workload), Some(autoscaler)) => {
                for (target, overrides) in placement.targets.iter().zip(&mut overrides) {
                    let count = match target.get_replicas(&workload.id) {
                        0 => self.count_retained_replicas(set.divided, key, &target.cluster),
                        share => share,
                    };
                    overrides.replicas = Some(count);
                    // The hub scales to and from zero itself, unless the autoscaler does.
                    let live_count = self.get_synced_copy(&target.cluster, key).and_then(|copy| copy.replicas);
                    overrides.is_autoscaled = autoscaler.scales_from_zero || count > 0 && live_count != Some(0);
                }
            }
            (None, Some(_)) => {
                // A new copy starts with the replica count that the autoscaler set on the copy that it replaces.
                let stale_copies =
                    self.get_copies(key).iter().filter(|(cluster, _)| placement.find_target(cluster).is_none());
                let replicas = stale_copies.filter_map(|(_, copy)| copy.replicas).max();
                overrides.iter_mut().for_each(|overrides| overrides.replicas = replicas);
            }
            (None, None) => {}
        }
        overrides
    }

    fn get_synced_copy(&self, cluster: &str, key: &ObjectKey) -> Option<&PropagatedObject> {
        self.state.members.get(cluster).filter(|member| member.get_client().is_some())?.get_copy(key)
    }

    /// Returns the replicas that the autoscaled `workload` has on `cluster`, if another reachable cluster does not have
    /// its share ready yet. Otherwise zero.
    fn count_retained_replicas(&self, divided: &DividedWorkloads, workload: &ObjectKey, cluster: &str) -> u32 {
        let mut others = divided.get_shares(workload).into_iter().flatten().filter(|share| share.cluster != cluster);
        let is_waiting = others.any(|share| {
            let copy = self.get_synced_copy(share.cluster, workload);
            let is_short = |copy: &PropagatedObject| {
                let needs_start = self.autoscalers.get(workload).is_some_and(|it| !it.scales_from_zero);
                copy.ready_replicas < share.replicas.min(copy.replicas.unwrap_or(1)).max(needs_start.into())
            };
            !self.is_in_outage(share.cluster) && copy.is_none_or(is_short)
        });
        self.get_synced_copy(cluster, workload).and_then(|copy| copy.replicas).filter(|_| is_waiting).unwrap_or(0)
    }
}
