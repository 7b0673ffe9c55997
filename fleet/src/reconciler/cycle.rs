//! The data that the steps of one reconcile cycle share.

use std::sync::Arc;

use futures::FutureExt;
use jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    context::ControllerContext,
    discovery::store_propagated_kinds,
    model::{HORIZONTAL_POD_AUTOSCALER, HubObject, ObjectGroup, ObjectKey, PropagatedObject, compute_digest},
    state::ControllerState,
    write_queue::{WorkKey, WriteQueue},
};

/// A copy of an object, with the name of its cluster.
pub type ClusterCopy<'a> = (&'a str, &'a PropagatedObject);

pub struct Autoscaler {
    pub scales_from_zero: bool,
}

pub struct ReconcileCycle<'a> {
    pub context: &'a ControllerContext,
    pub state: &'a ControllerState,
    pub queue: &'a mut WriteQueue,
    pub copies_by_object: FxHashMap<&'a ObjectKey, Vec<ClusterCopy<'a>>>,
    /// By the workload whose replica count it manages on the member.
    pub autoscalers: FxHashMap<ObjectKey, Autoscaler>,
    pub now: Timestamp,
}

impl<'a> ReconcileCycle<'a> {
    pub fn new(
        context: &'a ControllerContext,
        state: &'a ControllerState,
        queue: &'a mut WriteQueue,
        objects: &[&Arc<HubObject>],
        groups: &[ObjectGroup],
        now: Timestamp,
    ) -> Self {
        let mut copies_by_object: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (cluster, member) in &state.members {
            for (key, copy) in member.copies.values().flat_map(|store| &store.items) {
                copies_by_object.entry(key).or_default().push((cluster.as_str(), copy));
            }
        }
        let propagated = objects.iter().copied().filter(|object| copies_by_object.contains_key(&object.key));
        let grouped = groups.iter().flat_map(|group| &group.objects);
        let autoscalers = propagated.chain(grouped).filter_map(|object| {
            let target = object.get_scale_target()?;
            let is_hpa = object.key.kind.as_tuple() == HORIZONTAL_POD_AUTOSCALER;
            let scales_from_zero = !is_hpa || object.get_replica_range().is_some_and(|range| range.contains(&0));
            Some((target, Autoscaler { scales_from_zero }))
        });
        let autoscalers = autoscalers.collect();
        Self { context, state, queue, copies_by_object, autoscalers, now }
    }

    pub fn get_copies(&self, key: &ObjectKey) -> &[ClusterCopy<'a>] {
        self.copies_by_object.get(key).map_or(&[], Vec::as_slice)
    }

    /// Adds the kinds of `objects`, and Namespaces and CRDs, to the kinds that are watched on the members.
    pub fn register_propagated_kinds<'o>(&mut self, objects: impl Iterator<Item = &'o Arc<HubObject>>) {
        let used_kinds: FxHashSet<_> = objects.map(|object| &object.key.kind).collect();
        let mut desired = self.state.propagated_kinds.borrow().clone();
        for (group_kind, kind) in &self.state.served_kinds {
            if used_kinds.contains(group_kind) || desired.contains_key(group_kind) || group_kind.is_namespace_or_crd() {
                desired.insert(group_kind.clone(), kind.clone());
            }
        }
        if desired != *self.state.propagated_kinds.borrow() {
            self.queue.enqueue(WorkKey::Kinds, compute_digest(&desired), |context| {
                async move {
                    store_propagated_kinds(&context.hub, &desired).await?;
                    context.send_update(|state| drop(state.propagated_kinds.send_replace(desired)));
                    Ok(())
                }
                .boxed()
            });
        }
    }
}
