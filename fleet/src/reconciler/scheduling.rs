//! Builds the scheduler's requests from the cached state, and records the metrics of its results.

use std::borrow::Cow;

use berth_api::fleet::{GroupPlacement, TargetCluster, WorkloadAssignment, labels};
use itertools::Itertools;
use strum::IntoEnumIterator;

use super::{cycle::ReconcileCycle, schedule_groups::ScheduleGroupStore};
use crate::{
    model::{GroupWorkload, HubObject, ObjectGroup},
    scheduler::{MemberSnapshot, ScheduleRequest, ScheduleResult, ScheduleStatus, WaitingGroupCache, schedule_groups},
};

impl ReconcileCycle<'_> {
    /// Returns one result for each of `groups`.
    pub fn schedule_groups(
        &self,
        groups: &[&ObjectGroup],
        store: &ScheduleGroupStore,
        members: &[MemberSnapshot],
        cache: &mut WaitingGroupCache,
    ) -> Vec<ScheduleResult> {
        let get_current = |group: &&ObjectGroup| match store.get(&group.id) {
            Some(stored) => (Cow::Borrowed(&stored.placement), self.is_relocating(&stored.leaving)),
            None => (Cow::Owned(self.infer_placement(group)), false),
        };
        let placements = groups.iter().map(get_current).collect_vec();
        let requests = (groups.iter().zip(&placements))
            .map(|(group, (current, is_relocating))| ScheduleRequest { group, current, is_relocating: *is_relocating })
            .collect_vec();
        let results = schedule_groups(&requests, members, self.context.options.scheduler, self.now, cache);

        let metrics = &self.context.metrics;
        for status in ScheduleStatus::iter() {
            let group_count = results.iter().filter(|result| result.status == status).count();
            metrics.groups.with_label_values(&[<&str>::from(status)]).set(group_count as i64);
        }
        let reservation_count = results.iter().filter(|result| result.placement.reserved_until.is_some()).count();
        metrics.reservations.set(reservation_count as i64);
        results
    }

    /// Returns the placement of a `group` that has no ScheduleGroup, from where a previous policy or hub placed its
    /// objects. If an object with volumes is placed, only its clusters count.
    fn infer_placement(&self, group: &ObjectGroup) -> GroupPlacement {
        let with_volumes = group.objects.iter().filter(|object| object.has_volumes);
        let clusters = with_volumes
            .map(|object| self.find_object_clusters(object))
            .find(|clusters| !clusters.is_empty())
            .unwrap_or_else(|| group.objects.iter().flat_map(|object| self.find_object_clusters(object)).collect());
        let targets =
            clusters.into_iter().sorted().dedup().map(|cluster| self.infer_target(group, cluster)).collect_vec();
        let has_fewer_replicas = |(target, workload): (&TargetCluster, &GroupWorkload)| {
            target.workloads.get(&workload.id).is_some_and(|assignment| assignment.replicas < workload.replicas)
        };
        let divided = targets.len() > 1 && targets.iter().cartesian_product(&group.workloads).any(has_fewer_replicas);
        GroupPlacement { divided, targets, reserved_until: None }
    }

    /// Returns the member that the target-cluster label of `object` names, or else the members that have a copy.
    fn find_object_clusters(&self, object: &HubObject) -> Vec<String> {
        match object.labels().get(labels::TARGET_CLUSTER) {
            Some(cluster) if self.state.members.contains_key(cluster) => vec![cluster.clone()],
            _ if object.key.kind.is_namespace_or_crd() => Vec::new(),
            _ => self.get_copies(&object.key).iter().map(|(cluster, _)| (*cluster).to_owned()).collect(),
        }
    }

    fn infer_target(&self, group: &ObjectGroup, cluster: String) -> TargetCluster {
        let workloads = group.workloads.iter().filter_map(|workload| {
            let replicas = self.state.members[&cluster].get_copy(&workload.key)?.replicas?;
            Some((workload.id.clone(), WorkloadAssignment { replicas, ..WorkloadAssignment::default() }))
        });
        TargetCluster { workloads: workloads.collect(), cluster, ..TargetCluster::default() }
    }
}
