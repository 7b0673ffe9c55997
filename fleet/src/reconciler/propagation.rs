//! Reconciles a group's copies with its placement: applies them on the targets, and deletes the stale ones only once
//! the targets are ready.

use std::{collections::BTreeMap, sync::Arc};

use berth_api::fleet::{GroupPlacement, TargetCluster, labels};
use berth_workload_rules::Health;
use futures::FutureExt;
use itertools::Itertools;

use super::{cycle::ReconcileCycle, status::is_missing_data_finalizer};
use crate::{
    member::{ApplyRequest, MemberWriter},
    model::{
        ApplyPhase, ClusterOverrides, DeliveryState, GroupWorkload, HubObject, ObjectGroup, ObjectKey,
        PlacementConstraints, PropagatedObject, compute_digest, format_annotated_group_id,
    },
    scheduler::{DividedWorkloads, ScheduleResult, ScheduleStatus},
    state::{ControllerState, MemberCache},
    write_queue::WorkKey,
};

#[derive(Default)]
pub struct PropagationStatus {
    /// Whether every target has the latest revision of every object, and all of them are ready.
    pub is_ready: bool,
    /// The previous clusters that still have a copy.
    pub stale_clusters: Vec<String>,
    /// Whether an object that has no rule gives no sign that it is ready.
    pub is_unverified: bool,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// Objects that share a placement: a group, or one object that no policy matches any more.
pub struct PropagationSet<'a> {
    id: &'a str,
    objects: &'a [Arc<HubObject>],
    pub workloads: &'a [GroupWorkload],
    pub constraints: &'a PlacementConstraints,
    pub placement: &'a GroupPlacement,
    pub divided: &'a DividedWorkloads<'a>,
    may_apply: bool,
    /// Whether a target may be written to while it is still marked as undelivered.
    is_stateless: bool,
    /// Whether the placement has every cluster that the objects are to be on.
    is_complete: bool,
    may_delete: bool,
}

type OutdatedObjects<'a> = Vec<(&'a Arc<HubObject>, ClusterOverrides)>;
type StaleCopies<'a> = Vec<(&'a ObjectKey, &'a PropagatedObject)>;

/// The difference between the desired and the observed copies of a [`PropagationSet`].
struct PropagationDiff<'a> {
    /// One list for each target of the placement.
    outdated_by_target: Vec<OutdatedObjects<'a>>,
    stale_by_cluster: BTreeMap<&'a str, StaleCopies<'a>>,
    may_apply: bool,
    status: PropagationStatus,
}

impl<'a> ReconcileCycle<'a> {
    /// Writes to members only if `is_persisted`: the hub has stored the placement of `result`.
    pub fn propagate_group(
        &mut self,
        group: &ObjectGroup,
        result: &ScheduleResult,
        divided: &DividedWorkloads,
        is_persisted: bool,
    ) -> PropagationStatus {
        self.propagate(&PropagationSet {
            id: &group.id,
            objects: &group.objects,
            workloads: &group.workloads,
            constraints: &group.constraints,
            placement: &result.placement,
            divided,
            is_stateless: group.is_stateless(),
            is_complete: result.status != ScheduleStatus::Partial,
            may_apply: is_persisted && result.status.allows_propagation(),
            may_delete: is_persisted && result.status.is_complete(),
        })
    }

    /// An `object` that is in no group keeps its copies. If it was on a single cluster, updates are still propagated.
    pub fn reconcile_unmatched(&mut self, object: &Arc<HubObject>) {
        let copies = self.get_copies(&object.key);
        if copies.is_empty() || object.is_terminating() {
            return;
        }
        let has_copy = |target: &&String| copies.iter().any(|(cluster, _)| cluster == target);
        let Some(cluster) = object.labels().get(labels::TARGET_CLUSTER).filter(has_copy).cloned() else {
            return self.sync_hub_object(object, None, DeliveryState { is_complete: true, is_up_to_date: false });
        };
        let targets = vec![TargetCluster { cluster, ..TargetCluster::default() }];
        self.propagate(&PropagationSet {
            id: &format_annotated_group_id(&object.key),
            objects: std::slice::from_ref(object),
            workloads: &[],
            constraints: &PlacementConstraints::default(),
            placement: &GroupPlacement { targets, ..GroupPlacement::default() },
            divided: &DividedWorkloads::default(),
            may_apply: true,
            is_stateless: true,
            is_complete: true,
            // It is unknown whether the rest of its previous group is ready on the target.
            may_delete: false,
        });
    }

    fn propagate(&mut self, set: &PropagationSet) -> PropagationStatus {
        let targets = &set.placement.targets;
        let mut diff = PropagationDiff {
            outdated_by_target: vec![Vec::new(); targets.len()],
            stale_by_cluster: BTreeMap::new(),
            may_apply: set.may_apply,
            status: PropagationStatus { is_ready: !targets.is_empty(), ..PropagationStatus::default() },
        };
        for object in set.objects {
            self.diff_object(set, object, &mut diff);
        }

        let PropagationDiff { outdated_by_target, stale_by_cluster, may_apply, mut status } = diff;
        let build_work_key =
            |cluster: &str| WorkKey::Propagate { group: set.id.to_owned(), cluster: cluster.to_owned() };
        for (TargetCluster { cluster, undelivered, .. }, outdated) in targets.iter().zip(outdated_by_target) {
            let work_key = build_work_key(cluster);
            status.is_ready &= !self.queue.is_running(&work_key);
            if !outdated.is_empty() {
                status.errors.extend(self.queue.get_last_error(&work_key).map(|error| format!("{cluster}: {error}")));
                if may_apply && (set.is_stateless || !undelivered) {
                    self.enqueue_applies(work_key, cluster, outdated);
                }
            }
        }
        for (cluster, stale_copies) in stale_by_cluster {
            status.stale_clusters.push(cluster.to_owned());
            if status.is_ready && set.may_delete {
                let work_key = build_work_key(cluster);
                status.errors.extend(self.queue.get_last_error(&work_key).map(|error| format!("{cluster}: {error}")));
                self.enqueue_deletes(work_key, cluster, stale_copies);
            }
        }
        status
    }

    /// Adds the outdated and the stale copies of `object` to `diff`, and syncs the object on the hub.
    fn diff_object<'d>(&mut self, set: &PropagationSet, object: &'d Arc<HubObject>, diff: &mut PropagationDiff<'d>)
    where
        'a: 'd,
    {
        let (state, placement, key) = (self.state, set.placement, &object.key);
        let (on_targets, on_others): (Vec<_>, Vec<_>) =
            self.get_copies(key).iter().copied().partition(|(cluster, _)| placement.find_target(cluster).is_some());
        let stale_copies = on_others.iter().copied().filter(|(_, copy)| !copy.is_terminating).collect_vec();
        if object.has_volumes && on_targets.is_empty() && !stale_copies.is_empty() && !set.constraints.is_pinned() {
            let (cluster, _) = on_others[0];
            diff.status.errors.push(format!("{key} has its volumes on {cluster}, and is not relocated"));
            diff.status.is_ready = false;
            diff.may_apply = false;
            return;
        }
        // A relocation never deletes claims, volumes, Namespaces or CRDs.
        if key.kind.get_apply_phase() > ApplyPhase::Storage {
            for &(cluster, copy) in &stale_copies {
                diff.stale_by_cluster.entry(cluster).or_default().push((key, copy));
            }
        }

        let was_ready = stale_copies.iter().any(|(_, copy)| copy.get_health(object) >= Health::Ready);
        let min_health = if was_ready && !key.kind.is_namespace_or_crd() { Health::Ready } else { Health::Unknown };
        let mut delivery = DeliveryState { is_complete: set.is_complete, is_up_to_date: true };
        diff.status.warnings.extend(set.divided.find_budget_warning(object));
        let targets = placement.targets.iter().zip(self.compute_overrides(set, object));
        for ((target, overrides), outdated) in targets.zip(&mut diff.outdated_by_target) {
            let member = state.members.get(&target.cluster);
            let copy = member.and_then(|member| member.get_copy(key));
            if copy.is_none() && object.has_finished() {
                continue;
            }
            // `berth fleet join` has created the namespaces of such a member, and the hub may not change them.
            if key.kind.is_namespace_or_crd() && member.is_some_and(|member| member.get_namespaces().is_some()) {
                continue;
            }
            let revision = overrides.compute_revision(object);
            let is_applied = member.is_some_and(|member| member.is_applied(key, revision));
            delivery.is_complete &= copy.is_some_and(|copy| key.kind.is_storage() || copy.is_copy_of(object));
            delivery.is_up_to_date &= copy.is_some_and(|copy| copy.revision == Some(revision));
            let health = copy.map(|copy| copy.get_health(object));
            if health == Some(Health::Failed) {
                diff.status.errors.push(format!("{}: {key} has failed", target.cluster));
            }
            // A failed run will not become ready, so it does not hold back a relocation unless it ran before.
            let has_ended = object.is_batch() && health == Some(Health::Failed) && !was_ready;
            diff.status.is_ready &= is_applied && (has_ended || health.is_none_or(|health| health >= min_health));
            diff.status.is_unverified |= object.is_unverified && health == Some(Health::Unknown);
            if !is_applied {
                outdated.push((object, overrides));
            }
        }
        let is_kind_watched = state.propagated_kinds.borrow().get(&key.kind) == state.served_kinds.get(&key.kind);
        diff.may_apply &= is_kind_watched && !is_missing_data_finalizer(object);
        self.sync_hub_object(object, Some(placement), delivery);
    }

    fn enqueue_applies(&mut self, work_key: WorkKey, cluster: &str, outdated: OutdatedObjects) {
        let state = self.state;
        let Some(member) = state.members.get(cluster) else { return };
        let Some(client) = member.get_client() else { return };
        let desired_and_observed = outdated.iter().map(|(object, overrides)| {
            let observed = member.get_copy(&object.key).map(|copy| (copy.content_digest, copy.is_terminating));
            (overrides.compute_revision(object), observed)
        });
        self.queue.enqueue(work_key, compute_digest(desired_and_observed.collect_vec()), |context| {
            let writer = MemberWriter { context, cluster: cluster.to_owned(), client: client.clone() };
            let requests = outdated
                .into_iter()
                .filter_map(|(object, overrides)| build_apply_request(state, member, object, overrides));
            let requests = requests.collect();
            async move { writer.apply_objects(requests).await }.boxed()
        });
    }

    /// Deletes `stale_copies` in reverse apply order.
    fn enqueue_deletes(&mut self, work_key: WorkKey, cluster: &str, stale_copies: StaleCopies) {
        let Some(client) = self.state.members.get(cluster).and_then(MemberCache::get_client) else { return };
        let deletions = (stale_copies.into_iter().rev())
            .filter_map(|(key, copy)| {
                Some((self.state.served_kinds.get(&key.kind)?.clone(), key.clone(), copy.uid.clone()))
            })
            .collect_vec();
        self.queue.enqueue(work_key, compute_digest(&deletions), |context| {
            let writer = MemberWriter { context, cluster: cluster.to_owned(), client: client.clone() };
            async move {
                for (kind, key, uid) in deletions {
                    writer.delete_copy(&kind, &key, &uid).await?;
                }
                Ok(())
            }
            .boxed()
        });
    }
}

/// Returns `None` if the hub no longer serves the kind of `object`.
fn build_apply_request(
    state: &ControllerState,
    member: &MemberCache,
    object: &Arc<HubObject>,
    overrides: ClusterOverrides,
) -> Option<ApplyRequest> {
    let kind = state.served_kinds.get(&object.key.kind)?.clone();
    let prerequisites = (object.key.get_namespace_key().into_iter().chain([kind.get_crd_key()]))
        .filter_map(|key| Some((state.get_object(&key)?.clone(), state.served_kinds.get(&key.kind)?.clone())))
        // A generated Namespace or CRD exists on every member, or is installed there with berth.
        .filter(|(prerequisite, _)| !prerequisite.is_generated && member.get_namespaces().is_none())
        .collect();
    Some(ApplyRequest { object: object.clone(), kind, overrides, prerequisites })
}
